"""Adding triples and entities to a graph. Its ids stay as they are. Without times, so do its held-out triples."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, listed, log
from kgtrain.data.entity_details import listed_details, types_in_names
from kgtrain.data.lookup import has_typed_names
from kgtrain.errors import InputError
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import first_equal, occur_in, positions_of
from kgtrain.kg.editing import appended, with_entities, with_triples
from kgtrain.kg.graph import (
    DATES,
    HEAD,
    RELATION,
    TAIL,
    EntityTypes,
    KnowledgeGraph,
    find_ids,
    names_array,
    no_times,
    pieces,
)
from kgtrain.kg.routes import NO_ROUTE, hops_from_known
from kgtrain.kg.splitting import units_of
from kgtrain.kg.timeline import earliest, hold_out_latest, rejoined
from kgtrain.kg.twins import Twins


class Growth(NamedTuple):
    graph: KnowledgeGraph
    counts: dict[str, int]  # of triples


def _renumbered(old: KnowledgeGraph, new: KnowledgeGraph) -> tuple[KnowledgeGraph, np.ndarray]:
    """The new triples in the old graph's ids, which new names extend, and the id there of each of `new.entities`."""
    entity_ids, entities = appended(old.entities, new.entities)
    relation_ids, relations = appended(old.relations, new.relations)
    train, valid, test = map(Alignment(entity_ids, relation_ids).translate, new.splits.values())
    return KnowledgeGraph(entities, relations, train, valid, test), entity_ids


def holds_all(grown: KnowledgeGraph, new: KnowledgeGraph, config: DataConfig, *, needs_routes: bool) -> bool:
    """Whether growing by these triples would add none. With `needs_routes`, those between unknown entities cannot."""
    triples, grown = _renumbered(grown, new)[0].train, grown if grown.times is None else rejoined(grown)
    if needs_routes:
        triples = triples[triples[:, [HEAD, TAIL]].min(1) < len(grown.entities)]
    return bool((occur_in(triples, grown.train) | _would_leak(triples, grown, config)).all())


def grow(old: KnowledgeGraph, new: KnowledgeGraph, config: DataConfig) -> Growth:
    """`config` says how `old` was split, and where the labels and types of entities are."""
    if old.times is None and new.times is not None:
        raise InputError(
            "the run's triples have no times, so it has no window to move. Unset data.time, or train on all the "
            "triples with --init-from and data.time."
        )
    if old.times is None:
        return _grown(old, new, config)
    new = new if new.times is None else rejoined(new)
    whole = _grown(rejoined(old), new, config).graph
    graph = whole if old.pending is None else hold_out_latest(whole, config, old)
    triples = _renumbered(whole, new)[0].train
    added = graph.train[len(old.train) :]
    is_known = occur_in(triples, old.train)
    masks = {"known": is_known, "held_out": ~(is_known | occur_in(triples, added))}
    masks["released"] = occur_in(np.concatenate([old.valid, old.test]), added)
    counts = {"kept": len(old.train), "added": len(added), **{name: int(mask.sum()) for name, mask in masks.items()}}
    return Growth(graph, counts)


def _grown(old: KnowledgeGraph, new: KnowledgeGraph, config: DataConfig) -> Growth:
    """With the same held-out triples."""
    joined, entity_ids = _renumbered(old, new)
    triples, others = joined.train, np.concatenate([joined.valid, joined.test])
    if unmatched := int((~occur_in(others, np.concatenate([old.valid, old.test]))).sum()):
        log.warning(
            "%s of the input left out, since the run keeps its own.", counted(unmatched, "valid or test triple")
        )
    is_known = occur_in(triples, old.train)
    is_held_out = _would_leak(triples, old, config) & ~is_known
    is_added = ~(is_known | is_held_out)
    _warn_of_surprises(old, joined, triples[is_added])
    graph = KnowledgeGraph(
        joined.entities,
        joined.relations,
        np.concatenate([old.train, triples[is_added]]),
        np.array(old.valid),
        np.array(old.test),
        _weights(old, triples, new.weights, is_known, is_added),
        *_types_and_labels(old, new, joined.entities, entity_ids, config),
        split_ties=old.split_ties,
        **old.described_up_to(len(joined.entities)),
        given_lists=old.given_lists,
        times=None if old.times is None else _times(old, new, triples, is_known),
        implied={key: value for key, value in new.implied.items() if key == "data.date_order"},
    )
    masks = {"added": is_added, "known": is_known, "held_out": is_held_out}
    return Growth(graph, {"kept": len(old.train), **{name: int(mask.sum()) for name, mask in masks.items()}})


