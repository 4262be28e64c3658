"""One scoring routine, and what is built on it."""
