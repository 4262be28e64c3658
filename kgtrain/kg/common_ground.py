"""One set of triples and entities by which the models of several graphs are judged alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import find_repeats, merge_repeats
from kgtrain.kg.graph import HEAD, RELATION, SPLITS, TAIL, KnowledgeGraph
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
    for split in SPLITS:
        triples = np.concatenate(
            [ids.translate(graph.splits[split]) for ids, graph in zip(to_first, graphs, strict=True)]
        )
        triples = triples[(triples >= 0).all(1)]
        triples = triples[has_entity[triples[:, [HEAD, TAIL]]].all(1) & has_relation[triples[:, RELATION]]]
        splits[split] = merge_repeats(triples, None, find_repeats(triples))[0]
    grounds = []
    for graph, from_first, back in zip(graphs, alignments, to_first, strict=True):
        train, valid, test = map(from_first.translate, splits.values())
        # An entity that the first graph lacks never competes, so any type will do for it.
        types = graph.types if first.types is None else first.types._replace(ids=first.types.ids[back.entities])
        shared = replace(graph, train=train, valid=valid, test=test, weights=None, times=None, types=types)
        if any(other.pending is None for other in graphs):  # All are asked the same queries.
            shared = replace(shared, pending=None)
        shared = replace(inheriting(shared, graphs), unknown_origin=graph.unknown_origin)
        entities = np.sort(from_first.entities[has_entity])
        grounds.append(CommonGround(shared, None if len(entities) == len(graph.entities) else entities))
    return grounds
