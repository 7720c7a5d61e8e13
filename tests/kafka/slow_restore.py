"""`dejavox`, which stays on its previews until there is a file called "go on"."""

import asyncio
import sys
from pathlib import Path

from dejavox.cli.main import main

if __name__ == "__main__":
    from dejavox_streams.worker.recovery import Recovery

    take_over = Recovery._take_over

    async def after_the_signal(*arguments):
        while not Path("go on").exists():
            await asyncio.sleep(0.1)
        await take_over(*arguments)

    Recovery._take_over = after_the_signal
    sys.exit(main())
