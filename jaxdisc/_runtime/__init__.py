"""Where and how arrays are computed: the backends, batches, blocks of rows and shards."""
