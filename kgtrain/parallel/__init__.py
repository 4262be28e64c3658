"""Worker and updater processes, the memory that they share, and their supervision."""
