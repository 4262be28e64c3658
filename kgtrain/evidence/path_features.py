"""The features that rules give a query's candidates. The rules also add candidates that the vectors have missed."""

import numpy as np
from numpy import float32, ndarray

from kgtrain.evidence.adjacency import Adjacency, count_by, edges_by
from kgtrain.evidence.walking import Tree, Walk, follow
from kgtrain.evidence.weighing import Reached, Weights, band, prior_for, score_reached, vote
from kgtrain.jit import helper, kernel

_LENGTHS = ("1 step", "2 steps", "3 steps", "more steps")
_OF_A_LENGTH = ("best confidence", "best confidence of a band", "sum of those", "confidence times paths", "rules")
PATH_FEATURES = (
    *(f"{length}: {what}" for length in _LENGTHS for what in _OF_A_LENGTH),
    *(f"{place} confidence of a longer path" for place in ("best", "second", "third")),
    "weight of the rules of one step",
    "weight of the longer rules",
    "prior",
)
_LONGEST, _FEATURES_PER_LENGTH = len(_LENGTHS), len(_OF_A_LENGTH)
_BEST_THREE = _LONGEST * _FEATURES_PER_LENGTH
SHORT_WEIGHT, LONG_WEIGHT, PRIOR = range(_BEST_THREE + 3, _BEST_THREE + 6)
_NO_PLACE, _RULED_OUT = -1, -2
# Confidences span orders of magnitude, so a feature is log(1 + this * confidence).
_SCALE = float32(300)


@helper
def _add_best(reached: Reached, count: int, places: ndarray, kinds: ndarray, fits: ndarray, added: ndarray) -> None:
    """Fill `added` with the best entities that are no candidates yet, and whose type fits."""
    size = 0
    for entity in reached.listed[:count]:
        reached.marks[entity], value = 0, reached.values[entity]
        is_better = size < len(added) or value > reached.values[added[-1]]
        if is_better and places[entity] == _NO_PLACE and fits[kinds[entity]]:
            size = min(size + 1, len(added))
            place = size - 1
            while place and reached.values[added[place - 1]] < value:
                added[place], place = added[place - 1], place - 1
            added[place] = entity


@helper
def _add_arrival(features: ndarray, length: int, confidence: float, of_band: float, paths: int, weight: float) -> None:
    of_length = features[(min(_LONGEST, length) - 1) * _FEATURES_PER_LENGTH :]
    of_length[0], of_length[1] = max(of_length[0], confidence), max(of_length[1], of_band)
    of_length[2] += of_band
    of_length[3] += confidence * paths
    of_length[4] += 1 / _SCALE
    features[SHORT_WEIGHT if length == 1 else LONG_WEIGHT] += weight
    if length > 1:
        for place in range(_BEST_THREE, _BEST_THREE + 3):
            features[place], of_band = max(features[place], of_band), min(features[place], of_band)


@kernel
def describe_by_rules(
    graph: Adjacency,
    rules: tuple[Tree, Weights, ndarray, ndarray, ndarray],
    query: tuple[int, int],
    types: tuple[ndarray, ndarray],
    memory: tuple[Walk, Reached, ndarray],
    candidates: ndarray,
    given: int,
    features: ndarray,
) -> None:
    """Add candidates after the first `given` of the (C,) list, in which an empty place holds -1.

    The features of all are written into a (C, features) array of zeros.
    """
    (tree, weights, lengths, confidences, band_confidences), (anchor, step) = rules, query
    walk, reached, places = memory
    first, stop = edges_by(graph, anchor, step)
    for answer in graph.neighbours[first:stop]:
        places[answer] = _RULED_OUT
    set_places(places, candidates, True)
    arrivals = follow(graph, tree, anchor, walk)[0]
    count = score_reached(graph, step, walk, arrivals, weights, reached)
    _add_best(reached, count, places, types[0], types[1], candidates[given:])
    set_places(places, candidates, True)
    for arrival in range(arrivals):
        rule, place = walk.rules[arrival], places[walk.entities[arrival]]
        if place >= 0:
            of_band, weight = band_confidences[rule, band(walk.shares[arrival])], vote(weights, walk, arrival)
            _add_arrival(features[place], lengths[rule], confidences[rule], of_band, walk.paths[arrival], weight)
    for place in range(len(candidates)):
        if candidates[place] >= 0:
            row = features[place]
            row[PRIOR] = weights.priors[prior_for(count_by(graph, candidates[place], step ^ 1))]
            for column in range(SHORT_WEIGHT):
                row[column] = np.log1p(_SCALE * row[column]) if row[column] else 0
    set_places(places, candidates, False)
    for answer in graph.neighbours[first:stop]:
        places[answer] = _NO_PLACE


@helper
def set_places(places: ndarray, candidates: ndarray, are_set: bool) -> None:
    """Note in the (entities,) places where each candidate stands, or clear that again."""
    for place in range(len(candidates)):
        if candidates[place] >= 0:
            places[candidates[place]] = place if are_set else _NO_PLACE
