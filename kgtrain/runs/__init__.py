"""The run folder: all that a trained model needs, in files that describe themselves."""
