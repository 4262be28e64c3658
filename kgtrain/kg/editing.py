"""Graphs that are made from others, with fewer entities or with the relations in another order."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from kgtrain.kg.alignment import Alignment
from kgtrain.kg.graph import HEAD, SPLITS, TAIL, EntityTypes, KnowledgeGraph, find_ids


def appended(old: pa.Array, new: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The int32 id of each new name, and all names. Those that are not among the old ones come after them."""
    found = find_ids(new, old)
    ids = np.where(found >= 0, found, len(old) + np.cumsum(found < 0) - 1)
    return ids.astype(np.int32), pa.concat_arrays([old, new.filter(found < 0)])


def with_relations_first(graph: KnowledgeGraph, relations: pa.Array) -> KnowledgeGraph:
    """With these relations, whether it has their triples or not, and then its others."""
    ids, names = appended(relations, graph.relations)
    train, valid, test = map(Alignment(np.arange(len(graph.entities)), ids).translate, graph.splits.values())
    return replace(graph, relations=names, train=train, valid=valid, test=test)


def with_triples(graph: KnowledgeGraph, is_kept: dict[str, np.ndarray]) -> KnowledgeGraph:
    """With only some triples. `is_kept` has an (n,) mask for each split."""
    train, valid, test = (graph.splits[split][is_kept[split]] for split in SPLITS)
    weights = None if graph.weights is None else graph.weights[is_kept["train"]]
    return replace(graph, train=train, valid=valid, test=test, weights=weights)


def with_entities(graph: KnowledgeGraph, is_kept: np.ndarray) -> KnowledgeGraph:
    """With only the entities of an (entities,) mask, in their order, and only the triples between those."""
    ids = np.where(is_kept, is_kept.cumsum() - 1, -1)
    graph = with_triples(graph, {name: is_kept[each[:, [HEAD, TAIL]]].all(1) for name, each in graph.splits.items()})
    train, valid, test = map(Alignment(ids, np.arange(len(graph.relations))).translate, graph.splits.values())
    return replace(
        graph,
        entities=graph.entities.filter(is_kept),
        train=train,
        valid=valid,
        test=test,
        types=graph.types and EntityTypes.of(graph.types.of_each.filter(is_kept)),
        labels=None if graph.labels is None else graph.labels.filter(is_kept),
        shortlist=None if graph.shortlist is None else ids[graph.shortlist[is_kept[graph.shortlist]]],
    )
