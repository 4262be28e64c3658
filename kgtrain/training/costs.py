"""Estimates of the time and the memory that settings need. They follow from the settings alone, never from a timing."""

from typing import NamedTuple

import numpy as np

from kgtrain.config.schema import Config
from kgtrain.devices.cards import Card
from kgtrain.kernels.types import Comparator
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.models import Model
from kgtrain.training.layout import Layout

# What work costs, in the multiply-adds of a matrix product on a core.
COMPARISON_COST = {Comparator.DOT: 1.0, Comparator.L2: 1.05, Comparator.L1: 3.0, Comparator.MODULUS: 5.0}
_ROW_COST = 90  # to look up one float, build a query from it and update it
_SCORE_COST = 40  # the loss of one score
PROCESS_BYTES = 350 * 10**6  # Python with torch and numba loaded
RANKING_BYTES = 400 * 10**6
_GPU_BLOCK_BYTES = 400 * 10**6  # a block of batches, with the sampler's temporaries


class Speeds(NamedTuple):
    """Those multiply-adds a second, on a nominal device."""

    training_products: float
    other_products: float  # in fp32
    rest: float

    @classmethod
    def of(cls, card: Card | None) -> "Speeds":
        """A card with bf16 counts as about an A100, and an older one as a T4."""
        return CORE if card is None else cls(80e12, 6e12, 3e12) if card.has_bf16 else cls(2e12, 2e12, 0.6e12)


CORE = Speeds(45e9, 45e9, 45e9)


def _trained_entities(graph: KnowledgeGraph) -> int:
    """Times are estimated for these alone, so that an entity which only test triples have changes no setting."""
    return max(1, int(np.count_nonzero(graph.degrees)))


def _encoded_rows(config: Config, graph: KnowledgeGraph, entities: int) -> int:
    """About how many rows an encoder's layers read, to give vectors to this many entities."""
    trained = _trained_entities(graph)
    fan_out = 1 + min(config.encoder.neighbours, 2 * len(graph.train) // trained)
    return sum(min(trained, entities * fan_out**layer) for layer in range(config.encoder.layers + 1))


def _shared_floats(model: Model) -> int:
    return sum(table.fixed_rows * table.width for table in model.shared_tables)


def example_seconds(config: Config, model: Model, graph: KnowledgeGraph, speeds: Speeds = CORE) -> float:
    """The time of one example."""
    count, chunk, batch = config.negatives.count, config.negatives.chunk, config.train.batch_size
    candidates = _trained_entities(graph) if count == "all" else count + config.negatives.from_chunk
    is_shared = count == "all" and not model.projection_width
    rows = candidates / (batch if is_shared else chunk)
    products = candidates * 3 * model.dim * COMPARISON_COST[model.comparator]
    rest = candidates * _SCORE_COST + (3 + rows) * model.dim * _ROW_COST / 2
    if model.one_relation_per_chunk:
        rest += max(model.relation_width, model.projection_width) * (3 * (2 + rows) + _ROW_COST / chunk)
    rest += _shared_floats(model) * (3 / chunk + _ROW_COST / batch)
    if config.loss.relation_weight:
        products += 3 * 2 * int(np.count_nonzero(graph.relation_counts)) * model.relation_width
        rest += model.dim * _ROW_COST
    if model.encoder:
        encoded = _encoded_rows(config, graph, 2 * batch + batch // chunk * candidates)
        rest += encoded / batch * model.dim * (2 * model.dim + 2 * _ROW_COST)
    is_dot = model.comparator is Comparator.DOT and config.train.precision != "fp32"
    return products / (speeds.training_products if is_dot else speeds.other_products) + rest / speeds.rest


def ranking_seconds(model: Model, graph: KnowledgeGraph, speeds: Speeds = CORE) -> float:
    """The time to rank one triple, on both sides."""
    each = model.dim * COMPARISON_COST[model.comparator] / speeds.other_products + 20 / speeds.rest
    return 2 * _trained_entities(graph) * each


class Sizes(NamedTuple):
    """In bytes. Of sharded tables, one shard."""

    weights: int
    accumulators: int
    graph: int  # the triples, the names and what the sampler derives from them
    step: int  # one worker's buffers
    encoded: int  # an encoder's vectors

    @property
    def tables(self) -> int:
        return self.weights + self.accumulators


def sizes(config: Config, model: Model, graph: KnowledgeGraph) -> Sizes:
    whole = [table.shape(len(graph.entities), len(graph.relations)) for table in model.tables.values()]
    shapes = [(-(-rows // config.parallel.shards), width) for rows, width in whole]
    weights = 4 * sum(rows * width for rows, width in shapes)
    accumulators = weights if config.train.optimizer == "adagrad" else 4 * sum(rows for rows, _ in shapes)
    is_ordered = config.negatives.by_relation or config.negatives.typed or config.parallel.partition_relations
    graph_bytes = sum(triples.nbytes for triples in graph.splits.values()) + 8 * is_ordered * len(graph.train)
    graph_bytes += 24 * (config.negatives.by_relation and config.negatives.from_chunk > 0) * len(graph.train)
    graph_bytes += graph.entities.nbytes + 28 * len(graph.entities)
    layout = Layout.of(config, model, len(graph.entities), 2 * len(graph.relations))
    batch, piece = layout.batch, layout.piece_size(model, piece_floats(config))
    floats = (4 * batch + layout.entity_uses) * model.dim + piece * layout.floats_per_example(model) // 2
    floats += layout.chunks * sum(table.width for table in model.scoring_tables.values()) + _shared_floats(model)
    if layout.relation_candidates:
        floats += (batch + layout.relation_candidates) * model.relation_width
    encoded = 0
    if model.encoder:
        floats += _encoded_rows(config, graph, layout.entity_uses) * model.dim
        encoded = 4 * len(graph.entities) * model.dim * min(2, config.encoder.layers)
        graph_bytes += 2 * 16 * len(graph.train)
    # Each value has a gradient, and about as much again goes to temporaries.
    step = 4 * 4 * floats + _GPU_BLOCK_BYTES * (config.parallel.devices != "cpu")
    return Sizes(weights, accumulators, graph_bytes, step, encoded)


def piece_floats(config: Config) -> int:
    """A step whose scores and candidates would be more than this is cut into pieces."""
    return 2**24 if config.parallel.devices == "cpu" else 2**28
