"""Choosing the settings that a user left open, from the statistics of the training triples and from the device."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kgtrain.config.schema import Config
from kgtrain.devices.cards import Card
from kgtrain.kernels.types import Comparator
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.models import Model
from kgtrain.training import costs
from kgtrain.training.emphasis import asked_triples
from kgtrain.training.recipe import build_model

# Seconds on the nominal devices of `costs`.
_TRAINING_SECONDS = 45
_VALIDATION_SECONDS = 1.0
_FINAL_RANKING_SECONDS = 300.0
_UPDATE_RANKING_SECONDS = 0.25
_VALIDATIONS = 5
_FEW_ENTITIES = 400
# Up to here, a card with bf16 and one without can afford a softmax over all entities.
_FEW_ENTITIES_FOR_BF16, _FEW_ENTITIES_FOR_A_CARD = 50_000, 5_000
_SKEWED, _HAS_HUBS = 2.5, 5
_SPARSE = 4  # triples for each entity
_LEAST_SIDE_WEIGHT = 0.1
_LARGE_TABLES = 10**9  # bytes, above which accumulators for each coordinate cost too much memory


class Facts(NamedTuple):
    """Of the training triples, and of the device."""

    triples: int
    entities: int
    relations: int
    # The chance that the ends of two random triples are one entity, as a multiple of that chance under even degrees.
    skew: float
    card: Card | None

    @classmethod
    def of(cls, graph: KnowledgeGraph, card: Card | None) -> "Facts":
        shares = graph.degrees[graph.degrees > 0] / (2 * len(graph.train))
        relations = int(np.count_nonzero(graph.relation_counts))
        return cls(len(graph.train), len(shares), relations, float(len(shares) * np.square(shares).sum()), card)

    @property
    def density(self) -> float:
        return self.triples / self.entities

    @property
    def is_sparse(self) -> bool:
        return self.density < _SPARSE


def with_defaults(given: Config, graph: KnowledgeGraph, card: Card | None = None) -> Config:
    """Each rule sees the user's settings and the choices of the rules before it."""
    facts, config = Facts.of(graph, card), given
    rules: list[Callable[[Config, Model, Facts, KnowledgeGraph], dict[str, Any]]] = [
        lambda config, model, facts, graph: dict(graph.implied),
        lambda config, model, facts, graph: dict(model.preferred_settings),
        _loss,
        _emphasis,
        _shape_on_a_card,
        _shape,
        _optimiser,
        _length,
        _validation,
    ]
    if build_model(given).one_relation_per_chunk:
        config = config.updated({"negatives.by_relation": True})
    for rule in rules:
        choices = rule(config, build_model(config), facts, graph)
        if "model.dim" in choices and config.encoder.name == "gat":
            choices["model.dim"] += -choices["model.dim"] % math.lcm(2, config.encoder.heads)
        taken = config.flat(given_only=True)
        config = config.updated({key: value for key, value in choices.items() if key not in taken})
    return config


def _rounded(value: float) -> float:
    """To two digits, so that printed settings are easy to read and to copy."""
    return float(f"{value:.2g}")


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(max(value, 1)))))


def _set_negatives(config: Config, model: Model) -> set[str]:
    """The keys of that section that are given, apart from one that the model leaves no choice in."""
    return config.negatives.model_fields_set - ({"by_relation"} if model.one_relation_per_chunk else set())


def _loss(config: Config, model: Model, facts: Facts, graph: KnowledgeGraph) -> dict[str, Any]:
    """A sum of moduli or a projected distance learns best from self-adversarial weights; the rest, from a softmax."""
    is_adversarial = model.comparator is Comparator.MODULUS or model.overrides("project")
    return {"loss.name": "logsigmoid" if is_adversarial else "softmax"}


def _emphasis(config: Config, model: Model, facts: Facts, graph: KnowledgeGraph) -> dict[str, Any]:
    """Side facts are all that a sparse relation can be learned from. The denser it is, the more they only distract."""
    asked = _asked_facts(config, facts, graph)
    side_weight = _rounded(min(1, max(_LEAST_SIDE_WEIGHT, _SPARSE / asked.density))) if asked else 1.0
    return {"loss.recency": float(graph.times is not None), "loss.side_weight": side_weight}


def _asked_facts(config: Config, facts: Facts, graph: KnowledgeGraph) -> Facts | None:
    """Of the triples of `eval.relations` alone, where there are others."""
    is_asked = asked_triples(graph, config)
    return None if is_asked is None else Facts.of(replace(graph, train=graph.train[is_asked]), facts.card)


def _as_weighted(config: Config, facts: Facts, graph: KnowledgeGraph) -> Facts:
    """Between the facts of the asked relations and those of the whole graph, as far as the side facts count."""
    if config.loss.side_weight >= 1 or not (asked := _asked_facts(config, facts, graph)):
        return facts
    share = config.loss.side_weight**2
    return facts._replace(
        triples=round(asked.triples + share * (facts.triples - asked.triples)),
        entities=round(asked.entities + share * (facts.entities - asked.entities)),
        skew=asked.skew + share * (facts.skew - asked.skew),
    )


