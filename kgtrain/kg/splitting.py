"""Holding out validation and test triples, so that each of their entities and relations stays in training.
Only a split by whole entities makes no such promise.

The *unit* that moves is a triple with its twins, or all the triples between two entities. A *cover* is a set of units
that stays in training and touches every entity and relation.
"""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log
from kgtrain.errors import InputError, suggestion
from kgtrain.kg.duplicates import find_repeats, first_equal, merge_repeats, occur_in
from kgtrain.kg.graph import (
    HEAD,
    RELATION,
    TAIL,
    TRIPLES_PER_PIECE,
    KnowledgeGraph,
    Ties,
    find_ids,
    names_array,
    no_triples,
)
from kgtrain.kg.twins import Twins

_TRAIN, _VALID, _TEST = range(3)
_DEALING_ROUNDS = 20


def pooled(graph: KnowledgeGraph, config: DataConfig) -> KnowledgeGraph:
    """The graph with all triples in training. Given splits are pooled only for folds, or to split by entity."""
    if not (len(graph.valid) or len(graph.test)):
        return graph
    if not (config.folds or config.split_type):
        raise InputError("data.split is on, but the input has valid or test triples of its own. Unset data.split.")
    if graph.weights is not None:
        raise InputError(
            "the input's valid and test triples have no weights, so it cannot be split anew. Pass one file."
        )
    log.info("The input's own train, valid and test triples are put together, and split anew.")
    triples = np.concatenate(list(graph.splits.values()))
    if config.duplicates == "merge":
        triples = merge_repeats(triples, None, find_repeats(triples))[0]
    return replace(graph, train=triples, valid=no_triples(), test=no_triples(), given_lists={})


def hold_out_at_random(whole: KnowledgeGraph, config: DataConfig, seed: int) -> KnowledgeGraph:
    """`seed` is for a split without `data.seed`."""
    seed = seed if config.seed is None else config.seed
    graph = replace(split_graph(whole, config, seed), split_seed=seed)
    log.info(
        "Held out %s valid and %s test triples. data.split=false trains on all.",
        f"{len(graph.valid):,}",
        f"{len(graph.test):,}",
    )
    if config.split_type:
        ends = np.unique(np.concatenate([graph.valid, graph.test])[:, [HEAD, TAIL]])
        if unseen := int((graph.degrees[ends] == 0).sum()):
            remedy = "" if config.split_relations else " If you name a relation to hold out, their other triples stay."
            log.warning(
                "%s in the held-out triples will have no training triple, and can only be ranked by chance.%s",
                *(counted(unseen, "entity", "entities"), remedy),
            )
    return graph


def ties_of(config: DataConfig) -> Ties:
    return "pairs" if config.split_pairs else "twins"


def units_of(triples: np.ndarray, ties: Ties, twins: Twins) -> np.ndarray:
    """(n,) each triple's unit, which is identified by the position of its first triple."""
    return first_equal(np.sort(triples[:, [HEAD, TAIL]], axis=1)) if ties == "pairs" else twins.groups(triples)


def with_split_of(graph: KnowledgeGraph, stored: KnowledgeGraph) -> KnowledgeGraph:
    """A warm start or another version may have held out other triples of the same input. A run keeps those."""
    if graph.split_seed is None or all(map(np.array_equal, graph.splits.values(), stored.splits.values())):
        return graph
    if not _is_same_but_for_split(graph, stored):
        return graph
    kept = stored.in_memory()
    return replace(
        graph, train=kept.train, valid=kept.valid, test=kept.test, weights=kept.weights, split_ties=kept.split_ties
    )


def _is_same_but_for_split(graph: KnowledgeGraph, other: KnowledgeGraph) -> bool:
    """Whether they have the same names and the same triples in all, with the same weights where both train on one."""
    if not (graph.entities.equals(other.entities) and graph.relations.equals(other.relations)):
        return False
    triples, others = (np.concatenate(list(each.splits.values())) for each in (graph, other))
    if not np.array_equal(triples[np.lexsort(triples.T)], others[np.lexsort(others.T)]):
        return False
    if graph.weights is None or other.weights is None:
        return graph.weights is other.weights
    # Splitting keeps the triples' order, so the shared ones line up.
    return np.array_equal(
        graph.weights[occur_in(graph.train, other.train)], other.weights[occur_in(other.train, graph.train)]
    )


