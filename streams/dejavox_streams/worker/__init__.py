"""Runs the Faust app: input queues, state stores, checkpoints and recovery."""