def _shape_on_a_card(config: Config, model: Model, facts: Facts, graph: KnowledgeGraph) -> dict[str, Any]:
    """Wider rows, and larger batches or all entities. A tiny graph or an encoder keeps the shape that a core has."""
    card, parallel, given = facts.card, config.parallel, _set_negatives(config, model)
    if card is None or facts.entities <= _FEW_ENTITIES or model.encoder:
        return {}
    is_dot, has_matrices = model.comparator is Comparator.DOT, model.one_relation_per_chunk
    # Rows and accumulators may take half of the card. A table that fits at no width is as narrow as on a core.
    widths = [200] if has_matrices else [1000, 400, 200] if is_dot and facts.entities <= 10**5 else [400, 200]
    fitting = [width for width in widths if 8 * width * len(graph.entities) <= card.free_bytes / 2]
    choices: dict[str, Any] = {"model.dim": fitting[0]} if fitting else {}

    has_one_card = not isinstance(parallel.devices, tuple) or len(parallel.devices) == 1
    is_alone = has_one_card and parallel.workers == parallel.ranks == 1 and not parallel.updaters
    is_few = facts.entities <= (_FEW_ENTITIES_FOR_BF16 if card.has_bf16 else _FEW_ENTITIES_FOR_A_CARD)
    can_rank_all = is_alone and parallel.table in ("auto", "device") and is_few and is_dot and bool(fitting)
    if config.negatives.count == "all" or (can_rank_all and config.loss.name == "softmax" and given <= {"typed"}):
        # Predicting a matrix would cost several times as much as the rest of the step.
        return choices | {"negatives.count": "all"} | ({"loss.relation_weight": 0} if has_matrices else {})
    return choices | {"train.batch_size": _power_of_two(facts.triples / 64, 32, 8192)}


def _shape(config: Config, model: Model, facts: Facts, graph: KnowledgeGraph) -> dict[str, Any]:
    """The width, the batch and the negatives."""
    parallel, given, has_matrices = config.parallel, _set_negatives(config, model), model.one_relation_per_chunk
    by_relation = config.negatives.by_relation
    batch = _power_of_two(facts.triples / 32, 32, 1024)
    batch = config.train.batch_size if "batch_size" in config.train.model_fields_set else batch
    is_small, is_softmax = facts.entities <= _FEW_ENTITIES, config.loss.name == "softmax"
    uses_all = is_small and not (parallel.updaters or parallel.ranks > 1 or parallel.table == "disk" or by_relation)
    uses_all = config.negatives.count == "all" if "count" in given else uses_all and not given - {"chunk", "typed"}
    # Without a matrix product, a negative costs several times as much.
    count = 256 if costs.COMPARISON_COST[model.comparator] < 2 else 64
    chunk = _power_of_two(facts.triples / facts.relations / 32, 8, 128) if by_relation else count
    # The chunk's own entities are free to look up and follow the degrees, which only a softmax corrects for.
    is_free = is_softmax and not (uses_all or given & {"count", "degree_fraction", "in_batch", "anchors"})
    is_skewed, is_sparse, is_typed = facts.skew > _SKEWED, facts.is_sparse, graph.types is not None
    # A translation is short in a sparse graph, so a query lands nearest to the entity that it starts from.
    anchors = is_free and model.comparator is Comparator.L2 and is_sparse and not is_typed
    in_batch = is_free and not anchors
    if facts.card and not is_small:
        count = max(count, min(4 * count, _power_of_two(facts.entities / 8, 1, facts.entities)))
    elif is_free and is_skewed and not is_sparse:
        count = 64
    by_degree = is_softmax and is_skewed and not (uses_all or is_free or "count" in given)
    return {
        "model.dim": 100 if has_matrices or facts.entities > 10**6 else 400 if is_small else 200,
        "train.batch_size": batch,
        "negatives.count": "all" if uses_all else count,
        "negatives.chunk": batch if uses_all and not by_relation else _largest_divisor(batch, chunk),
        "negatives.in_batch": in_batch,
        "negatives.anchors": anchors,
        "negatives.degree_fraction": 0.5 * by_degree,
        "negatives.typed": is_typed and not config.negatives.anchors,
    }


def _largest_divisor(batch: int, about: int) -> int:
    """A chunk near `about` that leaves the batch as it is, unless only tiny ones would."""
    divisor = max(size for size in range(1, about + 1) if batch % size == 0)
    return divisor if 4 * divisor >= min(about, batch) else about


