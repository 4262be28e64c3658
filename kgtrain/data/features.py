"""Giving a graph's entities their features and texts. A name that only those files have becomes an entity too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log
from kgtrain.data.entity_details import listed_details
from kgtrain.data.formats.descriptions import read_descriptions
from kgtrain.data.formats.layouts import TYPE_MARK
from kgtrain.data.formats.vectors import read_vectors
from kgtrain.data.lookup import has_typed_names
from kgtrain.data.respelling import are_entities_of, check_numbers
from kgtrain.data.text_encoder import TextEncoder
from kgtrain.errors import InputError
from kgtrain.kg.features import FeatureSet
from kgtrain.kg.graph import EntityTypes, KnowledgeGraph, find_ids, names_array
from kgtrain.kg.removed import are_removed


def with_features(
    graph: KnowledgeGraph, config: DataConfig, encoder: Callable[[], TextEncoder] | None, *, may_all_be_new: bool
) -> KnowledgeGraph:
    """The files win over what the graph has. Only texts that it lacks are encoded, and none without `encoder`."""
    files = [read_vectors(Path(file), config.encoding) for file in config.features]
    names = [vectors.names_for(graph.entities) for vectors in files]
    described, texts, types = _descriptions(graph, config)
    by_file = dict(zip(config.features, names, strict=True)) | ({config.text: described} if config.text else {})
    for file, each in by_file.items():
        check_numbers(each, partial(are_entities_of, graph), config)
        if not may_all_be_new and not (find_ids(each, graph.entities) >= 0).any():
            raise InputError(
                f"no name in {file} is that of an entity: it has {each[0].as_py()!r:.60}, and the triples have "
                f"{graph.entities[0].as_py()!r:.60}."
            )
    graph = _with_names(
        graph,
        pa.concat_arrays([described, *names]),
        dict(zip(described.to_pylist(), types, strict=True)) if any(types) else {},
        config,
    )
    given = [
        FeatureSet(find_ids(graph.entities, each), (vectors.values,))
        for each, vectors in zip(names, files, strict=True)
    ]
    graph = replace(graph, features=joined_sets(graph.features, given, graph.types))
    return _with_texts(graph, texts, find_ids(graph.entities, described), encoder) if config.text else graph


def _descriptions(
    graph: KnowledgeGraph, config: DataConfig
) -> tuple[pa.LargeStringArray, pa.LargeStringArray, list[str | None]]:
    """Distinct names, their texts, and their types where the file gives them."""
    if not config.text:
        return names_array([]), names_array([]), []
    path = Path(config.text)
    is_typed = has_typed_names(graph)
    found: dict[str, tuple[str, str | None]] = {}
    for name, text, kind in read_descriptions(path, config):
        if is_typed and kind and not name.startswith(kind + TYPE_MARK):
            name = kind + TYPE_MARK + name
        if found.setdefault(name, (text, kind))[0] != text:
            raise InputError(f"{path}: {name!r:.60} has two descriptions. Keep one.")
    return (
        names_array(list(found)),
        names_array([text for text, _ in found.values()]),
        [kind for _, kind in found.values()],
    )


def _with_names(
    graph: KnowledgeGraph, names: pa.LargeStringArray, known_types: dict[str, str | None], config: DataConfig
) -> KnowledgeGraph:
    """With those that it lacks as entities without triples. In a graph with types, each needs one."""
    # An ontology labels its relations too, and those are no entities.
    new = pc.unique(names.filter((find_ids(names, graph.entities) < 0) & (find_ids(names, graph.relations) < 0)))
    if not len(new := new.filter(~are_removed(new, graph.removed))):
        return graph
    try:
        types, labels = listed_details(new, config)
    except InputError:  # An update's settings may name a table that is gone by now.
        types = labels = None
    if graph.types is not None:
        are_in_names = has_typed_names(graph)

        def type_of(name: str, in_settings: str) -> str:
            in_name = name.partition(TYPE_MARK)[0] if are_in_names and TYPE_MARK in name else ""
            return in_settings or in_name or known_types.get(name) or ""

        types = names_array(list(map(type_of, new.to_pylist(), repeat("") if types is None else types.to_pylist())))
        if untyped := (is_typed := pc.not_equal(types, "")).false_count:
            names = new.filter(pc.invert(is_typed))
            log.warning(
                "%s left out, with features but neither a triple nor a type, such as %r.",
                *(counted(untyped, "name is", "names are"), names[0].as_py()),
            )
        new, types, labels = (None if each is None else each.filter(is_typed) for each in (new, types, labels))
    if not len(new):
        return graph
    log.info(
        "%s in no triple, and known by features alone, such as %r.",
        *(counted(len(new), "entity is", "entities are"), new[0].as_py()),
    )
    blanks, count = names_array([""] * len(new)), len(graph.entities) + len(new)
    return replace(
        graph,
        entities=pa.concat_arrays([graph.entities, new]),
        types=graph.types and EntityTypes.of(pa.concat_arrays([graph.types.of_each, types])),
        labels=None if graph.labels is None else pa.concat_arrays([graph.labels, blanks if labels is None else labels]),
        **graph.described_up_to(count),
    )


def joined_sets(
    sets: Sequence[FeatureSet], given: Sequence[FeatureSet], types: EntityTypes | None
) -> tuple[FeatureSet, ...]:
    """With the given vectors in the sets that they belong to. A run that has none yet gets the given sets."""
    old, encoded = [each for each in sets if not each.encoder], [each for each in sets if each.encoder]
    if not old:
        return (*given, *encoded)
    joined = list(old)
    for position, new in enumerate(given):
        homes = _homes(old, new, types, position if len(given) == len(old) else None)
        for home in np.unique(homes[new.has]):
            joined[home] = joined[home].overlaid(replace(new, rows=np.where(homes == home, new.rows, -1)))
    return (*joined, *encoded)


def _homes(sets: list[FeatureSet], new: FeatureSet, types: EntityTypes | None, position: int | None) -> ndarray:
    """(entities,) the set that each new vector joins: by its width, else by its type, else by its file's position."""
    fitting = [number for number, each in enumerate(sets) if each.width == new.width]
    if not fitting:
        raise InputError(
            f"the new features have {counted(new.width, 'value')}, and the run's have "
            f"{' or '.join(dict.fromkeys(str(each.width) for each in sets))}. For another kind, train a new run."
        )
    homes = np.full(len(new.rows), fitting[0] if len(fitting) == 1 else position if position in fitting else -1)
    if len(fitting) > 1 and types is not None:
        has_type = np.stack([np.isin(types.ids, types.ids[sets[number].has]) for number in fitting])
        homes = np.where(has_type.sum(0) == 1, np.array(fitting)[has_type.argmax(0)], homes)
    if (homes[new.has] < 0).any():
        raise InputError(
            f"the run has {len(fitting)} sets of features with {counted(new.width, 'value')}, and no type tells which "
            f"the new ones join. Give `kgtrain update` one file for each of the run's {len(sets)} sets, in their order."
        )
    return homes


