"""Cards, their streams and their memory, and what the processor is good at."""
