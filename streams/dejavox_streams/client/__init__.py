"""Connections to the user's Kafka cluster, and the reads and writes that commands make on it."""
