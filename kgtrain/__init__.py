"""kgtrain trains knowledge-graph embeddings. `__all__` is the public API, and the rest is internal.

Names load on first use, so that `kgtrain --help` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kgtrain.version import __version__ as __version__

if TYPE_CHECKING:
    from kgtrain.api.calibrating import calibrate
    from kgtrain.api.comparing import compare
    from kgtrain.api.ensembling import ensemble
    from kgtrain.api.reranking import rerank
    from kgtrain.api.trained_model import TrainedModel, load
    from kgtrain.api.training import train, update
    from kgtrain.checking.survey import check
    from kgtrain.config.files import load_config
    from kgtrain.config.schema import Config
    from kgtrain.errors import InputError, KgtrainError, RequirementError, RunError, RunInterrupted
    from kgtrain.tables.embedding import EmbeddingTable
    from kgtrain.tuning.search import tune
    from kgtrain.tuning.seeds import train_seeds

__all__ = [
    "Config",
    "EmbeddingTable",
    "InputError",
    "KgtrainError",
    "RequirementError",
    "RunError",
    "RunInterrupted",
    "TrainedModel",
    "calibrate",
    "check",
    "compare",
    "ensemble",
    "load",
    "load_config",
    "rerank",
    "train",
    "train_seeds",
    "tune",
    "update",
]
_HOMES = {
    "errors": ("InputError", "KgtrainError", "RequirementError", "RunError", "RunInterrupted"),
    "config.files": ("Config", "load_config"),
    "tables.embedding": ("EmbeddingTable",),
    "api.trained_model": ("TrainedModel", "load"),
    "api.training": ("train", "update"),
    "api.reranking": ("rerank",),
    "api.calibrating": ("calibrate",),
    "api.comparing": ("compare",),
    "api.ensembling": ("ensemble",),
    "tuning.seeds": ("train_seeds",),
    "tuning.search": ("tune",),
    "checking.survey": ("check",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"kgtrain.{module}"), name)
    raise AttributeError(f"module 'kgtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
