"""Adding triples and entities to a graph. Its ids and its held-out triples stay as they are."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kgtrain.config.schema import KEYS, DataConfig, tagged
from kgtrain.config.tags import Tag
from kgtrain.console import counted, log
from kgtrain.data.entity_details import NoRowError, are_node_ids, describe_entities, types_in_names
from kgtrain.data.formats.triples import Triples
from kgtrain.data.lookup import NameLookup, has_typed_names
from kgtrain.data.reading import read_graph
from kgtrain.errors import InputError
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import HEAD, RELATION, TAIL, EntityTypes, KnowledgeGraph, find_ids, names_array
from kgtrain.kg.leaks import count_leaks


class Growth(NamedTuple):
    graph: KnowledgeGraph
    counts: dict[str, int]  # of triples


def read_additions(old: KnowledgeGraph, config: DataConfig, given: Mapping[str, Triples] | None) -> KnowledgeGraph:
    """The input, unsplit and without its table of nodes, which need not list the old entities again."""
    defaults = {key.removeprefix("data."): KEYS[key].default for key in tagged(Tag.ENTITY_DETAILS)}
    return read_graph(
        config.model_copy(update=defaults | {"split": None}), given, keeps_types=has_typed_names(old)
    ).graph


def _old_ids(old: KnowledgeGraph, names: pa.LargeStringArray, config: DataConfig) -> np.ndarray:
    """(n,) with -1 for a new entity. A name may be an old entity's label, unless the node table has it as an id."""
    found = find_ids(names, old.entities)
    unknown = np.flatnonzero(found < 0)
    if old.labels is not None and len(unknown):
        unknown = unknown[~are_node_ids(names.take(unknown), config)]
    found[unknown] = NameLookup(old).entity_ids(names.take(unknown))
    if len(by_label := unknown[found[unknown] >= 0]):
        log.info(
            "%s in the new triples taken for the entity with that label, such as %r for %r.",
            *(counted(len(by_label), "name"), names[by_label[0]].as_py(), old.entities[found[by_label[0]]].as_py()),
        )
    return found


def _renumbered(old: KnowledgeGraph, new: KnowledgeGraph, config: DataConfig) -> tuple[KnowledgeGraph, np.ndarray]:
    """The new triples in the old graph's ids, which new names extend, and a mask of `new.entities` that are new."""
    found = _old_ids(old, new.entities, config)
    entity_ids, entities = _appended(old.entities, new.entities, found)
    relation_ids, relations = _appended(old.relations, new.relations, find_ids(new.relations, old.relations))
    train, valid, test = map(Alignment(entity_ids, relation_ids).translate, new.splits.values())
    return KnowledgeGraph(entities, relations, train, valid, test), found < 0


def holds_all(grown: KnowledgeGraph, new: KnowledgeGraph, config: DataConfig) -> bool:
    """Whether growing by these triples would add none."""
    triples = _renumbered(grown, new, config)[0].train
    return bool((occur_in(triples, grown.train) | _would_leak(triples, grown, config)).all())


def grow(old: KnowledgeGraph, new: KnowledgeGraph, config: DataConfig) -> Growth:
    """`config` says how `old` was split, and where the labels and types of new entities are."""
    joined, is_fresh = _renumbered(old, new, config)
    triples, others = joined.train, np.concatenate([joined.valid, joined.test])
    held_out = np.concatenate([old.valid, old.test])
    if unmatched := int((~occur_in(others, held_out)).sum()):
        log.warning(
            "%s of the input left out, since the run keeps its own.", counted(unmatched, "valid or test triple")
        )
    is_known = occur_in(triples, old.train)
    is_held_out = _would_leak(triples, old, config) & ~is_known
    is_added = ~(is_known | is_held_out)
    _warn_of_surprises(old, triples[is_added], held_out)
    graph = KnowledgeGraph(
        joined.entities,
        joined.relations,
        np.concatenate([old.train, triples[is_added]]),
        np.array(old.valid),
        np.array(old.test),
        _weights(old, new, is_added),
        *_types_and_labels(old, new, is_fresh, config),
    )
    masks = {"added": is_added, "known": is_known, "held_out": is_held_out}
    return Growth(graph, {"kept": len(old.train), **{name: int(mask.sum()) for name, mask in masks.items()}})


