"""Where stages keep their rows: a `Table` in front of memory or RocksDB."""