def _optimiser(config: Config, model: Model, facts: Facts, graph: KnowledgeGraph) -> dict[str, Any]:
    """The initial values, the rate and the regularisation."""
    is_large = costs.sizes(config, model, graph).weights * config.parallel.shards > _LARGE_TABLES
    rules = _product_rates if model.comparator is Comparator.DOT else _distance_rates
    choices = rules(config, model, _as_weighted(config, facts, graph))
    if config.loss.name != "softmax":
        choices["loss.adversarial_temperature"] = 1.0
    return choices | {"train.optimizer": "row_adagrad" if is_large else "adagrad"}


def _product_rates(config: Config, model: Model, facts: Facts) -> dict[str, Any]:
    """The more entities share the triples, the larger the steps and the more penalty each needs."""
    size = facts.entities / 40000
    weight = float(np.clip(0.1 * size**0.7, *((0.05, 0.1) if facts.is_sparse else (0.005, 0.05))))
    weight *= min(1, 5e5 / facts.triples) ** 0.5  # Much data is its own regulariser.
    weight = max(weight, min(0.05, weight * (1 + config.loss.recency)))  # Fewer triples then carry the loss.
    lr = min(0.6, max(0.2, 0.6 * size**0.5))
    if facts.is_sparse and facts.skew > _HAS_HUBS:  # Large steps let rare entities memorise their few links to hubs.
        lr = max(0.15, lr * (_HAS_HUBS / facts.skew) ** 2)
    if model.has_matrix_relations:
        init, share = (0.05, 0.1) if facts.is_sparse else (0.02, 0.25)
        rates = {"model.init": init, "train.matrix_lr_share": share}
        return rates | {"train.lr": _rounded(lr), "penalty.weight": _rounded(min(0.1, 2 * weight))}
    # With negatives that are only pushed down, and not weighed against the answer, gradients are far smaller.
    weight = weight / (2 if model.has_halves and not model.is_complex else 1) if config.loss.name == "softmax" else 1e-3
    is_tiny = config.negatives.count == "all" and config.loss.name == "softmax"
    return {
        "model.init": 0.02 if model.encoder or not facts.is_sparse else 1e-3,
        "train.lr": _rounded(lr),
        "penalty.weight": _rounded(weight),
        "loss.relation_weight": 0.5 if is_tiny and model.overrides("relation_query") else 0.0,
    }


def _distance_rates(config: Config, model: Model, facts: Facts) -> dict[str, Any]:
    """A distance bounds its own gradient, so it needs no penalty."""
    is_softmax = config.loss.name == "softmax"
    lr = (0.05 if model.comparator is Comparator.L2 else 0.015) * (2 if facts.is_sparse else 1)
    gamma = 0.0
    if not is_softmax:
        lr, gamma = (0.2, 4.0) if facts.is_sparse and model.has_phase_relations else (0.1, 6.0)
    choices: dict[str, Any] = {"model.init": 0.03, "train.lr": lr, "model.gamma": gamma}
    choices |= {"train.schedule": "arch"} if is_softmax else {}
    choices |= {"model.phase_scale": 10.0} if model.has_phase_relations else {}
    return choices | ({"train.matrix_lr_share": 0.1} if model.projection_width else {})


def _length(config: Config, model: Model, facts: Facts, graph: KnowledgeGraph) -> dict[str, Any]:
    if config.train.steps:
        return {}
    examples = 2 * facts.triples
    affordable = _TRAINING_SECONDS / (
        examples * costs.example_seconds(config, model, graph, costs.Speeds.of(facts.card))
    )
    # A small graph has learned all it can long before the time is up, but Adagrad still needs some hundred steps.
    enough = max(40, 300 / math.ceil(examples / config.train.batch_size))
    return {"train.epochs": _rounded(round(max(min(affordable, enough), 30 / facts.density, 5)))}


def _validation(config: Config, model: Model, facts: Facts, graph: KnowledgeGraph) -> dict[str, Any]:
    epochs = config.train.epochs or (config.train.steps or 1) * config.train.batch_size / (2 * facts.triples)

    def sample(seconds: float, triples: int) -> int:
        affordable = int(
            _rounded(max(1000, seconds / costs.ranking_seconds(model, graph, costs.Speeds.of(facts.card))))
        )
        return affordable if affordable < triples else 0

    held_out = max(len(graph.valid), len(graph.test))
    seconds, final_seconds = _VALIDATION_SECONDS, _FINAL_RANKING_SECONDS
    if config.init.graph and not config.init.afresh:  # An update is quick, and ranking must not take longer than it.
        seconds = final_seconds = _UPDATE_RANKING_SECONDS
    validations = _VALIDATIONS * (4 if config.train.patience else 1)
    return {
        "eval.every": float(f"{epochs / validations:.6g}") if len(graph.valid) and not config.eval.every_steps else 0.0,
        "eval.typed": config.negatives.typed,
        "eval.sample": sample(seconds, len(graph.valid)),
        "eval.final_sample": sample(final_seconds, 0 if graph.given_lists else held_out),
    }
