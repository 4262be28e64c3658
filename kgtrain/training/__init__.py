"""Training: the sampler, the one step and the one loop."""
