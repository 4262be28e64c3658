"""A small network over the entities' features. It turns an entity into a *key*, and an anchor and a step into a query.

A query's cosine with a key says how well that entity answers it. The network names no entity, so it also works for one
that has no triple. It learns from the training triples alone.
"""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import cross_entropy, gelu, normalize

from kgtrain.console import progress
from kgtrain.devices.processor import has_bf16, threads
from kgtrain.evidence.optimiser import AdamW
from kgtrain.files import scratch_array
from kgtrain.kg.features import FeatureSet
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph, pieces
from kgtrain.machine import usable_cores
from kgtrain.tables.store import row_blocks

_KEY_WIDTH, _HIDDEN, _NARROWEST = 256, 1024, 32
_BATCH, _DRAWN = 1024, 1024
_EPOCHS, _EXAMPLES_PER_EFFORT, _LEAST_UPDATES = 8, 1_000_000, 150
_RATE, _DECAY, _WARM_UP_UPDATES, _DROPOUT = 0.003, 0.05, 20, 0.1
_SHARPNESS = 20.0
_SAMPLE = 10_000
# In standard deviations. A rare bit of a fingerprint would otherwise outweigh all others.
_LARGEST_VALUE = 5.0


class Keys(NamedTuple):
    """Of n entities or queries. Whole numbers make a search fast, and its result the same in every batch."""

    values: ndarray  # (n, K) int8
    scales: ndarray  # (n,) float32 that give each row a length of 1; 0 for an entity without features

    @classmethod
    def of(cls, vectors: Tensor, is_present: ndarray) -> "Keys":
        values = (127 * vectors / vectors.abs().amax(1, keepdim=True).clamp(min=1e-30)).round()
        return cls(values.to(torch.int8).numpy(), (is_present / values.norm(dim=1).clamp(min=1).numpy()).astype("f4"))


