"""The Faust agents: `fingerprint`, `cluster` and `campaign` in turn, and `oneshot` beside them.

Each is one `async for` over slices of its topic's records, because a Faust event for each record
would cost more than the detection does. `dejavox_streams.topics` declares the topics and tables.
"""
