"""A knowledge graph in memory: its names and triples, indexes of them, and dividing them into splits."""
