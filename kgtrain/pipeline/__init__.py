"""The steps that make a run: splitting, planning, resuming, training, re-ranking, joining and finishing."""
