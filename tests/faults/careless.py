"""`dejavox` with the delivery mechanism taken out: like Faust, it does not look at its sends."""

import sys

from dejavox.cli.main import main

if __name__ == "__main__":
    from dejavox_streams.outbox import Outbox

    Outbox._check = lambda self, topic, delivery: None
    sys.exit(main())
