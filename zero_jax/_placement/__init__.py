"""`zero.specs`, `zero.shard`, `zero.init` and `zero.unshard`."""
