"""From the `data` settings to a `KnowledgeGraph`: read, number, merge and type."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log
from kgtrain.data.entity_details import EntityDetails, describe_entities
from kgtrain.data.float_ids import merge_float_ids
from kgtrain.data.formats.layouts import has_optional_types, without_types
from kgtrain.data.formats.report import FileReport, note_reading
from kgtrain.data.formats.triples import Triples, check_truth_is_found
from kgtrain.data.id_maps import apply_maps, read_in_fitting_order
from kgtrain.data.misreadings import check_header, check_relations, warn_of_unknown_header
from kgtrain.data.numbering import Inputs, Numbered
from kgtrain.data.ogb import read_ogb, split_folder
from kgtrain.data.sources import MapFiles, expand, find_sources
from kgtrain.errors import InputError, NoTriplesError, check_choice
from kgtrain.kg.duplicates import find_repeats, first_equal, merge_repeats
from kgtrain.kg.graph import SPLITS, KnowledgeGraph, TimedTriples
from kgtrain.kg.timeline import earliest


class Reading(NamedTuple):
    graph: KnowledgeGraph  # as the files have it
    reports: dict[str, list[FileReport]]  # by split
    duplicates: dict[str, int]  # by split, merged or not
    is_unsplit: bool

    def check_has_times(self, config: DataConfig) -> None:
        """Some files may lack the column, but a misspelt name would give a random split."""
        if not config.time_column or self.graph.times is not None:
            return
        reports = [report for files in self.reports.values() for report in files]
        if found := [report for report in reports if "time" in report.detected.get("columns", ())]:
            raise InputError(f"the column {config.time!r} of {found[0].path} is empty. Check data.time.")
        header = reports[0].detected.get("header")
        raise InputError(
            f"data.time asks for the column {config.time!r}, which {reports[0].path} does not have beside its triples. "
            + (f"Its header is {', '.join(header):.200}." if header else "Give the column's position, from 1.")
            + " data.time=none reads no times."
        )


def read_graph(config: DataConfig, given: Mapping[str, Triples] | None = None, *, keeps_types: bool = False) -> Reading:
    """`given` has the triples by split, in place of the files that the settings name.

    `keeps_types` is for a part of a larger graph, whose ids repeat across types even if these do not.
    """
    if given is None and config.path and (folder := split_folder(Path(config.path))):
        numbered, is_unsplit, found_maps = read_ogb(folder, holds_out=config.split is not False), False, None
        implied: Mapping[str, Any] = {}
    elif given is None:
        files, is_unsplit, found_maps, implied = find_sources(config)
        config = with_implied(config, implied)
        numbered = _numbered({split: list(paths) for split, paths in files.items()}, config, found_maps)
    else:
        is_unsplit, found_maps, implied = set(given) == {"train"}, None, {}
        numbered = _numbered(_given_inputs(given), config, None)
    numbered = numbered if keeps_types else _with_plain_names(numbered, config)
    splits, weights, found_names, details, reports, times, date_order, given_lists = numbered
    every_report = [report for files in reports.values() for report in files]
    note_reading(every_report)
    check_truth_is_found(every_report, config)
    duplicates, weights = _merge_duplicates(numbered, config)
    if not len(splits["train"]):
        raise NoTriplesError(f"{every_report[0].path} holds no triples. A line has a head, a relation and a tail.")
    for report in (report for report in every_report if not report.triples):
        log.warning("%s holds no triples.", report.path)
    if given and any(pc.index(names, "").as_py() >= 0 for names in found_names):
        raise InputError("a triple has an empty name. Mend or remove it.")
    if mapped := apply_maps(splits, found_names, found_maps, config):
        # Types and labels from the edges go by the old numbering of the entities.
        found_names, details = mapped, details if mapped[0] is found_names[0] else EntityDetails()
    graph = KnowledgeGraph(
        *found_names, splits["train"], splits["valid"], splits["test"], weights, given_lists=given_lists
    )
    if date_order:
        implied = {**implied, "data.date_order": date_order}
    graph = replace(_with_times(graph, times) if times else graph, implied=implied)
    for report in every_report:
        check_header(graph, report, config)
    check_relations(graph, every_report[0], config)
    warn_of_unknown_header(graph, every_report[0], config)
    return Reading(_described(graph, details, config), reports, duplicates, is_unsplit)


def _numbered(inputs: Inputs, config: DataConfig, maps: MapFiles | None) -> Numbered:
    numbered = read_in_fitting_order(inputs, config, maps)
    return numbered if config.ids is False else merge_float_ids(numbered)


def with_implied(config: DataConfig, implied: Mapping[str, Any]) -> DataConfig:
    """The `data` settings that were left open, as the input implies them."""
    changes = {key.removeprefix("data."): value for key, value in implied.items() if key.startswith("data.")}
    return config.model_copy(update={key: changes[key] for key in changes.keys() - config.model_fields_set})


def _with_times(graph: KnowledgeGraph, times: dict[str, np.ndarray]) -> KnowledgeGraph:
    """Held-out triples that come in files of their own have no weights, and get 1 once they are trained on."""
    held_out = np.concatenate([graph.valid, graph.test])
    weights = None if graph.weights is None else np.ones(len(held_out), np.float32)
    pending = TimedTriples(held_out, np.append(times["valid"], times["test"]), weights) if len(held_out) else None
    return replace(graph, times=times["train"], pending=pending)


def _given_inputs(given: Mapping[str, Triples]) -> Inputs:
    inputs: dict[str, list[Triples]] = {split: [] for split in SPLITS}
    for split, source in given.items():
        check_choice("a split", split, SPLITS)
        inputs[split] += expand(os.fspath(source), split) if isinstance(source, str | os.PathLike) else [source]
    if not inputs["train"]:
        raise InputError("there are no training triples. Pass them as the split train.")
    return inputs


def _merge_duplicates(numbered: Numbered, config: DataConfig) -> tuple[dict[str, int], np.ndarray | None]:
    """Merge in place. Gives how many duplicates each split had, and the weights that train is left with.

    A merged triple has the first of its times. Triples that have candidates of their own are all kept.
    """
    splits, times, counts, by_split = numbered.splits, numbered.times, {}, {"train": numbered.weights}
    for split, triples in splits.items():
        repeats = find_repeats(triples)
        counts[split] = count = len(repeats.positions)
        merges = config.duplicates == "merge" and not any(name.startswith(split) for name in numbered.given_lists)
        if merges:
            if times and count:
                times[split] = np.delete(earliest(times[split], first_equal(triples)), repeats.positions)
            splits[split], by_split[split] = merge_repeats(triples, by_split.get(split), repeats)
        if count:
            fate = "merged" if merges else "kept"
            log.info("%s in %s %s (data.duplicates).", counted(count, "duplicate triple"), split, fate)
    return counts, by_split["train"]


def _described(graph: KnowledgeGraph, from_edges: EntityDetails, config: DataConfig) -> KnowledgeGraph:
    """The graph with its types and labels. Those that the settings give win over those in the table of edges."""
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
