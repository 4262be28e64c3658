"""Choosing the settings that a user left open, from the statistics of the training triples."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kgtrain.config import Config
from kgtrain.data.graph import Graph
from kgtrain.kernels.types import Comparator
from kgtrain.models import Model, build_model
from kgtrain.training import costs

# Seconds on the nominal core of `costs`.
_TRAINING_SECONDS = 90
_VALIDATION_SECONDS = 1.0
_FINAL_RANKING_SECONDS = 300
_VALIDATIONS = 5


class Statistics(NamedTuple):
    triples: int
    entities: int
    relations: int
    # The chance that the ends of two random triples are one entity, as a multiple of that chance under even degrees.
    skew: float

    @classmethod
    def of(cls, graph: Graph) -> "Statistics":
        shares = graph.degrees[graph.degrees > 0] / (2 * len(graph.train))
        relations = int(np.count_nonzero(graph.relation_counts))
        return cls(len(graph.train), len(shares), relations, float(len(shares) * np.square(shares).sum()))

    @property
    def density(self) -> float:
        return self.triples / self.entities


def with_defaults(given: Config, graph: Graph) -> Config:
    """Each rule sees the user's settings and the choices of the rules before it."""
    statistics, config = Statistics.of(graph), given
    rules: list[Callable[[Config, Model, Statistics, Graph], dict[str, Any]]] = [
        _shape,
        _optimiser,
        _length,
        _validation,
    ]
    for rule in rules:
        choices = rule(config, build_model(config), statistics, graph)
        taken = config.flat(given_only=True)
        config = config.updated({key: value for key, value in choices.items() if key not in taken})
    return config


def _rounded(value: float) -> float:
    """To two digits, so that printed settings are easy to read and to copy."""
    return float(f"{value:.2g}")


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(max(value, 1)))))


def _shape(config: Config, model: Model, statistics: Statistics, graph: Graph) -> dict[str, Any]:
    """The width, the batch and the negatives."""
    parallel, given = config.parallel, config.negatives.model_fields_set
    batch = _power_of_two(statistics.triples / 32, 32, 1024)
    batch = config.train.batch_size if "batch_size" in config.train.model_fields_set else batch
    is_small = statistics.entities <= 400
    by_relation = model.has_matrix_relations or model.overrides("project")
    uses_all = is_small and not (parallel.updaters or parallel.ranks > 1 or parallel.table == "disk" or by_relation)
    uses_all = config.negatives.count == "all" if "count" in given else uses_all and not given - {"chunk", "typed"}
    chunk = _power_of_two(statistics.triples / statistics.relations / 8, 8, 128) if by_relation else 256
    # In-batch negatives are free to look up and follow the degrees, but those of one relation are often true answers.
    in_batch = statistics.skew > 2.5 and not (uses_all or by_relation or given & {"count", "degree_fraction"})
    return {
        "model.dim": 100 if by_relation or statistics.entities > 10**6 else 400 if is_small else 200,
        "train.batch_size": batch,
        "negatives.count": "all" if uses_all else 64 if in_batch else 256,
        "negatives.chunk": batch if uses_all and not by_relation else _largest_divisor(batch, chunk),
        "negatives.in_batch": in_batch,
        "negatives.degree_fraction": 0.5 if statistics.skew > 2.5 and by_relation and not uses_all else 0.0,
        "negatives.typed": graph.types is not None,
    }


def _largest_divisor(batch: int, about: int) -> int:
    """A chunk near `about` that leaves the batch as it is, unless only tiny ones would."""
    divisor = max(size for size in range(1, about + 1) if batch % size == 0)
    return divisor if 4 * divisor >= min(about, batch) else about


def _optimiser(config: Config, model: Model, statistics: Statistics, graph: Graph) -> dict[str, Any]:
    """The initial values, the rate and the regularisation."""
    is_dot, is_softmax = model.comparator is Comparator.DOT, config.loss.name == "softmax"
    weight = min(0.1, max(0.005, 0.1 * (statistics.entities / 40000) ** 0.7))
    choices = {"model.init": 1e-3, "train.lr": 0.2, "penalty.weight": _rounded(weight)}
    if not is_dot:
        choices |= {"model.init": 0.01, "train.lr": 0.1, "penalty.weight": 0.02, "model.phase_scale": 5.0}
    if not is_softmax:
        choices |= {"model.gamma": 0.0 if is_dot else 9.0, "loss.adversarial_temperature": 1.0, "penalty.weight": 1e-3}
    return choices


def _length(config: Config, model: Model, statistics: Statistics, graph: Graph) -> dict[str, Any]:
    if config.train.steps:
        return {}
    examples = 2 * statistics.triples
    affordable = _TRAINING_SECONDS / (examples * costs.example_seconds(config, model, graph))
    # A small graph has learned all it can long before the time is up, but Adagrad still needs some hundred steps.
    enough = max(40, 300 / math.ceil(examples / config.train.batch_size))
    return {"train.epochs": _rounded(round(max(min(affordable, enough), 30 / statistics.density, 5)))}


def _validation(config: Config, model: Model, statistics: Statistics, graph: Graph) -> dict[str, Any]:
    epochs = config.train.epochs or (config.train.steps or 1) * config.train.batch_size / (2 * statistics.triples)

    def sample(seconds: float, triples: int) -> int:
        affordable = int(_rounded(max(1000, seconds / costs.ranking_seconds(model, graph))))
        return affordable if affordable < triples else 0

    validations = _VALIDATIONS * (4 if config.train.patience else 1)
    return {
        "eval.every": float(f"{epochs / validations:.6g}") if len(graph.valid) and not config.eval.every_steps else 0.0,
        "eval.typed": config.negatives.typed,
        "eval.sample": sample(_VALIDATION_SECONDS, len(graph.valid)),
        "eval.final_sample": sample(_FINAL_RANKING_SECONDS, max(len(graph.valid), len(graph.test))),
    }
