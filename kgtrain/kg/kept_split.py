"""Splitting a graph that has changed as it was split before, so that a model of the old one can still be tested."""

from dataclasses import replace

import numpy as np

from kgtrain.config.schema import DataConfig
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import HEAD, RELATION, SPLITS, TAIL, KnowledgeGraph, find_ids, names_array
from kgtrain.kg.splitting import ties_of, units_of
from kgtrain.kg.twins import Twins

_TRAIN, _VALID, _TEST = range(3)


def split_like(whole: KnowledgeGraph, old: KnowledgeGraph, rules: DataConfig) -> KnowledgeGraph | None:
    """With the held-out triples of `old`, which was split by `rules`. None if most of those are gone.

    A new triple is trained on, unless those rules tie it to a held-out one.
    """
    triples, alignment = whole.train, Alignment.between(old, whole)
    splits = np.full(len(triples), _TRAIN, np.int8)
    for split, held_out in ((_TEST, old.test), (_VALID, old.valid)):
        splits[occur_in(triples, alignment.translate(held_out))] = split
    if 2 * np.count_nonzero(splits) <= len(old.valid) + len(old.test):
        return None
    tied = _highest(units_of(triples, ties_of(rules), Twins.of(triples)), splits)
    if rules.split_type and old.types is not None:
        tied = np.maximum(tied, _splits_by_entity(whole, old, rules, alignment))
    is_new = (splits == _TRAIN) & ~occur_in(triples, alignment.translate(old.train))
    splits[is_new] = tied[is_new]
    train, valid, test = (triples.compress(splits == split, axis=0) for split in range(len(SPLITS)))
    weights = None if whole.weights is None else whole.weights[splits == _TRAIN]
    if not len(train):
        return None
    return replace(whole, train=train, valid=valid, test=test, weights=weights, split_ties=ties_of(rules))


def _highest(units: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """(n,) the highest split in each triple's unit."""
    of_unit = np.zeros_like(splits)
    np.maximum.at(of_unit, units, splits)
    return of_unit[units]


def _splits_by_entity(whole: KnowledgeGraph, old: KnowledgeGraph, rules: DataConfig, ids: Alignment) -> np.ndarray:
    """(n,) for a split by whole entities: a triple of a relation to hold out goes where its entity went."""
    assert rules.split_type is not None

    def is_target(graph: KnowledgeGraph) -> np.ndarray:
        targets = find_ids(names_array(rules.split_relations), graph.relations)
        return np.isin(graph.train[:, RELATION], targets) | (not rules.split_relations)

    cold = np.setdiff1d(old.entities_of_type(rules.split_type), old.train[is_target(old)][:, [HEAD, TAIL]])
    of_entity = np.full(len(whole.entities) + 1, _TRAIN, np.int8)  # The last is for those that are gone.
    for split, held_out in ((_TEST, old.test), (_VALID, old.valid)):
        of_entity[ids.entities[np.intersect1d(cold, held_out[:, [HEAD, TAIL]])]] = split
    return of_entity[whole.train[:, [HEAD, TAIL]]].max(1) * is_target(whole)
