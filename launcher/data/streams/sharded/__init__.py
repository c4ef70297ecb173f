"""`loader.streams=sharded`: micro-batch j of every batch comes from shard j, which only its rank reads.

The number of shards is the number of micro-batches per batch, so nothing here depends on the number of ranks.
"""
