"""The public functions and `TrainedModel`. They take a caller's arguments, and leave the work to the layers below."""
