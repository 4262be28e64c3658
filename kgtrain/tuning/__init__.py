"""Many runs on one graph: several seeds, and the search for settings."""
