"""Embedding tables: where rows live, how lookups are traced, and how their gradients are applied."""
