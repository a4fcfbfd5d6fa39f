"""Fewer and larger `shard_map`s, which leave the partitioner little to do."""
