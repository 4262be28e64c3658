"""One module for each format of file, and what they share. `triples` chooses among them."""