def split_graph(graph: KnowledgeGraph, config: DataConfig, seed: int) -> KnowledgeGraph:
    triples, is_target, generator = graph.train, targets_of(graph, config), np.random.default_rng(seed)
    if twins := Twins.of(triples):
        log.info("A triple is held out together with its twins: %s.", twins.described(graph.relations))
    units = units_of(triples, ties_of(config), twins)
    targets = int(is_target.sum())
    wanted_valid, wanted_test = round(config.valid_share * targets), round(config.test_share * targets)
    if config.split_type:
        splits = _assign_by_entity(graph, config, units, is_target, generator)
    elif config.folds:
        is_test = _assign_folds(graph, units, is_target, config.folds, generator) == config.fold - 1
        splits, rest = np.full(len(triples), _TEST, np.int8), replace(graph, train=triples[~is_test])
        units_of_rest = (np.cumsum(~is_test) - 1)[units[~is_test]]
        splits[~is_test] = _assign_splits(rest, units_of_rest, is_target[~is_test], wanted_valid, 0, generator)
    else:
        splits = _assign_splits(graph, units, is_target, wanted_valid, wanted_test, generator)
    train, valid, test = (triples.compress(splits == split, axis=0) for split in (_TRAIN, _VALID, _TEST))
    if not len(train):
        raise InputError("the split leaves no triple to train on. Lower its shares.")
    weights = None if graph.weights is None else graph.weights[splits == _TRAIN]
    return replace(graph, train=train, valid=valid, test=test, weights=weights, split_ties=ties_of(config))


def _assign_splits(
    graph: KnowledgeGraph,
    units: np.ndarray,
    is_target: np.ndarray,
    wanted_valid: int,
    wanted_test: int,
    generator: Generator,
) -> np.ndarray:
    """(n,) each triple's split, with about the wanted numbers of target triples in valid and test."""
    sizes = np.zeros(len(units), np.int32)  # of each unit, in target triples
    np.add.at(sizes, units[is_target], np.int32(1))
    targets, wanted = int(is_target.sum()), wanted_valid + wanted_test
    order = np.arange(len(units), dtype=units.dtype)
    generator.shuffle(order)
    is_free = _outside_cover(graph, units, sizes > 0, order)
    if sizes[is_free].sum() < wanted:
        is_free = _outside_small_cover(graph, units, sizes, order)
    # The cover takes units from the end of `order`, so the free units at its start are a fair sample.
    chosen = order[is_free[order]][:wanted]
    totals = sizes[chosen].cumsum() - sizes[chosen]
    chosen, totals = chosen[totals < wanted], totals[totals < wanted]
    held_out = int(sizes[chosen].sum())
    if held_out < wanted:
        log.warning(
            "%s of %s triples (%.1f%%) are held out, not the %s asked for: that is the largest share found "
            "with every entity and relation still in training.",
            *(f"{held_out:,}", f"{targets:,}", 100 * held_out / max(1, targets), f"{wanted:,}"),
        )
    splits = np.full(len(units), _TRAIN, np.int8)
    splits[chosen] = np.where(totals < round(held_out * wanted_valid / max(1, wanted)), _VALID, _TEST)
    return splits[units]


def _assign_by_entity(
    graph: KnowledgeGraph, config: DataConfig, units: np.ndarray, is_target: np.ndarray, generator: Generator
) -> np.ndarray:
    """(n,) each triple's split. All target triples of an entity go where it goes, and to test before valid."""
    assert config.split_type is not None
    ends = graph.train[is_target][:, [HEAD, TAIL]]
    entities = generator.permutation(np.intersect1d(graph.entities_of_type(config.split_type), ends))
    if len(entities) < (config.folds or 2):
        raise InputError(
            f"only {counted(len(entities), 'entity', 'entities')} of the type {config.split_type!r} can be held out. "
            "Check data.split_type, data.split_relations and data.folds."
        )
    valid, test = (max(share > 0, round(share * len(entities))) for share in (config.valid_share, config.test_share))
    if config.folds:
        folds = np.array_split(entities, config.folds)
        entities, test = (
            np.concatenate(folds[config.fold - 1 :] + folds[: config.fold - 1]),
            len(folds[config.fold - 1]),
        )
    of_entity, splits = np.full(len(graph.entities), _TRAIN, np.int8), np.full(len(units), _TRAIN, np.int8)
    of_entity[entities[:test]], of_entity[entities[test : test + valid]] = _TEST, _VALID
    np.maximum.at(splits, units[is_target], of_entity[ends].max(1))
    return splits[units]


def _assign_folds(
    graph: KnowledgeGraph, units: np.ndarray, is_target: np.ndarray, count: int, generator: Generator
) -> np.ndarray:
    """(n,) each triple's fold, or -1 if it is in none. No entity or relation has all its triples in one fold."""
    is_movable = np.zeros(len(units), bool)
    is_movable[units[is_target]] = True
    is_movable[units[_lone_triples(graph, np.where(is_movable[units], units, -1))]] = False
    folds = np.full(len(units), -1, np.int8)
    folds[is_movable] = generator.permutation(int(is_movable.sum())) % count
    for _ in range(_DEALING_ROUNDS):
        if not len(stuck := np.unique(units[_lone_triples(graph, folds[units], generator)])):
            break
        folds[stuck] = (folds[stuck] + generator.integers(1, count, len(stuck))) % count
    folds[units[_lone_triples(graph, folds[units])]] = -1
    if never := int((is_target & (folds[units] < 0)).sum()):
        log.info("%s in no test fold, so that every entity and relation stays in training.", counted(never, "triple"))
    return folds[units]