def known_at_once(old: KnowledgeGraph, new: KnowledgeGraph) -> KnowledgeGraph:
    """The input with its new entities' triples dated back to the end of training. The window would hold them out."""
    if new.times is None or old.times is None or old.pending is None or old.times.dtype != new.times.dtype:
        return new
    new, rows = rejoined(new), find_ids(new.entities, old.entities)
    assert new.times is not None
    has_new = (np.append(old.degrees, 0)[rows] == 0)[new.train[:, [HEAD, TAIL]]].any(1)
    times = np.where(has_new, np.minimum(new.times, np.fmax.reduce(old.times)), new.times)
    if count := int((times < new.times).sum()):
        log.info("Known at once, and so never held out, as they have a new entity: %s.", counted(count, "triple"))
    return replace(new, times=times)


def without_unreachable(graph: KnowledgeGraph, is_trained: np.ndarray) -> tuple[KnowledgeGraph, list[str]]:
    """Less the triples that no path links to a trained entity, and less the new entities that have only those.

    `is_trained` is a mask over the old entities, which come first. Also gives the names of all that get no row.
    """
    old, is_known = len(is_trained), np.pad(is_trained, (0, len(graph.entities) - len(is_trained)))
    triples = np.concatenate([piece[~is_known[piece[:, [HEAD, TAIL]]].all(1)] for piece in pieces(graph.train)])
    ends = triples.copy()
    ends[:, [HEAD, TAIL]] = np.where(is_known[ends[:, [HEAD, TAIL]]], 0, 1 + ends[:, [HEAD, TAIL]])
    is_kept = is_known | (hops_from_known(ends, 1, len(graph.entities)) != NO_ROUTE)
    lost = triples[~is_kept[triples[:, HEAD]]]
    is_kept[:old] = True
    if graph.pending is not None:  # Their triples are not trained on yet.
        is_kept[graph.pending.triples[:, [HEAD, TAIL]]] = True
    if not (names := graph.entities.take(np.union1d(np.flatnonzero(~is_kept), lost[:, [HEAD, TAIL]])).to_pylist()):
        return graph, names
    log.warning(
        "%s no route to an old one, and no row: %s. Their triples are left out. Link them, or update without --freeze.",
        *(counted(len(names), "new entity has", "new entities have"), listed(names)),
    )
    return with_entities(with_triples(graph, lambda each: ~occur_in(each, lost)), is_kept), names


def _would_leak(triples: np.ndarray, old: KnowledgeGraph, config: DataConfig) -> np.ndarray:
    """(n,) whether the old split would have held each triple out."""
    held_out = np.concatenate([old.valid, old.test])
    leaks = occur_in(triples, held_out)
    if config.split_type and old.types is not None:
        targets = find_ids(names_array(config.split_relations), old.relations)

        def is_target(each: np.ndarray) -> np.ndarray:
            return np.isin(each[:, RELATION], targets) | (not config.split_relations)

        entities = np.intersect1d(old.entities_of_type(config.split_type), held_out[:, [HEAD, TAIL]])
        entities = np.setdiff1d(entities, old.train[is_target(old.train)][:, [HEAD, TAIL]])
        leaks |= is_target(triples) & np.isin(triples[:, [HEAD, TAIL]], entities).any(1)
    if old.split_ties:
        units = units_of(np.concatenate([held_out, triples]), old.split_ties, Twins.of(*old.splits.values(), triples))
        of_held_out, of_new = np.split(units, [len(held_out)])
        leaks = np.isin(of_new, np.concatenate([of_held_out, of_new[leaks]]))
    return leaks


def _warn_of_surprises(old: KnowledgeGraph, joined: KnowledgeGraph, added: np.ndarray) -> None:
    if not len(joined.train):
        return
    if not len(added):
        log.warning("the input adds no triple to the run's graph.")
    elif (added[:, RELATION] >= len(old.relations)).all():
        log.warning("no new triple has one of the run's relations. If the columns were misread, set data.columns.")
    elif (added[:, [HEAD, TAIL]] >= len(old.entities)).all():
        log.warning("no new triple has one of the run's entities. Check that they are named alike.")
    fresh = joined.entities[len(old.entities) :]
    if old.labels is not None and len(namesakes := fresh.filter(pc.is_in(fresh, old.labels))):
        labelled = old.entities[pc.index(old.labels, namesakes[0]).as_py()].as_py()
        log.warning(
            "%s named like the label of an old one, such as %r. To mean the old entity, write its id, %r.",
            *(counted(len(namesakes), "new entity is", "new entities are"), namesakes[0].as_py(), labelled),
        )


