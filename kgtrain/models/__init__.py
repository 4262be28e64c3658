"""Score functions. Importing this package registers the built-in ones."""

from kgtrain.models import bilinear, distance
from kgtrain.models.base import MODELS, Model, model_class

__all__ = ["MODELS", "Model", "bilinear", "distance", "model_class"]
