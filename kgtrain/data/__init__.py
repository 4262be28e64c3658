"""From files to a graph of integer triples and names."""
