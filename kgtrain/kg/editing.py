"""Graphs that are made from others, with fewer entities or with the relations in another order."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from kgtrain.kg.alignment import Alignment
from kgtrain.kg.graph import HEAD, SPLITS, TAIL, EntityTypes, GivenLists, KnowledgeGraph, find_ids


def appended(old: pa.Array, new: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The int32 id of each new name, and all names. Those that are not among the old ones come after them."""
    found = find_ids(new, old)
    ids = np.where(found >= 0, found, len(old) + np.cumsum(found < 0) - 1)
    return ids.astype(np.int32), pa.concat_arrays([old, new.filter(found < 0)])


def with_relations_first(graph: KnowledgeGraph, relations: pa.Array) -> KnowledgeGraph:
    """With these relations, whether it has their triples or not, and then its others."""
    ids, names = appended(relations, graph.relations)
    return replace(_translated(graph, Alignment(np.arange(len(graph.entities)), ids)), relations=names)


def renamed(graph: KnowledgeGraph, entities: pa.Array, relations: pa.Array) -> KnowledgeGraph:
    """An input that has no features yet, under other names. Those that are now equal become one."""
    encoded = [names.dictionary_encode() for names in (entities, relations)]
    ids = Alignment(*(each.indices.to_numpy() for each in encoded))
    firsts = np.unique(ids.entities, return_index=True)[1]
    return replace(
        _translated(graph, ids),
        entities=encoded[0].dictionary,
        relations=encoded[1].dictionary,
        types=graph.types and graph.types._replace(ids=graph.types.ids[firsts]),
        labels=None if graph.labels is None else graph.labels.take(firsts),
    )


def with_triples(graph: KnowledgeGraph, keeps: Callable[[np.ndarray], np.ndarray]) -> KnowledgeGraph:
    """With only some triples. `keeps` gives an (n,) mask for any (n, 3) of the graph's."""
    is_kept = {split: keeps(triples) for split, triples in graph.splits.items()}
    train, valid, test = (graph.splits[split][is_kept[split]] for split in SPLITS)
    weights, times = (None if each is None else each[is_kept["train"]] for each in (graph.weights, graph.times))
    pending = graph.pending and graph.pending.take(keeps(graph.pending.triples))
    lists = {
        name: each if (rows := is_kept[name.partition("_")[0]]).all() else GivenLists.of(each.ids[rows])
        for name, each in graph.given_lists.items()
    }
    return replace(
        graph, train=train, valid=valid, test=test, weights=weights, times=times, pending=pending, given_lists=lists
    )


def with_entities(graph: KnowledgeGraph, is_kept: np.ndarray) -> KnowledgeGraph:
    """With only the entities of an (entities,) mask, in their order, and only the triples between those."""
    ids = np.where(is_kept, is_kept.cumsum() - 1, -1)
    graph = with_triples(graph, lambda triples: is_kept[triples[:, [HEAD, TAIL]]].all(1))
    return replace(
        _translated(graph, Alignment(ids, np.arange(len(graph.relations)))),
        entities=graph.entities.filter(is_kept),
        types=graph.types and EntityTypes.of(graph.types.of_each.filter(is_kept)),
        labels=None if graph.labels is None else graph.labels.filter(is_kept),
        texts=None if graph.texts is None else graph.texts.filter(is_kept),
        features=tuple(replace(each, rows=each.rows[is_kept]) for each in graph.features),
        shortlist=None if graph.shortlist is None else ids[graph.shortlist[is_kept[graph.shortlist]]],
        given_lists={name: GivenLists.of(np.append(ids, -1)[each.ids]) for name, each in graph.given_lists.items()},
    )


def _translated(graph: KnowledgeGraph, ids: Alignment) -> KnowledgeGraph:
    train, valid, test = map(ids.translate, graph.splits.values())
    pending = graph.pending and graph.pending._replace(triples=ids.translate(graph.pending.triples))
    return replace(graph, train=train, valid=valid, test=test, pending=pending)
