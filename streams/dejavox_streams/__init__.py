"""Kafka and Faust: the worker, its checkpoint, topics and rights, and health."""
