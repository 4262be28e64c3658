"""The settings: their one schema, the files and words that give them, and the reference that lists them."""
