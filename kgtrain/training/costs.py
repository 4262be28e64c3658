"""Estimates of the time and the memory that settings need. They follow from the settings alone, never from a timing."""

from typing import NamedTuple

from kgtrain.config import Config
from kgtrain.data.graph import Graph
from kgtrain.kernels.types import Comparator
from kgtrain.models import Model

# A nominal core: multiply-adds a second in a matrix product, and what other work costs in multiply-adds.
CORE_RATE = 45e9
COMPARISON_COST = {Comparator.DOT: 1.0, Comparator.L2: 1.05, Comparator.L1: 3.0, Comparator.MODULUS: 5.0}
_ROW_COST = 90  # to look up one float, build a query from it and update it
_SCORE_COST = 40  # the loss of one score
PROCESS_BYTES = 350 * 10**6  # Python with torch and numba loaded
RANKING_BYTES = 400 * 10**6
GPU_RANKING_BYTES = 2 * 10**9


def candidates_per_chunk(config: Config, graph: Graph) -> int:
    negatives = config.negatives
    return len(graph.entities) if negatives.count == "all" else negatives.count + negatives.from_chunk


def _encoded_rows(config: Config, graph: Graph, entities: int) -> int:
    """About how many rows an encoder's layers read, to give vectors to this many entities."""
    fan_out = 1 + min(config.encoder.neighbours, 2 * len(graph.train) // len(graph.entities))
    return sum(min(len(graph.entities), entities * fan_out**layer) for layer in range(config.encoder.layers + 1))


def example_seconds(config: Config, model: Model, graph: Graph) -> float:
    """The time of one example on the nominal core."""
    candidates, chunk = candidates_per_chunk(config, graph), config.negatives.chunk
    cost = candidates * (3 * model.dim * COMPARISON_COST[model.comparator] + _SCORE_COST)
    cost += (3 + candidates / chunk) * model.dim * _ROW_COST / 2
    if model.one_relation_per_chunk:
        matrix = max(model.relation_width, model.projection_width)
        cost += matrix * (3 * (2 + candidates / chunk) + _ROW_COST / chunk)
    if config.loss.relation_weight:
        cost += 3 * 2 * len(graph.relations) * model.relation_width + model.dim * _ROW_COST
    if model.encoder:
        batch = config.train.batch_size
        rows = _encoded_rows(config, graph, 2 * batch + batch // chunk * candidates)
        cost += rows / batch * model.dim * (2 * model.dim + 2 * _ROW_COST)
    return cost / CORE_RATE


def ranking_seconds(model: Model, graph: Graph) -> float:
    """The time to rank one triple, on both sides, on the nominal core."""
    return 2 * len(graph.entities) * (model.dim * COMPARISON_COST[model.comparator] + 20) / CORE_RATE


class Sizes(NamedTuple):
    """In bytes. Under torchrun, the tables are one rank's shard."""

    weights: int
    accumulators: int
    graph: int  # the triples, the names and what the sampler derives from them
    step: int  # one worker's buffers
    encoded: int  # an encoder's vectors

    @property
    def tables(self) -> int:
        return self.weights + self.accumulators


def sizes(config: Config, model: Model, graph: Graph) -> Sizes:
    whole = model.trained_shapes(len(graph.entities), len(graph.relations)).values()
    shapes = [(-(-rows // config.parallel.ranks), width) for rows, width in whole]
    weights = 4 * sum(rows * width for rows, width in shapes)
    accumulators = weights if config.train.optimizer == "adagrad" else 4 * sum(rows for rows, _ in shapes)
    is_ordered = config.negatives.by_relation or config.negatives.typed or config.parallel.partition_relations
    graph_bytes = sum(triples.nbytes for triples in graph.splits.values()) + 8 * is_ordered * len(graph.train)
    graph_bytes += 24 * (config.negatives.by_relation and config.negatives.from_chunk > 0) * len(graph.train)
    graph_bytes += graph.entities.nbytes + 28 * len(graph.entities)
    batch, candidates = config.train.batch_size, candidates_per_chunk(config, graph)
    chunks = batch // config.negatives.chunk
    floats = (6 * batch + chunks * candidates) * model.dim + batch * candidates
    floats += chunks * (model.relation_width + model.projection_width)
    if config.loss.relation_weight:
        floats += (batch + 2 * len(graph.relations)) * model.relation_width + batch * 2 * len(graph.relations)
    encoded = 0
    if model.encoder:
        floats += _encoded_rows(config, graph, 2 * batch + chunks * candidates) * model.dim
        encoded = 4 * len(graph.entities) * model.dim * min(2, config.encoder.layers)
        graph_bytes += 2 * 16 * len(graph.train)
    # Each value has a gradient, and about as much again goes to temporaries.
    return Sizes(weights, accumulators, graph_bytes, 4 * 4 * floats, encoded)
