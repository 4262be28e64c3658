"""The candidates that entities' features suggest for a query, and what the features say of each candidate.

An entity is *cold* if it has no training triple. Then its features are all that is known of it.
"""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy import float32, int32, ndarray

from kgtrain.devices.processor import threads
from kgtrain.evidence.adjacency import Adjacency, all_edges, edges_by, spread_position, steps_of
from kgtrain.evidence.feature_network import FeatureNetwork, Keys
from kgtrain.evidence.threads import PerThread
from kgtrain.evidence.words import WORD_FEATURES, WordIndex, Words, describe_by_words, mark_mentions
from kgtrain.jit import helper, kernel, viewer
from kgtrain.kg.graph import KnowledgeGraph, names_array
from kgtrain.kg.known import Queries

# How many candidates the features suggest among entities with triples, and among cold ones.
WARM_PLACES, COLD_PLACES = 80, 10
_BEST_AND_MEAN = "best", "mean"
NEEDING_THE_ANCHORS_EDGES = tuple(
    f"features: {how} likeness to the anchor's {whom}" for whom in ("answers", "neighbours") for how in _BEST_AND_MEAN
)
NEEDING_THE_CANDIDATES_EDGES = tuple(
    f"features: {how} {what}"
    for what in (
        "likeness of the anchor to its own",
        "likeness of the anchor to its neighbours",
        "score of its neighbours",
    )
    for how in _BEST_AND_MEAN
)
OF_FEATURES = (
    *("features: score", "features: likeness to the anchor", "features: both have some", "features: suggested"),
    *NEEDING_THE_ANCHORS_EDGES,
    *NEEDING_THE_CANDIDATES_EDGES,
    *WORD_FEATURES,
)
_SCORE, _LIKENESS, _BOTH, _SUGGESTED, _OF_ANCHOR = range(5)
_OF_CANDIDATE, _WORDS = _OF_ANCHOR + len(NEEDING_THE_ANCHORS_EDGES), len(OF_FEATURES) - len(WORD_FEATURES)
# Of an entity with more neighbours than this, an even sample is compared, or summed.
_MOST_COMPARED, _MOST_SUMMED = 16, 256
# What a text that names the other entity adds to a cosine, when candidates are chosen.
_MENTIONED = float32(0.12)
# An entity's mark during one search: a text names it, or it is a known answer.
_IS_MENTIONED, _IS_KNOWN = 1, 2


class KeyTable(NamedTuple):
    """The keys of all entities. Those of a model that is extended in memory lie beside the stored ones."""

    stored: ndarray  # (n, K) int8
    more: ndarray  # (m, K)
    rows: ndarray  # (entities,) each one's row among both
    scales: ndarray  # (entities,)

    @classmethod
    def of(cls, keys: Keys) -> "KeyTable":
        values = keys.values.view()
        values.flags.writeable = False  # Mapped or not, numba then compiles for one type.
        return cls(values, values[:0], np.arange(len(values)), keys.scales)

    def overlaid(self, entities: ndarray, keys: Keys, count: int) -> "KeyTable":
        """With other keys for some entities, of which there are now `count`."""
        rows, scales = (np.pad(each, (0, count - len(each))) for each in (self.rows, self.scales))
        rows[entities], scales[entities] = len(self.stored) + len(self.more) + np.arange(len(entities)), keys.scales
        more = np.concatenate([self.more, keys.values])
        more.flags.writeable = False
        return KeyTable(self.stored, more, rows, scales)


class QueryKey(NamedTuple):
    """A query in the space of the keys. Its cosine with one, times the sharpness, is that entity's score."""

    values: ndarray  # (K,) int8
    scale: float  # 0 if neither the anchor nor its answers have features
    sharpness: float


class FeatureEvidence:
    def __init__(self, graph: KnowledgeGraph, network: FeatureNetwork, keys: KeyTable, words: WordIndex | None) -> None:
        self.graph, self.keys, self._has_words = graph, keys, words is not None
        # In float64, a query's key does not depend on which others were asked with it.
        self._network = FeatureNetwork(*(each.double() for each in network))
        self.is_cold = graph.degrees == 0
        self._words = (words or WordIndex.of(names_array([""]))).words
        self._types = np.zeros(len(graph.entities), np.int32) if graph.types is None else graph.types.ids
        self._memory = PerThread(
            lambda: (np.zeros(len(graph.entities), np.int8), np.zeros(len(self._words.weights), np.int8))
        )

    @property
    def only_described(self) -> ndarray:
        """The ascending ids of the cold entities that have features."""
        return np.flatnonzero(self.is_cold & (self.keys.scales > 0))

    def query_keys(self, adjacency: Adjacency, queries: Queries) -> list[QueryKey]:
        """An anchor without features asks for what is like its known answers."""
        steps, is_present = steps_of(queries), self.keys.scales[queries.anchors] > 0
        with threads(1) if len(queries.anchors) == 1 else nullcontext():
            inputs = self._network.inputs(self.graph.features, queries.anchors)
            vectors, sharpness = self._network.queries(inputs, torch.from_numpy(steps))
            for row in np.flatnonzero(~is_present):
                query = int(queries.anchors[row]), int(steps[row])
                is_present[row] = _sum_answers(adjacency, self.keys, query, vectors.numpy()[row])
            values, scales = Keys.of(vectors, is_present)
        return list(map(QueryKey, values, scales.tolist(), sharpness.tolist()))

    def suggest(
        self, adjacency: Adjacency, query: tuple[int, int], key: QueryKey, fits: ndarray, *, lists_cold: bool
    ) -> ndarray:
        """The best entities whose type `fits`, less the known answers."""
        count, marks = WARM_PLACES + COLD_PLACES * lists_cold, self._memory.get()[0]
        best, scores = np.full(count, -1), np.full(count, -np.inf, np.float32)
        if key.scale:
            kinds = self._types, fits, self.is_cold
            _suggest(adjacency, self.keys, self._words, self._has_words, query, key, kinds, marks, best, scores)
        return best[best >= 0]

    def describe(
        self,
        adjacency: Adjacency,
        query: tuple[int, int],
        key: QueryKey,
        candidates: ndarray,
        suggested: ndarray,
        out: ndarray,
    ) -> None:
        """Write `OF_FEATURES` of the (C,) candidates into a (C, features) array of zeros."""
        _describe(adjacency, self.keys, query, key, candidates, out)
        out[:, _SUGGESTED] = (candidates[:, None] == suggested).any(1)
        if self._has_words:
            describe_by_words(self._words, query[0], self._memory.get()[1], candidates, out[:, _WORDS:])


