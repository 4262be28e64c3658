"""Results for people: as text, and as one self-contained page with charts."""
