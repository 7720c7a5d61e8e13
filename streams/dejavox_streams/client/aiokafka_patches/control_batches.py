"""Patches aiokafka 0.14 to skip an empty control batch.

Unpatched, it raises on one at every fetch, and so never advances. The log cleaner leaves one in a
compacted, transactional topic after a producer restarts in the middle of a transaction. Kafka's
Java client and librdkafka skip it. Importing this module makes every consumer in the process do the
same.
"""

from typing import Any

from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.errors import KafkaError

unpatched = PartitionRecords._contains_abort_marker


def _contains_abort_marker(self: PartitionRecords, batch: Any) -> bool:
    try:
        return bool(unpatched(self, batch))
    except KafkaError:
        return False


PartitionRecords._contains_abort_marker = _contains_abort_marker
