"""From the `data` settings to the files of each split."""

import glob
from collections.abc import Collection, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from kgtrain.config.schema import DATA_SET_NAMES, DataConfig
from kgtrain.console import log
from kgtrain.data import recbole
from kgtrain.data.dglke_names import BUILT_IN_MAPS, COUNTED_MAPS, WRITTEN_MAPS
from kgtrain.data.downloads import data_set_folder
from kgtrain.data.folders import inference_files, node_tables, parts_of_one_table, split_files
from kgtrain.data.formats.table_readers import header_file
from kgtrain.errors import InputError, suggestion
from kgtrain.kg.graph import SPLITS

MapFiles = tuple[Path | None, Path | None]  # of entities and of relations
_LIBKGE_MAPS = "entity_ids.del", "relation_ids.del"


class Sources(NamedTuple):
    files: dict[str, list[Path]]
    is_unsplit: bool = False  # one body of triples, which nobody has called the training set
    found_maps: MapFiles | None = None
    implied: Mapping[str, Any] = {}  # by dotted key, the settings that go with the layout


def find_sources(config: DataConfig) -> Sources:
    if config.path is None:
        if not config.train:
            raise InputError("there is no input. Pass --data with a folder, a file or a name such as geo.")
        return Sources({split: _expand_all(getattr(config, split), f"data.{split}") for split in SPLITS})
    path = Path(config.path)
    if config.path.lower() in DATA_SET_NAMES and not (path.is_absolute() and path.exists()):
        path = data_set_folder(config.path.lower())
    if path.is_dir():
        sources = _in_folder(path, config)
        if config.split is not False or not (sources.files["valid"] or sources.files["test"]):
            return sources
        log.warning("data.split=false trains on the valid and test triples of %s too, so none is left to rank.", path)
        every = [file for files in sources.files.values() for file in files]
        return sources._replace(files={"train": every, "valid": [], "test": []})
    files = expand(config.path, "data.path")
    is_recbole = all(map(recbole.is_interactions, files)) and not (config.relation or config.columns)
    implied = recbole.question(config) if is_recbole else {}
    return Sources({"train": files, "valid": [], "test": []}, is_unsplit=True, implied=implied)


def _expand_all(patterns: tuple[str, ...], key: str) -> list[Path]:
    return list(dict.fromkeys(file for pattern in patterns for file in expand(pattern, key)))


def expand(pattern: str, key: str) -> list[Path]:
    """The files of a path, a glob or a folder of parts. `key` is the setting that gave it."""
    path = Path(pattern)
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    if files := [file for match in matches for file in (_parts(match) if match.is_dir() else [match])]:
        headers = set(map(header_file, files))
        return [file for file in dict.fromkeys(files) if file not in headers]
    if matches or glob.has_magic(pattern):
        raise InputError(f"{key}: no file matches {pattern}. Check the path.")
    neighbours = [entry.name for entry in path.parent.glob("*")]
    hint = suggestion(path.name, [*neighbours, *(DATA_SET_NAMES if key == "data.path" else ())])
    raise InputError(f"{key}: {pattern} does not exist.{hint or ' Check the path.'}")


def _visible(folder: Path) -> list[Path]:
    """Without hidden files, markers such as Spark's _SUCCESS, and editors' backups."""
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "_", "~$")))
    return sorted(entry for entry in entries if not entry.name.endswith(("~", ".bak", ".orig")))


def _parts(folder: Path) -> list[Path]:
    return [file for entry in _visible(folder) for file in (_parts(entry) if entry.is_dir() else [entry])]


def _find_maps(folder: Path) -> MapFiles | None:
    """Both maps of one layout, or else either. A lone `entities.tsv` is more likely a node table, and is no map."""
    for names in (BUILT_IN_MAPS, WRITTEN_MAPS, COUNTED_MAPS, _LIBKGE_MAPS):
        if all((folder / name).is_file() for name in names):
            return folder / names[0], folder / names[1]
    for names in (BUILT_IN_MAPS, COUNTED_MAPS, _LIBKGE_MAPS):
        entities, relations = (folder / name if (folder / name).is_file() else None for name in names)
        if entities or relations:
            return entities, relations
    return None


def _note_ignored(folder: Path, entries: list[Path], used: Collection[Path]) -> None:
    if ignored := [entry.name for entry in entries if entry not in used and entry.suffix != ".md"]:
        log.info("Ignored in %s: %s%s", folder, ", ".join(ignored[:8]), (" and others" if len(ignored) > 8 else ""))


def _in_folder(folder: Path, config: DataConfig) -> Sources:
    entries = _visible(folder)
    if any(map(recbole.is_interactions, entries)) and not config.columns:
        files, implied = recbole.files_of(entries, config)
        _note_ignored(folder, entries, [*chain(*files.values()), Path(implied.get("data.links", ""))])
        return Sources(files, not (files["valid"] or files["test"]), implied=implied)
    maps = _find_maps(folder)
    side_files = [*filter(None, maps or ()), *filter(None, map(header_file, entries))]
    given_nodes = [entry for entry in entries if config.nodes and entry.resolve() == Path(config.nodes).resolve()]
    nodes = given_nodes or node_tables(entries)
    others = [entry for entry in entries if entry not in (*side_files, *nodes)] or entries
    second_graph = inference_files(others)
    by_split = second_graph if config.inference and second_graph["train"] else split_files(others)
    is_unsplit = not any(by_split.values())
    if is_unsplit:
        by_split["train"] = parts_of_one_table(others)
    if not by_split["train"]:
        found = ", ".join(entry.name for entry in entries[:8]) or "nothing"
        raise InputError(
            f"{folder} has no file named train, such as train.tsv; it holds {found}. "
            "Pass one file or a glob as --data, or set data.train, data.valid and data.test."
        )
    used = {*(entry for chosen in by_split.values() for entry in chosen), *side_files, *given_nodes}
    _note_ignored(folder, entries, used)
    if facts := [entry for entry in by_split["train"][1:] if entry.name.lower().startswith("facts.")]:
        log.info("%s is read as training triples too. To leave it out, name the files with data.train.", facts[0].name)
    if second_graph["train"] and second_graph["train"][0] not in used:
        log.info(
            "%s is an inductive benchmark, and %s is its second graph. To carry this run over to that, train on the "
            "folder again with --init-from RUN --freeze relations.",
            *(folder, second_graph["train"][0].name),
        )
        is_unsplit = not (by_split["valid"] or by_split["test"])  # Its held-out files are of the second graph.
    if nodes and nodes[0] not in used and not config.nodes:
        log.info("To use the labels and types in %s, set data.nodes=%s", nodes[0].name, nodes[0])
    files = {split: _expand_all(tuple(map(str, chosen)), "data.path") for split, chosen in by_split.items()}
    return Sources(files, is_unsplit, maps)
