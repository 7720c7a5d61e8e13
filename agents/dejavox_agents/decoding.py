"""Passes one slice of a user's topic through the decoding process."""

import asyncio
import functools
import logging
import time

from dejavox.errors import Outage
from dejavox.runtime.decoder_process import DecoderProcess
from dejavox_schemas.internal import Fingerprint
from dejavox_streams.client.records import to_record
from dejavox_streams.monitoring import metrics
from dejavox_streams.worker.inputs import Slice

log = logging.getLogger("dejavox")

_RETRY_S = 0.5


async def decode(work: Slice, decoder: DecoderProcess) -> list[Fingerprint]:
    """Fingerprint as many records as there is time for, and mark them done. Skips tombstones."""
    places = [n for n, record in enumerate(work.records) if record.value is not None]
    records = [to_record(work.records[n]) for n in places]
    try:
        fingerprints = await asyncio.to_thread(decoder.some_of, records) if records else []
    except Outage as error:
        _say_once_a_minute(f"{error} Queries wait for it.", int(time.monotonic() / 60))
        await asyncio.sleep(_RETRY_S)
        return []
    work.done = [*places, len(work.records)][len(fingerprints)]
    work.has_failed = bool(decoder.failures)
    while decoder.failures:
        metrics.CRASHES.labels(decoder.failures.pop()).inc()
    return fingerprints


@functools.lru_cache(8)
def _say_once_a_minute(message: str, minute: int) -> None:
    log.warning("%s", message)
