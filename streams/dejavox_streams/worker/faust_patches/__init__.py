"""The overrides of Faust 0.15.3's app and consumer, each marked `@override` and with its reason.

`speed` has the patches that only make a worker faster or smaller. `correctness` builds on it, with
those that a worker would fail or lose data without. `tests/kafka/test_faust_patches.py` has a test
for each of those, which fails without it.
"""
