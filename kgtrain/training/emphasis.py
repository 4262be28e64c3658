"""Each training triple's weight in the loss: its own, times how recent it is, times whether its relation is asked."""

from dataclasses import replace

import numpy as np

from kgtrain.config.schema import Config
from kgtrain.kg.graph import HEAD, RELATION, KnowledgeGraph, find_ids, names_array

# A weight halves with each such share of a history that comes after its triple, down to a floor.
_HALF_LIFE_FOR_A_HEAD, _FLOOR_FOR_A_HEAD = 0.15, 0.1
_HALF_LIFE_FOR_A_RELATION, _FLOOR_FOR_A_RELATION = 0.1, 0.03


def asked_triples(graph: KnowledgeGraph, config: Config) -> np.ndarray | None:
    """(n,) whether each training triple is of `eval.relations`. None unless those are some, and not all."""
    if not config.eval.relations:
        return None
    is_asked = np.isin(graph.train[:, RELATION], find_ids(names_array(config.eval.relations), graph.relations))
    return is_asked if is_asked.any() and not is_asked.all() else None


def with_emphasis(graph: KnowledgeGraph, config: Config) -> KnowledgeGraph:
    """The graph, with the weights that training uses."""
    factors, loss = [], config.loss
    if loss.recency and graph.times is not None:
        factors.append(1 + loss.recency * (_recency(graph.train, graph.times) - 1))
    if loss.side_weight != 1 and (is_asked := asked_triples(graph, config)) is not None:
        factors.append(np.where(is_asked, np.float32(1), np.float32(loss.side_weight)))
    if not factors:
        return graph
    return replace(graph, weights=np.prod(factors if graph.weights is None else [*factors, graph.weights], axis=0))


def _recency(triples: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(n,) float32 with a mean of 1. A triple without a time has 1.

    Half of it follows what each head has turned to lately, and half what is current among all heads.
    """
    weights, timed = np.ones(len(triples), np.float32), np.flatnonzero(~np.isnan(times))
    if len(timed):
        heads, relations, times = triples[timed, HEAD].astype(np.int64), triples[timed, RELATION], times[timed]
        own = _decayed(heads << 32 | relations, times, _HALF_LIFE_FOR_A_HEAD, _FLOOR_FOR_A_HEAD)
        weights[timed] = (own + _decayed(relations, times, _HALF_LIFE_FOR_A_RELATION, _FLOOR_FOR_A_RELATION)) / 2
    return weights


def _decayed(histories: np.ndarray, times: np.ndarray, half_life: float, floor: float) -> np.ndarray:
    """(n,) with a mean of 1 in each history. Only the order of the times counts, so their unit does not."""
    order = np.lexsort((times, histories))
    histories, times = histories[order], times[order]
    starts_history = np.append(True, histories[1:] != histories[:-1])
    history, moment = (
        starts_history.cumsum() - 1,
        (starts_history | np.append(True, times[1:] != times[:-1])).cumsum() - 1,
    )
    sizes, ties = np.bincount(history), np.bincount(moment)
    later = sizes.cumsum()[history] - (ties.cumsum() - ties / 2)[moment]
    decayed, weights = floor + 0.5 ** (later / sizes[history] / half_life), np.empty(len(order), np.float32)
    weights[order] = decayed / (np.bincount(history, decayed) / sizes)[history]
    return weights
