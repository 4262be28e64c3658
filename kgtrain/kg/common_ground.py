"""One set of triples and entities by which the models of several graphs are judged alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import find_repeats, merge_repeats, starts_with
from kgtrain.kg.graph import SPLITS, KnowledgeGraph, no_triples
from kgtrain.kg.learned import inheriting


class CommonGround(NamedTuple):
    """In the ids of one of the graphs."""

    graph: KnowledgeGraph  # Each split has the triples of all graphs, as far as all have their names.
    entities: np.ndarray | None  # the ascending ids of those that all graphs have; None where that is every one


def common_ground(graphs: Sequence[KnowledgeGraph]) -> list[CommonGround]:
    """For each of the graphs. The entities' types are those of the first."""
    if len({graph.is_validated for graph in graphs}) > 1:
        graphs = [replace(graph, is_validated=True) for graph in graphs]
    first = graphs[0]
    if all(graph.digests == first.digests for graph in graphs):
        return [CommonGround(graph, None) for graph in graphs]
    alignments = [Alignment.between(first, graph) for graph in graphs]
    has_entity, has_relation = (np.min(ids, axis=0) >= 0 for ids in zip(*alignments, strict=True))
    to_first, splits = [Alignment.between(graph, first) for graph in graphs], {}
    to_shared = [
        Alignment(np.where(has_entity[entities], entities, -1), np.where(has_relation[relations], relations, -1))
        for entities, relations in to_first
    ]
    for split in SPLITS:
        triples = no_triples()
        for ids, graph in zip(to_shared, graphs, strict=True):
            theirs = ids.translate(graph.splits[split])
            theirs = theirs.compress((theirs >= 0).all(1), axis=0)
            triples = theirs if starts_with(theirs, triples) else np.concatenate([triples, theirs])
        splits[split] = merge_repeats(triples, None, find_repeats(triples))[0]
    grounds, ties = [], next((graph.split_ties for graph in graphs if graph.split_ties), None)
    for graph, from_first, back in zip(graphs, alignments, to_first, strict=True):
        train, valid, test = map(from_first.translate, splits.values())
        # An entity that the first graph lacks never competes, so any type will do for it.
        types = graph.types if first.types is None else first.types._replace(ids=first.types.ids[back.entities])
        shared = replace(graph, train=train, valid=valid, test=test, weights=None, times=None, types=types)
        if any(other.pending is None for other in graphs):  # All are asked the same queries.
            shared = replace(shared, pending=None)
        shared = inheriting(replace(shared, split_ties=ties), graphs)
        shared = replace(shared, unknown_origin=graph.unknown_origin, split_ties=graph.split_ties)
        entities = np.sort(from_first.entities[has_entity])
        grounds.append(CommonGround(shared, None if len(entities) == len(graph.entities) else entities))
    return grounds
