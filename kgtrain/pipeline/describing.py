"""Giving a new run's entities the features and texts that its settings name."""

from functools import partial

import torch

from kgtrain.config.schema import Config
from kgtrain.data.features import with_features
from kgtrain.data.text_encoder import TextEncoder, check_installed
from kgtrain.devices.choosing import CPU
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.training.placement import gpus_of


def described(graph: KnowledgeGraph, config: Config, *, encodes: bool = True) -> KnowledgeGraph:
    """A dry run encodes nothing, but needs the encoder's package all the same."""
    if not config.data.has_features:
        return graph
    if config.data.text:
        check_installed()
    device = torch.device("cuda", gpus[0]) if (gpus := gpus_of(config)) and torch.cuda.is_available() else CPU
    encoder = partial(TextEncoder, config.text.model, device) if encodes else None
    return with_features(graph, config.data, encoder, may_all_be_new=config.init.graph)
