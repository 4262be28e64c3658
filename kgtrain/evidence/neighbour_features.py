"""Features of a candidate that need no rules: its degrees, cosines between vectors, and random walks to it."""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from kgtrain.evidence.adjacency import Adjacency, all_edges, count_by, degree, edges_by, spread_position
from kgtrain.evidence.path_features import set_places
from kgtrain.jit import helper, kernel, viewer

# A table of rows, and the rows of any entities whose ids follow.
Vectors = tuple[ndarray, ndarray]

_DEGREE_FEATURES = (
    "edges",
    "edges of the asked step",
    "has none of those",
    "edges of the opposite step",
    "kinds of step",
)
_WALK_STEPS = 5
NEIGHBOUR_FEATURES = (
    *(f"{end}: {what}" for end in ("anchor", "candidate") for what in _DEGREE_FEATURES),
    "is the anchor",
    "likeness to the anchor",
    *(
        f"{how} likeness {pair}"
        for pair in ("to the known answers", "of the anchor to its own")
        for how in ("best", "mean")
    ),
    "common neighbours",
    *(f"chance that a random walk is there after step {steps}" for steps in range(1, _WALK_STEPS + 1)),
)
_CANDIDATE, _IS_ANCHOR = len(_DEGREE_FEATURES), 2 * len(_DEGREE_FEATURES)
_LIKENESS, _COMMON, _WALKS = _IS_ANCHOR + 1, _IS_ANCHOR + 6, _IS_ANCHOR + 7
# Each of these shows whether the candidate is the anchor's neighbour, since a longer walk can step there and come back.
LINK_FEATURES = (_WALKS, *range(_WALKS + 2, _WALKS + _WALK_STEPS))
_MOST_COMPARED = 16
# A walk skips the edges that it would take with a smaller chance than this.
# That bounds the work of each of its steps.
_LEAST_EARLY_CHANCE, _LEAST_CHANCE = 1e-5, 1e-4


class RandomWalk(NamedTuple):
    """Buffers for where a walk is now, and for where it goes next."""

    chances: ndarray  # (2, entities) all 0 between walks
    listed: ndarray  # (2, entities)

    @classmethod
    def room_for(cls, entities: int) -> "RandomWalk":
        return cls(np.zeros((2, entities), np.float32), np.empty((2, entities), np.int32))


def rows_of(vectors: Vectors, entities: ndarray) -> ndarray:
    """(n, width) their rows."""
    (table, appended), is_beyond = vectors, entities >= len(vectors[0])
    rows = table[entities.clip(max=len(table) - 1)]
    rows[is_beyond] = appended[entities[is_beyond] - len(table)]
    return rows


@viewer
def _row(vectors: Vectors, entity: int) -> ndarray:
    return vectors[0][entity] if entity < len(vectors[0]) else vectors[1][entity - len(vectors[0])]


@helper
def _cosine(left: ndarray, right: ndarray) -> float32:
    product = left_square = right_square = float32(0)
    for k in range(len(left)):
        product += left[k] * right[k]
        left_square += left[k] * left[k]
        right_square += right[k] * right[k]
    return product / max(float32(1e-30), np.sqrt(left_square) * np.sqrt(right_square))


@helper
def _write_cosines(graph: Adjacency, vectors: Vectors, entity: int, others: tuple[int, int], out: ndarray) -> None:
    """The best and the mean cosine between an entity and the ends of some edges."""
    size = others[1] - others[0]
    compared = min(size, _MOST_COMPARED)
    for number in range(compared):
        other = graph.neighbours[others[0] + spread_position(number, compared, size, 0)]
        cosine = _cosine(_row(vectors, entity), _row(vectors, other))
        out[0] = max(out[0], cosine) if number else cosine
        out[1] += cosine / compared


@helper
def _write_degrees(graph: Adjacency, entity: int, step: int, out: ndarray) -> None:
    asked, kinds = count_by(graph, entity, step), graph.first_group[entity + 1] - graph.first_group[entity]
    out[0], out[1], out[2] = np.log1p(degree(graph, entity)), np.log1p(asked), asked == 0
    out[3], out[4] = np.log1p(count_by(graph, entity, step ^ 1)), np.log1p(kinds)


@helper
def _write_walk_chances(graph: Adjacency, anchor: int, walk: RandomWalk, places: ndarray, features: ndarray) -> None:
    walk.chances[0, anchor], walk.listed[0, 0], count = 1, anchor, 1
    for taken in range(_WALK_STEPS + 1):
        now, then, following = walk.chances[taken % 2], walk.chances[1 - taken % 2], 0
        least = _LEAST_EARLY_CHANCE if taken < 2 else _LEAST_CHANCE
        for entity in walk.listed[taken % 2, :count]:
            chance, now[entity] = now[entity], 0
            if taken and places[entity] >= 0:
                features[places[entity], _WALKS + taken - 1] = np.log1p(chance / _LEAST_CHANCE)
            first, stop = all_edges(graph, entity)
            if taken == _WALK_STEPS or (taken and (entity == anchor or chance < least * (stop - first))):
                continue
            for neighbour in graph.neighbours[first:stop]:
                if not then[neighbour]:
                    walk.listed[1 - taken % 2, following] = neighbour
                    following += 1
                then[neighbour] += chance / float32(stop - first)
                if taken == 1 and places[neighbour] >= 0 and neighbour != entity:
                    features[places[neighbour], _COMMON] += 1
        count = following


@kernel
def describe_by_neighbours(
    graph: Adjacency,
    vectors: Vectors,
    query: tuple[int, int],
    memory: tuple[RandomWalk, ndarray],
    candidates: ndarray,
    features: ndarray,
) -> None:
    """Write the features of the (C,) candidates into a (C, features) array of zeros."""
    (anchor, step), (walk, places) = query, memory
    set_places(places, candidates, True)
    _write_walk_chances(graph, anchor, walk, places, features)
    set_places(places, candidates, False)
    for place in range(len(candidates)):
        candidate, row = candidates[place], features[place]
        if candidate >= 0:
            _write_degrees(graph, anchor, step, row)
            _write_degrees(graph, candidate, step ^ 1, row[_CANDIDATE:])
            row[_IS_ANCHOR], row[_COMMON] = candidate == anchor, np.log1p(row[_COMMON])
            row[_LIKENESS] = _cosine(_row(vectors, anchor), _row(vectors, candidate))
            _write_cosines(graph, vectors, candidate, edges_by(graph, anchor, step), row[_LIKENESS + 1 :])
            _write_cosines(graph, vectors, anchor, edges_by(graph, candidate, step ^ 1), row[_LIKENESS + 3 :])
