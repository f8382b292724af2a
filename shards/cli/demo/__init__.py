"""`shards demo`."""
