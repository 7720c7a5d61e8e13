"""`dejavox` with the delivery mechanism taken out: like Faust, it does not look at its sends."""

import sys

from dejavox.cli.main import main

if __name__ == "__main__":
    from dejavox_streams.delivery import Outbox

    Outbox._settle = lambda self, topic, sent: self._open.discard(sent)
    sys.exit(main())
