"""Paths between entities, the rules that they follow, and the re-ranker that weighs those against the vectors."""