def _with_texts(
    graph: KnowledgeGraph, texts: pa.LargeStringArray, rows: ndarray, encoder: Callable[[], TextEncoder] | None
) -> KnowledgeGraph:
    """`rows` has each entity's position among the texts, or -1."""
    before = names_array([""] * len(rows)) if graph.texts is None else graph.texts
    after = pc.coalesce(texts.take(pa.array(rows, mask=rows < 0)), before)
    is_changed = pc.not_equal(before, after).to_numpy(zero_copy_only=False)
    if encoder is None or not is_changed.any():
        return replace(graph, texts=after)
    distinct, model = after.filter(is_changed).dictionary_encode(), encoder()
    check_encoder(graph.features, model)
    new = FeatureSet.in_order(is_changed, model.cached_vectors(distinct.dictionary), model.fingerprint)
    new.rows[is_changed] = distinct.indices.to_numpy()
    return replace(graph, texts=after, features=with_encoded(graph.features, new))


def with_encoded(sets: Sequence[FeatureSet], new: FeatureSet) -> tuple[FeatureSet, ...]:
    """A graph's encoded texts are always its last set."""
    return (*sets[:-1], sets[-1].overlaid(new)) if sets and sets[-1].encoder else (*sets, new)


def check_encoder(sets: Sequence[FeatureSet], encoder: TextEncoder) -> None:
    if sets and sets[-1].encoder not in (None, encoder.fingerprint):
        raise InputError(
            f"{encoder.name} has other weights than those that encoded the run's texts, and their vectors cannot be "
            "mixed. Set text.model to a copy of the first, or train afresh."
        )
