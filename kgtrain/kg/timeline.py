"""Holding out the latest triples, and moving that window forward as more arrive.

A triple counts from the first time at which its fact was known: its own, or that of a copy or a twin.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log
from kgtrain.errors import InputError
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import DATES, HEAD, TAIL, KnowledgeGraph, TimedTriples, no_triples
from kgtrain.kg.splitting import targets_of, ties_of, units_of
from kgtrain.kg.twins import Twins


def moments(times: np.ndarray) -> np.ndarray:
    """(n,) float64 in the same order. A triple without a time has always been known."""
    return np.where(np.isnan(times), -np.inf, times.astype(np.float64))


def earliest(times: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(n,) the first time in each one's group, or none if one there has none. A group is a member's position."""
    firsts, members = times.copy(), np.flatnonzero(groups != np.arange(len(groups)))
    with np.errstate(invalid="ignore"):
        np.minimum.at(firsts, groups[members], times[members])
    return firsts[groups]


def rejoined(graph: KnowledgeGraph) -> KnowledgeGraph:
    """A graph with times, unsplit. Its training triples come first."""
    if (pending := graph.pending) is None:
        return graph
    weights = None if graph.weights is None or pending.weights is None else np.append(graph.weights, pending.weights)
    train, times = np.concatenate([graph.train, pending.triples]), all_times(graph)
    unsplit: dict[str, Any] = {"valid": no_triples(), "test": no_triples(), "pending": None, "split_ties": None}
    return replace(graph, train=train, times=times, weights=weights, **unsplit)


def hold_out_latest(whole: KnowledgeGraph, config: DataConfig, earlier: KnowledgeGraph | None = None) -> KnowledgeGraph:
    """The window never moves back from that of `earlier`. What that trained on stays so, and nothing that it
    validated on becomes a test triple.
    """
    assert whole.times is not None
    triples, is_target = whole.train, targets_of(whole, config)
    if twins := Twins.of(triples):
        log.info("A triple takes the time of its earliest twin: %s.", twins.described(whole.relations))
    units = units_of(triples, ties_of(config), twins)
    when = moments(times := earliest(whole.times, units))
    valid_from, test_from = _cuts(when[is_target & (when > -np.inf)], config, earlier)
    is_trained, is_ranked = when < valid_from, np.zeros(len(units), bool)
    is_ranked[units[is_target]] = True
    is_ranked = is_ranked[units] & ~is_trained
    trained, pending = (TimedTriples(triples, times, whole.weights).take(rows) for rows in (is_trained, ~is_trained))
    graph = replace(
        whole,
        train=trained.triples,
        valid=triples[is_ranked & (when < test_from)],
        test=triples[is_ranked & (when >= test_from)],
        weights=trained.weights,
        times=trained.times,
        pending=pending if len(pending.triples) else None,
        split_ties=ties_of(config),
    )
    _note_split(graph, int((is_target & (when == -np.inf)).sum()))
    return graph


def _cuts(when: np.ndarray, config: DataConfig, earlier: KnowledgeGraph | None) -> tuple[float, float]:
    """The first moment of validation and of testing, for the (n,) moments of the triples that may be held out."""
    distinct, counts = np.unique(when, return_counts=True)
    has_valid, has_test, end = config.valid_share > 0, config.test_share > 0, len(distinct)
    if earlier is None and end < 1 + has_valid + has_test:
        raise InputError(
            f"the triples that may be held out have {counted(end, 'distinct time')}, and each split needs its own. "
            "Check data.time and data.split_relations, or unset data.time to split at random."
        )
    first_valid = first_test = min(1, end)
    if earlier is not None and earlier.times is not None:
        first_valid = int(np.searchsorted(distinct, moments(earlier.times).max(), "right"))
        validated_until = moments(times_of(earlier, earlier.valid)).max(initial=-np.inf)
        first_test = max(first_valid, int(np.searchsorted(distinct, validated_until, "right")))
    from_here_on = np.append(counts[::-1].cumsum()[::-1], 0)

    def start(share: float, first: int, stop: int) -> int:
        """Of the span up to `stop` that is nearest to this share. It is empty only if it must be."""
        if not share or first >= stop:
            return stop
        return first + int(np.abs(from_here_on[first:stop] - from_here_on[stop] - share * len(when)).argmin())

    test = start(config.test_share, max(first_test, min(first_valid + has_valid, end - 1)), end)
    valid = start(config.valid_share, first_valid, test)
    share, wanted = from_here_on[valid] / max(1, len(when)), config.valid_share + config.test_share
    if not wanted / 2 <= share <= 2 * wanted:
        log.warning(
            "%.1f%% of the triples are held out, not %.1f%%: their times allow no nearer cut.",
            100 * share,
            100 * wanted,
        )
    return np.append(distinct, np.inf)[valid], np.append(distinct, np.inf)[test]


def times_of(graph: KnowledgeGraph, held_out: np.ndarray) -> np.ndarray:
    """The times of some held-out triples, in the order of `pending`. Each split has that order too."""
    if graph.pending is None or not len(held_out):
        return np.empty(0)
    return graph.pending.times[occur_in(graph.pending.triples, held_out)]


def all_times(graph: KnowledgeGraph) -> np.ndarray:
    """Those of the training triples, and then those of the pending ones."""
    assert graph.times is not None
    return graph.times if graph.pending is None else np.append(graph.times, graph.pending.times)


def span_of(times: np.ndarray) -> list[str] | None:
    """The first and the last, as text. None if there is none."""
    if not len(times := times[~np.isnan(times)]):
        return None
    if times.dtype == DATES:
        return [str(np.datetime_as_string(time, "auto")) for time in (times.min(), times.max())]
    return [np.format_float_positional(time, trim="-") for time in (times.min(), times.max())]


def waiting(graph: KnowledgeGraph) -> np.ndarray:
    """(n, 3) the triples that are too late to train on, and of no relation to hold out."""
    triples = no_triples() if graph.pending is None else graph.pending.triples
    if len(triples) == len(graph.valid) + len(graph.test):
        return no_triples()
    return triples[~occur_in(triples, np.concatenate([graph.valid, graph.test]))]


def later_entities(graph: KnowledgeGraph, held_out: np.ndarray) -> int:
    """How many entities of these triples are in no training triple."""
    return int((graph.degrees[np.unique(held_out[:, [HEAD, TAIL]])] == 0).sum())


def _note_split(graph: KnowledgeGraph, untimed: int) -> None:
    parts = [
        f"{len(triples):,} {split}"
        + (" from {} to {}".format(*span) if (span := span_of(times_of(graph, triples))) else "")
        for split, triples in (("valid", graph.valid), ("test", graph.test))
    ]
    log.info("Held out the latest triples: %s, and %s. data.split=false trains on all.", *parts)
    if untimed:
        log.info("Trained on, for want of a time: %s.", counted(untimed, "triple"))
    if count := len(waiting(graph)):
        log.info("As late, and so neither trained on nor ranked: %s of other relations.", counted(count, "triple"))
    if graph.pending and (count := later_entities(graph, graph.pending.triples)):
        log.info(
            "%s only later, and so in no training triple. An update learns them once the window has moved on.",
            counted(count, "entity appears", "entities appear"),
        )
