"""From scores to probabilities, and how well those tell true triples from false ones."""
