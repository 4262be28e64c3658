"""From the `data` settings to a `KnowledgeGraph`: read, number, merge and type."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log
from kgtrain.data.dglke_names import COUNTED_MAPS
from kgtrain.data.duplicates import find_repeats, merge_repeats
from kgtrain.data.graph import HEAD, RELATION, TAIL, EntityTypes, KnowledgeGraph, find_ids, names_array, no_triples
from kgtrain.data.name_table import NameTable
from kgtrain.data.readers import id_maps
from kgtrain.data.readers.lists import read_lines, read_pairs
from kgtrain.data.readers.rows import FileReport
from kgtrain.data.readers.triples import note_reading, read_rows
from kgtrain.data.sources import Sources, find_sources
from kgtrain.errors import InputError

# Ids are 32-bit. A relation may have two rows.
MAX_ENTITIES = 2_000_000_000
MAX_RELATIONS = 1_000_000_000


class Reading(NamedTuple):
    graph: KnowledgeGraph  # as the files have it
    reports: dict[str, list[FileReport]]  # by split
    duplicates: dict[str, int]  # by split, merged or not
    is_unsplit: bool


def read_graph(config: DataConfig) -> Reading:
    sources = find_sources(config)
    has_counted_maps = sources.found_maps and sources.found_maps[0].name == COUNTED_MAPS[0]
    if has_counted_maps and not config.columns and _starts_with_ids(sources.files["train"][0], config):
        config = config.model_copy(update={"columns": ("htr",)})
    reports = {split: list(map(FileReport, files)) for split, files in sources.files.items()}
    splits, weights, found_names = _read_splits(reports, config)
    note_reading([report for files in reports.values() for report in files])
    duplicates = {}
    for split, triples in splits.items():
        repeats = find_repeats(triples)
        duplicates[split] = count = len(repeats.positions)
        if config.duplicates == "merge":
            splits[split], weights[split] = merge_repeats(triples, weights[split], repeats)
        if count:
            fate = "merged" if config.duplicates == "merge" else "kept"
            log.info("%s in %s %s (data.duplicates).", counted(count, "duplicate triple"), split, fate)
    if not len(splits["train"]):
        raise InputError(f"{sources.files['train'][0]} holds no triples. A line has a head, a relation and a tail.")
    for report in (report for files in reports.values() for report in files if not report.triples):
        log.warning("%s holds no triples.", report.path)
    names = _mapped_names(splits, found_names, sources, config)
    graph = KnowledgeGraph(*names, splits["train"], splits["valid"], splits["test"], weights["train"])
    _warn_of_unknown_header(graph, reports["train"][0], config)
    return Reading(replace(graph, types=entity_types(graph.entities, config)), reports, duplicates, sources.is_unsplit)


def _read_splits(
    reports: dict[str, list[FileReport]], config: DataConfig
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray | None], tuple[pa.Array, pa.Array]]:
    """Triples and weights by split, and the names of entities and relations. The hash tables are freed on return."""
    entities, relations, splits, weights = NameTable(), NameTable(), {}, {}
    for split, files in reports.items():
        splits[split], weights[split] = _read_split(files, config, entities, relations, needs_weight=split == "train")
    pa.default_memory_pool().release_unused()
    return splits, weights, (entities.names(), relations.names())


def _read_split(
    reports: list[FileReport], config: DataConfig, entities: NameTable, relations: NameTable, *, needs_weight: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    # A bytearray grows in place, where joining a list of batches would need the memory twice.
    triples, weights, weighted = bytearray(), bytearray(), {}
    for report in reports:
        for rows in read_rows(report, config, needs_weight=needs_weight):
            batch = np.empty((len(rows.heads), 3), np.int32)
            batch[:, HEAD], batch[:, TAIL] = entities.add(rows.heads, rows.tails).T
            batch[:, RELATION] = relations.add(rows.relations)[:, 0]
            if len(entities) > MAX_ENTITIES or len(relations) > MAX_RELATIONS:
                raise InputError(
                    f"{report.path}: the graph passes the limit of {MAX_ENTITIES:,} entities or {MAX_RELATIONS:,} "
                    "relations. Check data.columns, or train on a part of it."
                )
            triples += batch.data
            weighted[rows.weights is not None] = report.path
            if rows.weights is not None and needs_weight:
                weights += rows.weights.tobytes()
    if len(weighted) > 1 and needs_weight:
        raise InputError(
            f"{weighted[True]} has weights and {weighted[False]} has none. Add them, or set data.weight=none."
        )
    if weights and not np.frombuffer(weights, np.float32).any():
        raise InputError(f"every weight in {weighted[True]} is 0, so nothing would be learned. Check data.weight.")
    result = np.frombuffer(triples, np.int32).reshape(-1, 3) if triples else no_triples()
    return result, np.frombuffer(weights, np.float32) if weights else None


def _starts_with_ids(path: Path, config: DataConfig) -> bool:
    return all(field.isdecimal() for field in next(read_lines(path, config.encoding), (0, "?"))[1].split())


def _mapped_names(
    splits: dict[str, np.ndarray], found: tuple[pa.Array, pa.Array], sources: Sources, config: DataConfig
) -> tuple[pa.Array, pa.Array]:
    """Maps that merely lie beside the triples are used only where those are ids."""
    if config.entities and config.relations:
        paths = Path(config.entities), Path(config.relations)
    elif sources.found_maps and config.ids is not False and all(map(id_maps.are_all_ids, found[::-1])):
        paths = sources.found_maps
    elif config.ids:
        raise InputError("data.ids needs triples of whole numbers, and the maps data.entities and data.relations.")
    else:
        if sources.found_maps:
            log.info("Ignored %s and %s, since the triples hold names.", *(path.name for path in sources.found_maps))
        return found
    maps = id_maps.read_map(paths[0], config.encoding), id_maps.read_map(paths[1], config.encoding)
    id_maps.translate(splits, found, paths, maps, config.ids)
    log.info("Names and ids are those of %s and %s.", *(path.name for path in paths))
    return maps


def _warn_of_unknown_header(graph: KnowledgeGraph, report: FileReport, config: DataConfig) -> None:
    """A header whose words are not well known reads as a triple whose three names occur nowhere else."""
    if config.header is None and report.detected.get("format") == "delimited" and not report.detected["header"]:
        (head, relation, tail), rest = graph.train[0], graph.train[1 : 2**20]
        if (
            len(rest) > 3 * len(graph.relations)
            and relation not in rest[:, RELATION]
            and not np.isin(rest[:, ::2], [head, tail]).any()
        ):
            row = [graph.entities[head].as_py(), graph.relations[relation].as_py(), graph.entities[tail].as_py()]
            log.warning(
                "%s starts with %s, read as a triple. If it is a header, set data.header=true.", report.path, row
            )


def entity_types(entities: pa.LargeStringArray, config: DataConfig) -> EntityTypes | None:
    if config.type_separator:
        parts = pc.split_pattern(entities, config.type_separator, max_splits=1)
        types, is_missing = pc.list_element(parts, 0), pc.list_value_length(parts).to_numpy() < 2
        lack = f"no {config.type_separator!r} in their names (data.type_separator)"
    elif config.types:
        pairs = read_pairs(Path(config.types), "type", config.encoding)
        positions = find_ids(entities, names_array(list(pairs)))
        types, is_missing = names_array([*pairs.values(), ""]).take(positions % (len(pairs) + 1)), positions < 0
        lack = f"no line in {config.types} (data.types)"
    else:
        return None
    if is_missing.any():
        examples = ", ".join(map(repr, entities.take(np.flatnonzero(is_missing)[:3]).to_pylist()))
        raise InputError(f"{is_missing.sum():,} of the entities have {lack}, such as {examples}. Each needs a type.")
    return EntityTypes.of(types)
