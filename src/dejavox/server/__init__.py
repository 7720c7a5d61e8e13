"""`dejavox serve`: a verdict on request, over HTTP.

    connections ─► access ─► api ─► checker ─► decoders ─► a backend: `embedded` or `workers`

An *inquiry* is one record on its way through the last three. It is answered when its backend has
finished with it, or at its deadline, and the work goes on after a deadline so that the query still
joins the history. `inquiry.py` alone decides what the answer is.

Begin with `running.py`, which puts the parts together.
"""
