"""Scratch graphs and tables for trials."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.devices.choosing import CPU
from kgtrain.devices.processor import threads
from kgtrain.kernels.types import Comparator
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.parallel.backend import Backend
from kgtrain.parallel.backends import open_backend
from kgtrain.runs.snapshots import arrays_of
from kgtrain.training.plan import Plan
from kgtrain.training.recipe import build_model

_TRIPLES_PER_ENTITY, _MOST_TRIPLES = 7, 10**7
RECIPE: dict[str, Any] = {
    "model.name": "complex",
    "model.dim": 64,
    "model.reciprocal": False,
    "model.dropout": 0.1,
    "loss.name": "softmax",
    "loss.relation_weight": 0,
    "penalty.name": "n3",
    "penalty.weight": 0.02,
    "negatives.count": 128,
    "negatives.chunk": 128,
    "train.batch_size": 1024,
    "train.steps": 64,
    "train.optimizer": "adagrad",
    "train.precision": "fp32",
    "parallel.workers": 1,
    "parallel.updaters": 0,
    "parallel.queue_depth": 0,
}


def scratch_graph(entities: int, relations: int) -> KnowledgeGraph:
    """One hub and one relation fill much of each batch, as in real graphs."""
    random, count = np.random.default_rng(0), min(_TRIPLES_PER_ENTITY * entities, _MOST_TRIPLES)
    heads = np.arange(count) * max(1, entities // count) % entities
    of_triples, tails = (random.random((2, count)) ** [[3], [8]] * [[relations], [entities]]).astype(int)
    names = pa.array(np.arange(max(entities, relations))).cast(pa.large_string())
    return KnowledgeGraph(
        names[:entities], names[:relations], np.stack([heads, of_triples, tails], axis=1).astype(np.int32)
    )


def scaled(config: Config) -> Config:
    """With scores near 1. Far from it a loss is flat, and would hide a wrong gradient."""
    model = build_model(config)
    power = {Comparator.DOT: 0.25, Comparator.L2: 0.5}.get(model.comparator, 1.0)
    init = model.dim**-power
    scales = {"model.init": init, "model.gamma": 2.0, "model.phase_scale": 1 / init, "train.lr": init / 20}
    return config.updated(scales | {"train.matrix_lr_share": 0.1, "train.schedule": "linear"})


@contextmanager
def scratch_tables(plan: Plan) -> Iterator[Backend]:
    """All zeros."""
    with tempfile.TemporaryDirectory() as folder, open_backend(plan, Path(folder)) as backend, threads(1):
        yield backend


def copy_of(backend: Backend) -> dict[str, Tensor]:
    """Its weights and accumulators on the host, named as in a checkpoint."""
    return {name: array[0 : array.shape[0]].to(CPU, copy=True) for name, array in arrays_of(backend.tables).items()}
