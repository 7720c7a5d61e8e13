"""Runs several pieces of work that end together."""

import asyncio
from collections.abc import Awaitable


async def first_of(*work: Awaitable[object]) -> None:
    """Wait until one task ends, and cancel the rest. A failure is raised bare, not in a group."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
