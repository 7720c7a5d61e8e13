"""Detection, free of IO. A query passes through `fingerprint`, `cluster` and `campaign`."""