class FeatureNetwork(NamedTuple):
    """With W inputs, keys of K values and H hidden units. Step s has row s + 1, and a step without a row has row 0."""

    means: Tensor  # (W,) of the sets' columns, side by side. Each set ends in a column that says who has it.
    factors: Tensor  # (W,) that give the inputs of each set a length of about 1
    to_key: Tensor  # (W, K)
    to_hidden: Tensor  # (W, H)
    from_hidden: Tensor  # (H, K)
    gates: Tensor  # (rows, K + H) less 1
    biases: Tensor  # (rows, K + H)
    log_sharpness: Tensor  # (rows,) what a cosine is multiplied by, over `_SHARPNESS`

    def inputs(self, sets: Sequence[FeatureSet], entities: ndarray) -> Tensor:
        """(n, W) with zeros for a set that an entity lacks."""
        values, has = _columns(sets, entities)
        bounds = self.factors.new_tensor(np.concatenate([_bounds(each) for each in sets]))
        return ((values.to(self.means.dtype) - self.means) * self.factors).clamp_(-bounds, bounds).mul_(has)

    def keys(self, sets: Sequence[FeatureSet], entities: ndarray) -> Keys:
        """In a mapped file."""
        values, scales = scratch_array((len(entities), self.to_key.shape[1]), np.int8), np.empty(len(entities), "f4")
        for part in row_blocks(len(entities), len(self.means)):
            vectors = self.inputs(sets, entities[part]) @ self.to_key
            values[part], scales[part] = Keys.of(vectors, has_features(sets, entities[part]))
        return Keys(np.asarray(values), scales)

    def queries(self, inputs: Tensor, steps: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """(n, K) of length 1, and the (n,) sharpness of each. With a generator, hidden units drop out."""
        rows, width = torch.where(steps + 1 < len(self.gates), steps + 1, 0), self.to_key.shape[1]
        units = torch.cat([inputs @ self.to_key, inputs @ self.to_hidden], dim=1)
        units = torch.addcmul(self.biases.to(units.dtype)[rows], units, (1 + self.gates).to(units.dtype)[rows])
        hidden = gelu(units[:, width:])
        if generator:
            hidden = hidden * ((torch.rand(hidden.shape[1], generator=generator) > _DROPOUT) / (1 - _DROPOUT)).to(
                hidden
            )
        return normalize(units[:, :width] + hidden @ self.from_hidden), _SHARPNESS * self.log_sharpness[rows].exp()

    def with_steps(self, old_steps: ndarray) -> "FeatureNetwork":
        """As `Combiner.with_steps`."""
        rows = torch.tensor([0, *np.where(old_steps + 1 < len(self.gates), old_steps + 1, 0)])
        return self._replace(gates=self.gates[rows], biases=self.biases[rows], log_sharpness=self.log_sharpness[rows])


def has_features(sets: Sequence[FeatureSet], entities: ndarray | slice) -> ndarray:
    return np.logical_or.reduce([each.has[entities] for each in sets])


def _columns(sets: Sequence[FeatureSet], entities: ndarray) -> tuple[Tensor, Tensor]:
    """(n, W) values, and whether each is there."""
    has = np.stack([each.has[entities] for each in sets], axis=1)
    values = np.hstack([part for number, each in enumerate(sets) for part in (each.of(entities), has[:, [number]])])
    return torch.from_numpy(values), torch.from_numpy(has.repeat([each.width + 1 for each in sets], axis=1))


def _bounds(features: FeatureSet) -> ndarray:
    return np.full(features.width + 1, _LARGEST_VALUE / math.sqrt(features.width + 1))


def _untrained(graph: KnowledgeGraph, entities: ndarray, generator: torch.Generator) -> FeatureNetwork:
    """A query starts as its anchor's key, and keys as the features' principal components."""
    means, factors, samples = [], [], []
    for each in graph.features:
        having = entities[each.has[entities]]
        samples.append(having[:: 1 + len(having) // _SAMPLE])
        values = each.of(samples[-1]).astype(np.float64) if len(having) else np.zeros((1, each.width))
        spreads = np.where(values.std(0) > 0, values.std(0), np.inf)
        means += [values.mean(0), [0]]
        factors += [np.append(1 / spreads, 1) / math.sqrt(each.width + 1)]
    inputs, rows = sum(each.width + 1 for each in graph.features), 2 * np.flatnonzero(graph.relation_counts)[-1] + 3
    # A small graph cannot train a large network.
    width = int(np.clip(2 ** (len(entities).bit_length() - 5), _NARROWEST, _KEY_WIDTH))
    hidden = width * _HIDDEN // _KEY_WIDTH
    network = FeatureNetwork(
        means=torch.tensor(np.concatenate(means), dtype=torch.float32),
        factors=torch.tensor(np.concatenate(factors), dtype=torch.float32),
        to_key=0.1 * width**-0.5 * torch.randn(inputs, width, generator=generator),
        to_hidden=torch.randn(inputs, hidden, generator=generator),
        from_hidden=0.1 * (hidden * width) ** -0.5 * torch.randn(hidden, width, generator=generator),
        gates=torch.zeros(rows, width + hidden),
        biases=torch.zeros(rows, width + hidden),
        log_sharpness=torch.zeros(rows),
    )
    sample = network.inputs(graph.features, np.unique(np.concatenate(samples)))
    components = torch.linalg.eigh(sample.T @ sample).eigenvectors.flip(1)[:, :width]
    network.to_key[:, : components.shape[1]] += components
    return network


def fit_network(graph: KnowledgeGraph, effort: float, deadline: float) -> FeatureNetwork | None:
    """By a softmax over the batch's own answers and uniform draws. None if no entity has features and a triple."""
    has = has_features(graph.features, slice(None))
    triples = np.concatenate([piece[has[piece[:, [HEAD, TAIL]]].all(1)] for piece in pieces(graph.train)])
    if not len(triples):  # Items may have features where users have none. Their keys still say which are alike.
        entities = np.flatnonzero(has & (graph.degrees > 0))
        return _untrained(graph, entities, torch.Generator().manual_seed(0)) if len(entities) else None
    degrees = np.bincount(triples[:, [HEAD, TAIL]].ravel(), minlength=len(has))
    entities, generator, draws = np.flatnonzero(degrees), torch.Generator().manual_seed(0), np.random.default_rng(0)
    batch, drawn = (min(most, max(_NARROWEST, len(triples) // 16)) for most in (_BATCH, _DRAWN))
    total = max(_LEAST_UPDATES, round(min(_EPOCHS * 2 * len(triples), _EXAMPLES_PER_EFFORT * effort) / batch))
    # How often an entity is expected among a batch's candidates.
    log_draws = torch.from_numpy(np.log(batch * degrees / degrees.sum() + drawn / len(entities))).float()
    started = time.monotonic()
    with threads(usable_cores()), progress("learning from features", total, " steps", delay=1) as bar:
        network = _untrained(graph, entities, generator)
        optimiser = AdamW(network[2:], _DECAY)
        for number in range(total):
            if (done := max(number / total, (time.monotonic() - started) / max(1e-9, deadline - started))) >= 1:
                break
            chosen, backwards = triples[draws.integers(len(triples), size=batch)], draws.integers(2, size=batch)
            anchors, answers = np.where(backwards, chosen[:, [TAIL, HEAD]].T, chosen[:, [HEAD, TAIL]].T)
            candidates = np.append(answers, entities[draws.integers(len(entities), size=drawn)])
            with torch.enable_grad():
                loss = _loss(
                    network, graph, anchors, 2 * chosen[:, RELATION] + backwards, candidates, log_draws, generator
                )
                optimiser.step(loss, _RATE * min(1, (number + 1) / _WARM_UP_UPDATES) * (1 - done))
            bar.update()
    return FeatureNetwork(*(each.detach() for each in network))


def _loss(
    network: FeatureNetwork,
    graph: KnowledgeGraph,
    anchors: ndarray,
    steps: ndarray,
    candidates: ndarray,
    log_draws: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """The first n candidates are the answers of the n queries."""
    count, ids = len(anchors), torch.from_numpy(candidates)
    inputs = network.inputs(graph.features, np.append(anchors, candidates))
    with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16()):
        queries, sharpness = network.queries(inputs[:count], torch.from_numpy(steps), generator)
        queries, keys = queries * sharpness[:, None], normalize(inputs[count:] @ network.to_key)
        logits = (queries @ keys.T).float()
    offsets = torch.where(ids[:count, None] == ids, -torch.inf, -log_draws[ids]).fill_diagonal_(0)
    return cross_entropy(logits + offsets, torch.arange(count))
