"""The topology on a simulated Kafka, where a crash is one more test input."""
