"""The steps that write a run: planning, resuming, training, re-ranking, joining and finishing."""
