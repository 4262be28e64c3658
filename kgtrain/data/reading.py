"""From the `data` settings to a `KnowledgeGraph`: read, number, merge and type."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log
from kgtrain.data.dglke_names import COUNTED_MAPS
from kgtrain.data.entity_details import EntityDetails, describe_entities
from kgtrain.data.formats import id_maps
from kgtrain.data.formats.layouts import has_optional_types, without_types
from kgtrain.data.formats.lists import read_lines
from kgtrain.data.formats.notes import note_reading
from kgtrain.data.formats.rows import FileReport
from kgtrain.data.formats.triples import Triples, check_truth_is_found
from kgtrain.data.misreadings import check_relations, warn_of_unknown_header
from kgtrain.data.numbering import Inputs, Numbered, read_numbered
from kgtrain.data.sources import expand, find_sources
from kgtrain.errors import InputError, check_choice
from kgtrain.kg.duplicates import find_repeats, merge_repeats
from kgtrain.kg.graph import SPLITS, KnowledgeGraph

_Maps = tuple[Path, Path] | None


class Reading(NamedTuple):
    graph: KnowledgeGraph  # as the files have it
    reports: dict[str, list[FileReport]]  # by split
    duplicates: dict[str, int]  # by split, merged or not
    is_unsplit: bool


def read_graph(config: DataConfig, given: Mapping[str, Triples] | None = None, *, keeps_types: bool = False) -> Reading:
    """`given` has the triples by split, in place of the files that the settings name.

    `keeps_types` is for a part of a larger graph, whose ids repeat across types even if these do not.
    """
    if given is None:
        files, is_unsplit, found_maps = find_sources(config)
        inputs: Inputs = {split: list(paths) for split, paths in files.items()}
    else:
        inputs, is_unsplit, found_maps = _given_inputs(given), set(given) == {"train"}, None
    numbered = _read_in_fitting_order(inputs, config, found_maps)
    splits, weights, found_names, details, reports = numbered if keeps_types else _with_plain_names(numbered, config)
    every_report = [report for files in reports.values() for report in files]
    note_reading(every_report)
    check_truth_is_found(every_report, config)
    duplicates, weights = _merge_duplicates(splits, weights, config)
    if not len(splits["train"]):
        raise InputError(f"{every_report[0].path} holds no triples. A line has a head, a relation and a tail.")
    for report in (report for report in every_report if not report.triples):
        log.warning("%s holds no triples.", report.path)
    if given and any(pc.index(names, "").as_py() >= 0 for names in found_names):
        raise InputError("a triple has an empty name. Mend or remove it.")
    if mapped := _mapped_names(splits, found_names, found_maps, config):
        found_names, details = mapped, EntityDetails()
    graph = KnowledgeGraph(*found_names, splits["train"], splits["valid"], splits["test"], weights)
    check_relations(graph, every_report[0], config)
    warn_of_unknown_header(graph, every_report[0], config)
    return Reading(_described(graph, details, config), reports, duplicates, is_unsplit)


def _given_inputs(given: Mapping[str, Triples]) -> Inputs:
    inputs: dict[str, list[Triples]] = {split: [] for split in SPLITS}
    for split, source in given.items():
        check_choice("a split", split, SPLITS)
        inputs[split] += expand(os.fspath(source), split) if isinstance(source, str | os.PathLike) else [source]
    if not inputs["train"]:
        raise InputError("there are no training triples. Pass them as the split train.")
    return inputs


def _read_in_fitting_order(inputs: Inputs, config: DataConfig, maps: _Maps) -> Numbered:
    """Beside DGL-KE's counted maps, ids are head, tail, relation, unless only head, relation, tail fits the maps."""
    if not maps or maps[0].name != COUNTED_MAPS[0] or config.columns or not _starts_with_ids(inputs, config):
        return read_numbered(inputs, config)
    numbered = read_numbered(inputs, config.model_copy(update={"columns": ("htr",)}))
    if config.ids is False or not all(map(id_maps.are_all_ids, numbered.names)):
        return numbered
    relations = id_maps.read_id_map(Path(config.relations or maps[1]), config.encoding)
    if (relations.positions(numbered.names[1]) >= 0).all():
        return numbered
    other = read_numbered(inputs, config.model_copy(update={"columns": ("hrt",)}))
    return other if (relations.positions(other.names[1]) >= 0).all() else numbered


def _starts_with_ids(inputs: Inputs, config: DataConfig) -> bool:
    first_line = next(read_lines(Path(str(inputs["train"][0])), config.encoding), (0, "?"))[1]
    return all(field.isdecimal() for field in first_line.split())


def _merge_duplicates(
    splits: dict[str, np.ndarray], weights: np.ndarray | None, config: DataConfig
) -> tuple[dict[str, int], np.ndarray | None]:
    """In place. Gives how many each split had, and the weights that train is left with."""
    counts, by_split = {}, {"train": weights}
    for split, triples in splits.items():
        repeats = find_repeats(triples)
        counts[split] = count = len(repeats.positions)
        if config.duplicates == "merge":
            splits[split], by_split[split] = merge_repeats(triples, by_split.get(split), repeats)
        if count:
            fate = "merged" if config.duplicates == "merge" else "kept"
            log.info("%s in %s %s (data.duplicates).", counted(count, "duplicate triple"), split, fate)
    return counts, by_split["train"]


def _mapped_names(
    splits: dict[str, np.ndarray], found: tuple[pa.Array, pa.Array], found_maps: _Maps, config: DataConfig
) -> tuple[pa.Array, pa.Array] | None:
    """The names of the maps, if any are used. Those that merely lie beside the triples are only used for ids."""
    if config.entities and config.relations:
        paths = Path(config.entities), Path(config.relations)
    elif found_maps and config.ids is not False and all(map(id_maps.are_all_ids, found[::-1])):
        paths = found_maps
    elif config.ids:
        raise InputError("data.ids needs triples of whole numbers, and the maps data.entities and data.relations.")
    else:
        if found_maps:
            log.info("Ignored %s and %s, since the triples hold names.", *(path.name for path in found_maps))
        return None
    maps = id_maps.read_id_map(paths[0], config.encoding), id_maps.read_id_map(paths[1], config.encoding)
    id_maps.translate(splits, found, paths, maps, config.ids)
    log.info("Names and ids are those of %s and %s.", *(path.name for path in paths))
    return maps[0].names, maps[1].names


def _described(graph: KnowledgeGraph, from_edges: EntityDetails, config: DataConfig) -> KnowledgeGraph:
    """What the settings give wins over what the edges say."""
    types, labels = describe_entities(graph.entities, config)
    if labels is None:
        labels = from_edges.labels
    elif from_edges.labels is not None:
        labels = pc.if_else(pc.equal(labels, ""), from_edges.labels, labels)
    return replace(graph, types=from_edges.types if types is None else types, labels=labels)


def _with_plain_names(numbered: Numbered, config: DataConfig) -> Numbered:
    """Where no id repeats across types, the names are the ids as they are written."""
    reports = [report for files in numbered.reports.values() for report in files if report.triples]
    if not (reports and all(has_optional_types(report, config.layout) for report in reports)):
        return numbered
    if pc.count_distinct(ids := without_types(numbered.names[0])).as_py() < len(ids):
        return numbered
    log.info(
        "No id has two types, so the types are not used. data.layout=typed uses them, and names entities type::id."
    )
    for report in reports:
        del report.detected["names"]
    return numbered._replace(names=(ids, numbered.names[1]), details=numbered.details._replace(types=None))
