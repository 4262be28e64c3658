"""Opening a model that DGL-KE saved, and `kgtrain import`."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.console import counted, log
from kgtrain.data.dglke_names import BUILT_IN_MAPS, COUNTED_MAPS, WRITTEN_MAPS
from kgtrain.data.formats.lists import are_all_ids, read_map
from kgtrain.data.lookup import NameLookup
from kgtrain.data.reading import read_graph
from kgtrain.errors import DivergedError, InputError
from kgtrain.exporting.dglke_layout import Shape, read_config
from kgtrain.files import new_folder
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.graph import KnowledgeGraph, names_array, no_triples
from kgtrain.runs.arrays import as_tensor, write_arrays
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.integrity import DamagedRunError, map_array
from kgtrain.runs.snapshots import best_models
from kgtrain.runs.starting import start_run
from kgtrain.training.recipe import build_model


def read_table(path: Path) -> Tensor:
    try:
        array = map_array(path)
    except DamagedRunError as error:
        raise InputError(f"{error.problem} Copy it again.") from None
    if array.ndim != 2 or array.dtype.kind != "f" or not array.size:
        raise InputError(f"{path} should hold a table of floats, and has {array.dtype} values of shape {array.shape}.")
    return as_tensor(np.ascontiguousarray(array, np.float32))


def read_tables(folder: Path, shape: Shape) -> tuple[Config, dict[str, Tensor]]:
    config = Config().updated(shape.settings())
    model = build_model(config)
    tables = {name: read_table(shape.file(folder, name)) for name in model.scoring_tables}
    for name, table in model.scoring_tables.items():
        expected = table.shape(len(tables["entity"]), len(tables[model.relation_table.name]))
        if tables[name].shape != expected:
            raise InputError(
                f"{shape.file(folder, name)} has shape {tuple(tables[name].shape)}, where hidden_dim "
                f"{shape.hidden_dim} and the double_ent and double_rel of this {shape.model_name} give {expected}."
            )
    return config, tables


def numbered(count: int) -> pa.LargeStringArray:
    """Ids as names."""
    return pa.array(np.arange(count)).cast(pa.large_string())


def read_row_names(path: Path, table: Tensor) -> pa.LargeStringArray:
    if len(names := read_map(path)) != len(table):
        raise InputError(
            f"{path} has {counted(len(names), 'name')} for {len(table):,} rows. It is another model's map."
        )
    return names


def find_maps(data_format: str, model: Path, data: Path | None) -> tuple[Path, Path] | None:
    """Those saved with the model, or else those of its kind of data. Another run may have left the other kind there."""
    kinds = (BUILT_IN_MAPS, COUNTED_MAPS) if data_format == "built_in" else (WRITTEN_MAPS, BUILT_IN_MAPS)
    places = [(model, names) for names in (WRITTEN_MAPS, BUILT_IN_MAPS)] + [(data, names) for names in kinds if data]
    pairs = ((folder / entities, folder / relations) for folder, (entities, relations) in places)
    maps = next((pair for pair in pairs if all(path.is_file() for path in pair)), None)
    if maps is None and data_format == "built_in":
        raise InputError(
            f"the rows of {model} follow the entities.dict and relations.dict of DGL-KE's own archive of the data, "
            "and those are neither there nor beside the triples. Copy them into the model's folder."
        )
    return maps


def graph_of(
    tables: Mapping[str, Tensor], maps: tuple[Path, Path] | None, data: KnowledgeGraph | None
) -> KnowledgeGraph:
    """The triples of `data`, numbered as the model's rows are. Without maps, that is by first appearance."""
    sizes = len(tables["entity"]), len(tables["relation"])
    if maps is None:
        assert data is not None
        if (found := (len(data.entities), len(data.relations))) != sizes:
            raise InputError(
                "the model has {:,} entities and {:,} relations, and the data has {:,} and {:,}. ".format(
                    *sizes, *found
                )
                + "Pass the files that it was trained on, or put its entities.tsv and relations.tsv beside it."
            )
        return data
    graph = KnowledgeGraph(
        read_row_names(maps[0], tables["entity"]), read_row_names(maps[1], tables["relation"]), no_triples()
    )
    if data is None:
        return graph
    holds_ids = are_all_ids(data.entities) and are_all_ids(data.relations) and not are_all_ids(graph.entities)
    lookup = NameLookup(KnowledgeGraph(numbered(sizes[0]), numbered(sizes[1]), no_triples()) if holds_ids else graph)
    entities, relations = lookup.ids("entity", data.entities), lookup.ids("relation", data.relations)
    lookup.check(f"They are in the data, but not in {maps[0].parent}'s maps. Pass the model's own data.")
    splits = {split: Alignment(entities, relations).translate(ids) for split, ids in data.splits.items()}
    if data.labels is not None:
        rows = np.full(len(graph.entities), len(entities))
        rows[entities] = np.arange(len(entities))
        graph = replace(graph, labels=pa.concat_arrays([data.labels, names_array([""])]).take(rows))
    if data.types is not None and len(data.entities) == len(graph.entities):
        graph = replace(graph, types=data.types._replace(ids=data.types.ids[np.argsort(entities)]))
    elif data.types is not None:
        log.warning("the types are left out, because the data gives none for some of the model's entities.")
    return replace(graph, train=splits["train"], valid=splits["valid"], test=splits["test"])


def import_model(folder: Path, out: Path, given: Config) -> dict[str, Any]:
    """Make a run folder of it. `given` may name the triples and the maps."""
    saved = read_config(folder)
    config, tables = read_tables(folder, shape := Shape.of(saved))
    data, source = given.data, given.data.path or (given.data.train or [""])[0]
    if bool(data.entities) != bool(data.relations):
        raise InputError("the rows of both tables need names. Set data.entities and data.relations, or neither.")
    if data.entities and data.relations:
        maps: tuple[Path, Path] | None = Path(data.entities), Path(data.relations)
    else:
        beside = (Path(source) if Path(source).is_dir() else Path(source).parent) if source else None
        maps = find_maps(str(saved.get("format")), folder, beside)
    if not maps:
        raise InputError(
            f"{folder} has no entities.tsv and relations.tsv, which name its rows. DGL-KE writes them beside the data. "
            "Pass that folder as --data, or the maps as data.entities and data.relations."
        )
    if not data.columns and (order := str(saved.get("format")).rpartition("udd_")[2]) != "hrt" and len(order) == 3:
        data = data.model_copy(update={"columns": (order,)})
    graph = graph_of(tables, maps, read_graph(data).graph if source else None)
    if not source:
        log.info("Without --data the run has no triples: eval needs --triples, and predict knows none to exclude.")
    result = {
        "run": str(out),
        "model": config.model.name,
        "entities": len(graph.entities),
        "relations": len(graph.relations),
    }
    with new_folder(out) as partial_folder:
        run = RunFolder(partial_folder)
        start_run(run, config, graph, command=sys.argv, given={}, total_steps=0, imported=shape._asdict())
        try:
            best_models(run).save(partial(write_arrays, tables), {"step": 0})
        except DivergedError:
            raise InputError(
                f"the model in {folder} holds values that are not finite: its training diverged."
            ) from None
        run.save_results(result)
    return result
