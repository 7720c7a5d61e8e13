"""A worker's health endpoints and Prometheus metrics."""