def _weights(
    old: KnowledgeGraph, triples: np.ndarray, weights: np.ndarray | None, is_known: np.ndarray, is_added: np.ndarray
) -> np.ndarray | None:
    """Of the grown graph. A known triple's new weight replaces its old one, so the same file twice changes nothing."""
    if not len(triples):
        return None if old.weights is None else np.array(old.weights)
    if old.weights is None and weights is None:
        return None
    if old.weights is None:
        raise InputError("the new triples have weights, and the run's have none. Set data.weight=none.")
    if weights is None:
        raise InputError("the run's triples have weights, and the new ones have none. Add a column of weights.")
    grown, known = np.concatenate([old.weights, weights[is_added]]), triples[is_known]
    rows = positions_of(known, old.train)
    of_new, of_old = np.split(first_equal(np.concatenate([known, old.train[rows]])), [len(known)])
    # Where duplicates are kept, the run's copies of a triple share its new total.
    grown[rows] = np.bincount(of_new, weights[is_known])[of_old] / np.bincount(of_old)[of_old]
    if changed := int((grown[rows] != old.weights[rows]).sum()):
        log.info("The input gives another weight to %s of the run.", counted(changed, "triple"))
    return grown


def _times(old: KnowledgeGraph, new: KnowledgeGraph, triples: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Of the grown graph, which is unsplit. `triples` are the input's, in its ids. A known one keeps its first time."""
    assert old.times is not None
    if new.times is None or not len(triples):
        untimed = old.train[np.isnan(old.times), RELATION]
        always_timed = np.setdiff1d(np.flatnonzero(old.relation_counts), untimed)
        if len(lacking := np.intersect1d(triples[~is_known, RELATION], always_timed)):
            raise InputError(
                f"the run's triples of {old.relations[lacking[0]].as_py()!r} have times, and the new ones have none. "
                "Add a column of times, or name it with data.time."
            )
        return np.append(old.times, no_times(int((~is_known).sum()), old.times.dtype))
    if new.times.dtype != old.times.dtype:
        theirs, ours = ("dates", "numbers") if new.times.dtype == DATES else ("numbers", "dates")
        raise InputError(f"the new times are {theirs}, and the run's are {ours}. Write them as {ours} too.")
    grown, known = np.append(old.times, new.times[~is_known]), triples[is_known]
    rows = positions_of(known, old.train)
    copies = first_equal(np.concatenate([known, old.train[rows]]))
    grown[rows] = earliest(np.append(new.times[is_known], old.times[rows]), copies)[len(known) :]
    return grown


def _types_and_labels(
    old: KnowledgeGraph, new: KnowledgeGraph, entities: pa.Array, entity_ids: np.ndarray, config: DataConfig
) -> tuple[EntityTypes | None, pa.Array | None]:
    """Of all entities. The settings' tables win over the triples' own file, which wins over what the run has."""
    count, fresh = len(old.entities), entities[len(old.entities) :]
    in_new = np.full(len(entities), -1)
    in_new[entity_ids] = np.arange(len(entity_ids))

    def from_edges(texts: pa.Array | None) -> pa.Array | None:
        return None if texts is None else texts.take(pa.array(in_new, mask=in_new < 0)).fill_null("")

    def from_run(texts: pa.Array | None, of_fresh: pa.Array | None = None) -> pa.Array | None:
        blanks = pa.nulls(len(fresh), pa.large_string()).fill_null("")
        return None if texts is None else pa.concat_arrays([texts, blanks if of_fresh is None else of_fresh])

    try:
        (listed_types, listed_labels), problem = listed_details(entities, config), None
    except InputError as error:  # The run's own table may be gone by now.
        listed_types, listed_labels, problem = None, None, error
    old_types = None if old.types is None else old.types.of_each
    named_types = types_in_names(fresh) if has_typed_names(old) and len(fresh) else None
    edge_types = from_edges(None if new.types is None else new.types.of_each)
    types = _overlaid(from_run(old_types, named_types), edge_types, listed_types)
    labels = _overlaid(from_run(old.labels), from_edges(new.labels), listed_labels)
    if old_types is None and types is not None:
        log.warning("the run's entities have no types, so those of the input are not used.")
        types = None
    if types is not None and len(untyped := entities.filter(pc.equal(types, ""))):
        raise InputError(
            f"the run's entities have types, and {counted(len(untyped), 'new one has', 'new ones have')} none, such as "
            f"{untyped[0].as_py()!r}. Give them with data.nodes.{f' {problem}' if problem else ''}"
        )
    if problem:
        log.warning("%s So the input gets no labels or types from it.", problem)
    elif listed_labels is not None and len(fresh) and pc.all(pc.equal(listed_labels[count:], "")).as_py():
        log.warning("data.nodes has no row for any new entity, such as %r.", fresh[0].as_py())
    for what, before, after in (("type", old_types, types), ("label", old.labels, labels)):
        if before is not None and after is not None and (changed := pc.not_equal(before, after[:count]).true_count):
            log.info("The input gives another %s to %s of the run.", what, counted(changed, "entity", "entities"))
    return None if types is None else EntityTypes.of(types), labels


def _overlaid(*layers: pa.Array | None) -> pa.Array | None:
    """For each entity, the last of its texts that is not blank."""
    texts = None
    for layer in layers:
        if layer is not None:
            texts = layer if texts is None else pc.if_else(pc.equal(layer, ""), texts, layer)
    return texts
