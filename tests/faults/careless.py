"""`dejavox` with the delivery mechanism taken out: like Faust, it goes on after a failed send."""

import sys

from dejavox.cli.main import main

if __name__ == "__main__":
    from dejavox_streams.worker.outbox import Outbox

    def only_say(self, topic, delivery):
        if not delivery.cancelled() and delivery.exception():
            print(f"A record for {topic} was not delivered.", flush=True)

    Outbox._check = only_say
    sys.exit(main())
