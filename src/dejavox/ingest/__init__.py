"""Parses records, in the forms that people and pipelines write them, into `Query` values."""
