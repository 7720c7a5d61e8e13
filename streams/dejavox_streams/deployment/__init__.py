"""What all workers of one deployment share, and the operations on a deployment as a whole."""
