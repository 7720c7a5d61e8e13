"""Detection, free of IO. A query passes through `fingerprint`, `cluster` and `campaign`.

A stage is a synchronous function of a message, a time and a table. It returns what the message led
to, and `runtime/topology.py` says where each of those outputs goes. A stage may be given any
message twice, and the second time changes nothing.
"""
