"""The Faust agents: `fingerprint`, `cluster` and `campaign` in turn, and `oneshot` beside them.

An event only wakes an agent, because an event for each record would cost more than the detection.
The agent then takes slices of the records that wait in its topic, until none is left.
`dejavox.runtime.topology` says where its outputs go.
"""
