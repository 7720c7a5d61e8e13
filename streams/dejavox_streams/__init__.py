"""Kafka: the connection, the topics, and the Faust worker with its delivery guarantees."""
