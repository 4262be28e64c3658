"""The columns that describe a query's candidates to the combiner, and what is left of them for a cold entity."""

import numpy as np
from numpy import ndarray

from kgtrain.evidence.by_features import NEEDING_THE_ANCHORS_EDGES, NEEDING_THE_CANDIDATES_EDGES, OF_FEATURES
from kgtrain.evidence.neighbour_features import NEIGHBOUR_FEATURES
from kgtrain.evidence.path_features import PATH_FEATURES

_AMONG_CANDIDATES = ("log-probability", "margin to the best", "rank")
OF_THE_GRAPH = (
    *PATH_FEATURES,
    *NEIGHBOUR_FEATURES,
    "vectors: score",
    *(f"{source}: {what}" for source in ("vectors", "rules") for what in _AMONG_CANDIDATES),
)
# A run without features has only the first ones.
COLUMNS = (
    *OF_THE_GRAPH,
    *OF_FEATURES,
    *(f"features: {what}" for what in _AMONG_CANDIDATES),
    *("the anchor is cold", "the candidate is cold"),
)
COLUMN = {name: number for number, name in enumerate(COLUMNS)}


def _needing_triples(other_end: str, of_features: tuple[str, ...]) -> ndarray:
    """The columns that need the triples of one end: all of the graph's, apart from the other end's degrees."""
    of_graph = (name for name in OF_THE_GRAPH if not name.startswith(f"{other_end}:") and name != "is the anchor")
    return np.array([COLUMN[name] for name in (*of_graph, *of_features)])


_LOST_BY_COLD_ANCHORS = _needing_triples("candidate", NEEDING_THE_ANCHORS_EDGES)
_LOST_BY_COLD_CANDIDATES = _needing_triples("anchor", NEEDING_THE_CANDIDATES_EDGES)
_SCORES, _RANKS = (
    [
        COLUMN[name]
        for name in OF_THE_GRAPH
        if name.startswith(("vectors:", "rules:")) and name.endswith("rank") == is_rank
    ]
    for is_rank in (False, True)
)


def make_cold(features: ndarray, is_filled: ndarray, anchors: ndarray, candidates: ndarray) -> None:
    """In (n, C, columns) features, forget the triples of the anchors and candidates of an (n,) and an (n, C) mask.

    To the vectors and the rules, a cold candidate is then as poor as their last one.
    """
    is_ranked, (rows, places) = (is_filled & ~candidates)[..., None], np.nonzero(candidates & is_filled)
    lowest = features[..., _SCORES].min(1, where=is_ranked, initial=0)
    last = features[..., _RANKS].max(1, where=is_ranked, initial=0)
    features[rows[:, None], places[:, None], _LOST_BY_COLD_CANDIDATES] = 0
    features[rows[:, None], places[:, None], _SCORES] = lowest[rows]
    features[rows[:, None], places[:, None], _RANKS] = last[rows]
    features[rows, places, COLUMN["the candidate is cold"]] = 1
    for row in np.flatnonzero(anchors):
        features[row][:, _LOST_BY_COLD_ANCHORS] = 0
        features[row, :, COLUMN["the anchor is cold"]] = 1


def relative_scores(scores: ndarray, is_filled: ndarray) -> ndarray:
    """(n, C, 3) the log-probability, margin and log rank of (n, C) scores within their query. Ties share a rank."""
    scores = np.where(is_filled, scores.astype(np.float64), -1e300)
    margins = scores - scores.max(1, keepdims=True)
    log_probabilities = margins - np.log(np.exp(margins).sum(1, keepdims=True))
    order = np.argsort(-scores, axis=1)
    is_new = np.diff(np.take_along_axis(scores, order, 1), axis=1, prepend=np.inf) != 0
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, np.maximum.accumulate(is_new * np.arange(scores.shape[1]), axis=1), 1)
    return np.stack([log_probabilities.clip(-30), margins.clip(-30), np.log1p(ranks)], axis=2) * is_filled[..., None]
