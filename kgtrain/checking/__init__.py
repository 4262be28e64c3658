"""Comparing the tuned ways of training with the reference, on the user's own hardware."""
