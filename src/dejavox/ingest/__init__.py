"""Records as people and pipelines really write them, turned into `Query` values."""
