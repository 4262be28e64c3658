"""One run over the ranks that torchrun starts. Rank 0 runs the ordinary loop, and every rank holds a shard."""
