"""One self-contained page on a run, and its charts."""