@viewer
def _key(keys: KeyTable, entity: int) -> ndarray:
    row = keys.rows[entity]
    return keys.stored[row] if row < len(keys.stored) else keys.more[row - len(keys.stored)]


@helper
def _cosine(key: ndarray, scale: float, keys: KeyTable, entity: int) -> float32:
    other, total = _key(keys, entity), int32(0)
    for k in range(len(key)):
        total = int32(total + int32(key[k]) * int32(other[k]))
    return float32(total) * float32(scale) * keys.scales[entity]


@kernel
def _sum_answers(graph: Adjacency, keys: KeyTable, query: tuple[int, int], out: ndarray) -> bool:
    """Write the (K,) sum of the keys of a query's known answers, and say whether any has one."""
    (first, stop), out[:] = edges_by(graph, query[0], query[1]), 0
    summed = min(stop - first, _MOST_SUMMED)
    for number in range(summed):
        answer = graph.neighbours[first + spread_position(number, summed, stop - first, 0)]
        key = _key(keys, answer)
        for k in range(len(out)):
            out[k] += keys.scales[answer] * key[k]
    return bool(out.any())


@kernel
def _suggest(
    graph: Adjacency,
    keys: KeyTable,
    words: Words,
    has_words: bool,
    query: tuple[int, int],
    key: QueryKey,
    kinds: tuple[ndarray, ndarray, ndarray],
    marks: ndarray,
    best: ndarray,
    scores: ndarray,
) -> None:
    """Fill `best`, whose first `WARM_PLACES` are for entities with triples and the rest for cold ones.

    Each of the two parts is kept sorted by insertion. The (entities,) marks are 0 between calls.
    """
    (anchor, step), (types, fits, is_cold) = query, kinds
    first, stop = edges_by(graph, anchor, step)
    if has_words:
        mark_mentions(words, anchor, marks, _IS_MENTIONED)
    for answer in graph.neighbours[first:stop]:
        marks[answer] = _IS_KNOWN
    for entity in range(len(marks)):
        mark, marks[entity] = marks[entity], 0
        top, place = (WARM_PLACES, len(best) - 1) if is_cold[entity] else (0, WARM_PLACES - 1)
        if mark == _IS_KNOWN or place < top or not (keys.scales[entity] and fits[types[entity]]):
            continue
        score = _cosine(key.values, key.scale, keys, entity) + _MENTIONED * float32(mark)
        if score > scores[place]:
            while place > top and scores[place - 1] < score:
                best[place], scores[place], place = best[place - 1], scores[place - 1], place - 1
            best[place], scores[place] = entity, score


@helper
def _write_cosines(
    graph: Adjacency, keys: KeyTable, key: ndarray, scale: float, edges: tuple[int, int], skipped: int, out: ndarray
) -> None:
    """The best and the mean cosine between a key and the ends of some edges, apart from one entity."""
    size, count = edges[1] - edges[0], 0
    for number in range(min(size, _MOST_COMPARED)):
        other = graph.neighbours[edges[0] + spread_position(number, min(size, _MOST_COMPARED), size, 0)]
        if other != skipped and keys.scales[other]:
            cosine = _cosine(key, scale, keys, other)
            out[0], out[1], count = max(out[0], cosine) if count else cosine, out[1] + cosine, count + 1
    out[1] /= max(1, count)


@kernel
def _describe(
    graph: Adjacency, keys: KeyTable, query: tuple[int, int], key: QueryKey, candidates: ndarray, features: ndarray
) -> None:
    anchor, step = query
    of_anchor, anchor_scale = _key(keys, anchor), keys.scales[anchor]
    for place in range(len(candidates)):
        candidate, row = candidates[place], features[place]
        if candidate < 0:
            continue
        own, scale, neighbours = _key(keys, candidate), keys.scales[candidate], all_edges(graph, candidate)
        row[_SCORE] = key.sharpness * _cosine(key.values, key.scale, keys, candidate)
        row[_LIKENESS], row[_BOTH] = _cosine(own, scale, keys, anchor), anchor_scale * scale > 0
        _write_cosines(graph, keys, own, scale, edges_by(graph, anchor, step), candidate, row[_OF_ANCHOR:])
        _write_cosines(graph, keys, own, scale, all_edges(graph, anchor), candidate, row[_OF_ANCHOR + 2 :])
        asking = edges_by(graph, candidate, step ^ 1)
        _write_cosines(graph, keys, of_anchor, anchor_scale, asking, anchor, row[_OF_CANDIDATE:])
        _write_cosines(graph, keys, of_anchor, anchor_scale, neighbours, anchor, row[_OF_CANDIDATE + 2 :])
        _write_cosines(graph, keys, key.values, key.scale, neighbours, anchor, row[_OF_CANDIDATE + 4 :])
