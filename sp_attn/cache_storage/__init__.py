"""What a `ShardedKVCache` holds on one rank: buffers that grow, or that are reserved once."""
