"""Stage 2: a query is stored, compared with those that may be like it, and matches come out.

A query is stored whole in one place, its *home*, and is compared there with its account's latest
queries. Under each anchored key only a short excerpt is filed. Where two excerpts are alike, the
queries themselves are brought together, which for honest callers is rare:

    Posting ─► home ─► KeyPosting ─► key's bucket ─► Referral ─► new query's home
                │                                                     │ Comparison
                └─► Match                          Match ◄─ old query's home

Begin with `stage.py`, which calls the rest.
"""
