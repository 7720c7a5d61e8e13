"""The Faust agents: `fingerprint`, `cluster` and `campaign` in turn, and `oneshot` beside them.

Each event of an agent's stream stands for all the records that wait in its topic, because an event
for each record would cost more than the detection. `waiting.take()` gives those records, and marks
them as finished when its block ends. `dejavox.runtime.topology` says where an agent's outputs go.
"""
