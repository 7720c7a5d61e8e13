"""The Faust agents, in a query's order: `fingerprint`, `cluster`, `campaign`."""