def _appended(old: pa.Array, new: pa.Array, found: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    """The int32 id of each new name, and all names. Those that are not `found` come after the old ones."""
    ids = np.where(found >= 0, found, len(old) + np.cumsum(found < 0) - 1)
    return ids.astype(np.int32), pa.concat_arrays([old, new.filter(found < 0)])


def _would_leak(triples: np.ndarray, old: KnowledgeGraph, config: DataConfig) -> np.ndarray:
    """(n,) whether the old split would have held each triple out."""
    held_out = np.concatenate([old.valid, old.test])
    leaks = occur_in(triples, held_out)
    if config.split_pairs:
        leaks |= occur_in(*(np.sort(each[:, [HEAD, TAIL]], axis=1) for each in (triples, held_out)))
    if config.split_type and old.types is not None:
        targets = find_ids(names_array(config.split_relations), old.relations)

        def is_target(each: np.ndarray) -> np.ndarray:
            return np.isin(each[:, RELATION], targets) | (not config.split_relations)

        entities = np.intersect1d(old.entities_of_type(config.split_type), held_out[:, [HEAD, TAIL]])
        entities = np.setdiff1d(entities, old.train[is_target(old.train)][:, [HEAD, TAIL]])
        leaks |= is_target(triples) & np.isin(triples[:, [HEAD, TAIL]], entities).any(1)
    return leaks


def _warn_of_surprises(old: KnowledgeGraph, added: np.ndarray, held_out: np.ndarray) -> None:
    if not len(added):
        log.warning("the input adds no triple to the run's graph.")
        return
    if (added[:, RELATION] >= len(old.relations)).all():
        log.warning("no new triple has one of the run's relations. If the columns were misread, set data.columns.")
    elif (added[:, [HEAD, TAIL]] >= len(old.entities)).all():
        log.warning("no new triple has one of the run's entities. Check that they are named alike.")
    if len(held_out) and (reverses := count_leaks(held_out, added)["reverses"]):
        log.warning(
            "the new triples hold the reverse of %s. If the relation is symmetric, the metrics may now be too high.",
            counted(reverses, "held-out triple"),
        )


def _weights(old: KnowledgeGraph, new: KnowledgeGraph, is_added: np.ndarray) -> np.ndarray | None:
    if old.weights is None and new.weights is None:
        return None
    if old.weights is None:
        raise InputError("the new triples have weights, and the run's have none. Set data.weight=none.")
    if new.weights is None:
        raise InputError("the run's triples have weights, and the new ones have none. Add a column of weights.")
    return np.concatenate([old.weights, new.weights[is_added]])


def _types_and_labels(
    old: KnowledgeGraph, new: KnowledgeGraph, is_fresh: np.ndarray, config: DataConfig
) -> tuple[EntityTypes | None, pa.Array | None]:
    """The types and the labels of all entities. An old entity keeps what it has."""
    fresh = new.entities.filter(is_fresh)
    # The triples' own file may say what they are.
    types = None if new.types is None else new.types.of_each.filter(is_fresh)
    labels = None if new.labels is None else new.labels.filter(is_fresh)
    if len(fresh):
        types = types_in_names(fresh) if types is None and has_typed_names(old) else types
        try:
            listed_types, listed_labels = describe_entities(fresh, config)
        except NoRowError:
            log.warning(
                "%s has no row for any new entity, such as %r.", Path(config.nodes or "").name, fresh[0].as_py()
            )
            listed_types = listed_labels = None
        except InputError as error:
            problem = f"for the {counted(len(fresh), 'new entity', 'new entities')}: {error}"
            if old.types is not None and types is None:
                raise InputError(problem) from None
            log.warning("%s So the table of nodes is not used.", problem)
            listed_types = listed_labels = None
        types = types if listed_types is None else listed_types.of_each
        labels = labels if listed_labels is None else listed_labels
    if old.types is not None and types is None and len(fresh):
        raise InputError(
            f"the run's entities have types, and the new ones have none, such as {fresh[0].as_py()!r}. "
            "Give them with data.nodes."
        )
    if old.types is None and types is not None:
        log.warning("the run's entities have no types, so those of the new ones are not used.")
    all_types = all_labels = None
    if old.types is not None:
        all_types = EntityTypes.of(pa.concat_arrays([old.types.of_each, _or_blanks(types, len(fresh))]))
    if old.labels is not None or labels is not None:
        all_labels = pa.concat_arrays([_or_blanks(old.labels, len(old.entities)), _or_blanks(labels, len(fresh))])
    return all_types, all_labels


def _or_blanks(texts: pa.Array | None, count: int) -> pa.Array:
    return pa.nulls(count, pa.large_string()).fill_null("") if texts is None else texts