def _lone_triples(graph: KnowledgeGraph, groups: np.ndarray, generator: Generator | None = None) -> np.ndarray:
    """One triple of each entity and relation whose triples are all in one of the (n,) groups, other than -1."""
    order = generator.permutation(len(groups)) if generator else np.arange(len(groups))
    found = []
    for representatives, columns in zip(_representatives(graph, order), ((HEAD, TAIL), (RELATION,)), strict=True):
        first = groups[representatives]
        is_lone = (representatives >= 0) & (first >= 0)
        for ids in (graph.train[:, column] for column in columns):
            is_lone[ids[groups != first[ids]]] = False
        found.append(representatives[is_lone])
    return np.concatenate(found)


def targets_of(graph: KnowledgeGraph, config: DataConfig) -> np.ndarray:
    """(n,) whether each triple is of a relation to hold out."""
    ids = find_ids(names_array(config.split_relations), graph.relations)
    if (ids < 0).any():
        name = config.split_relations[int(np.argmin(ids))]
        raise InputError(f"there is no relation {name!r} to hold out.{suggestion(name, graph.relations.to_pylist())}")
    return np.isin(graph.train[:, RELATION], ids) if len(ids) else np.ones(len(graph.train), bool)


def _representatives(graph: KnowledgeGraph, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each entity and for each relation, the last triple among `positions` that has it, or -1."""
    of_entity, of_relation = np.full(len(graph.entities), -1), np.full(len(graph.relations), -1)
    for start in range(0, len(positions), TRIPLES_PER_PIECE):
        piece = positions[start : start + TRIPLES_PER_PIECE]
        triples = graph.train.take(piece, axis=0)
        of_entity[triples[:, [HEAD, TAIL]].ravel()] = piece.repeat(2)
        of_relation[triples[:, RELATION]] = piece
    return of_entity, of_relation


def _outside_cover(graph: KnowledgeGraph, units: np.ndarray, is_movable: np.ndarray, order: np.ndarray) -> np.ndarray:
    """(n,) the movable units that a random cover leaves free. The cover prefers triples that cannot move anyway."""
    stay = np.flatnonzero(~is_movable[units])
    kept = np.concatenate(_representatives(graph, np.concatenate([order, stay]) if len(stay) else order))
    is_free = is_movable.copy()
    is_free[units[kept[kept >= 0]]] = False
    return is_free


def _outside_small_cover(graph: KnowledgeGraph, units: np.ndarray, sizes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Like `_outside_cover`, for a sparse graph. Wherever it can, one triple of the cover serves two entities."""
    triples, is_free = graph.train, sizes > 0
    order = order[np.argsort(-sizes[units[order]], kind="stable")]  # Small units come last, and so cover first.
    # A relation's only triple must stay, and so covers its entities for nothing.
    is_free[units[graph.relation_counts[triples[:, RELATION]] == 1]] = False

    def uncovered() -> tuple[np.ndarray, np.ndarray]:
        entities, relations = _representatives(graph, np.flatnonzero(~is_free[units]))
        return entities < 0, relations < 0

    ends = triples[order][:, [HEAD, TAIL]]
    useful = np.flatnonzero(uncovered()[0][ends].all(1) & (ends[:, 0] != ends[:, 1]))
    is_free[units[order[useful[_greedy_matching(ends[useful], len(graph.entities))]]]] = False
    for kind, representatives in enumerate(_representatives(graph, order)):
        is_free[units[representatives[uncovered()[kind] & (representatives >= 0)]]] = False
    return is_free


def _greedy_matching(edges: np.ndarray, entities: int) -> np.ndarray:
    """(n,) a subset of the (n, 2) edges in which no two share an entity, and to which none can be added.

    Each round takes the edges that both their entities like best. An entity likes the edge whose rarer end has the
    fewest edges left, since that end has the least choice, and among those the latest.
    """
    is_taken, is_matched, left = np.zeros(len(edges), bool), np.zeros(entities, bool), np.arange(len(edges))
    while len(left):
        ends = edges[left]
        priorities = left - len(edges) * np.bincount(ends.ravel())[ends].min(1)
        best = np.full(entities, priorities.min())
        np.maximum.at(best, ends.ravel(), priorities.repeat(2))
        taken = left[(best[ends] == priorities[:, None]).all(1)]
        is_taken[taken], is_matched[edges[taken]] = True, True
        left = left[~is_matched[ends].any(1)]
    return is_taken
