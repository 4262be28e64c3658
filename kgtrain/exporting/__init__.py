"""Writing a model in formats that other tools read."""
