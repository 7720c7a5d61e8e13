"""Creates Dejavox's topics, and checks their configuration against the cluster's policy."""
