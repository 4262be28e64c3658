"""From the `data` settings to the files of each split."""

import glob
from pathlib import Path
from typing import NamedTuple

from kgtrain.config.schema import DATA_SET_NAMES, DataConfig
from kgtrain.console import log
from kgtrain.data.dglke_names import BUILT_IN_MAPS, COUNTED_MAPS, WRITTEN_MAPS
from kgtrain.data.downloads import data_set_folder
from kgtrain.data.graph import SPLITS
from kgtrain.errors import InputError, suggestion

_STEMS = {"train": "train", "valid": "valid", "validation": "valid", "dev": "valid", "test": "test"}
_DATA_SUFFIXES = {".tsv", ".csv", ".txt", ".nt", ".parquet", ".gz", ".bz2", ".zst", ".xz"}


class Sources(NamedTuple):
    files: dict[str, list[Path]]
    is_unsplit: bool = False  # one body of triples, which nobody has called the training set
    found_maps: tuple[Path, Path] | None = None


def find_sources(config: DataConfig) -> Sources:
    if config.path is None:
        if not config.train:
            raise InputError("there is no input. Pass --data with a folder, a file or a name such as geo.")
        return Sources({split: _expand_all(getattr(config, split), f"data.{split}") for split in SPLITS})
    path = Path(config.path)
    if config.path.lower() in DATA_SET_NAMES and not (path.is_absolute() and path.exists()):
        path = data_set_folder(config.path.lower())
    if path.is_dir():
        sources = _in_folder(path)
        if config.split is not False or not (sources.files["valid"] or sources.files["test"]):
            return sources
        log.warning("data.split=false trains on the valid and test triples of %s too, so none is left to rank.", path)
        every = [file for files in sources.files.values() for file in files]
        return sources._replace(files={"train": every, "valid": [], "test": []})
    return Sources({"train": _expand(config.path, "data.path"), "valid": [], "test": []}, is_unsplit=True)


def _expand_all(patterns: tuple[str, ...], key: str) -> list[Path]:
    return list(dict.fromkeys(file for pattern in patterns for file in _expand(pattern, key)))


def _expand(pattern: str, key: str) -> list[Path]:
    path = Path(pattern)
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    if files := [file for match in matches for file in (_parts(match) if match.is_dir() else [match])]:
        return list(dict.fromkeys(files))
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


def _in_folder(folder: Path) -> Sources:
    entries = _visible(folder)
    by_split = {split: [e for e in entries if _STEMS.get(e.name.split(".")[0].lower()) == split] for split in SPLITS}
    pairs = ((folder / names[0], folder / names[1]) for names in (BUILT_IN_MAPS, WRITTEN_MAPS, COUNTED_MAPS))
    maps = next((pair for pair in pairs if all(path.is_file() for path in pair)), None)
    for split, matches in by_split.items():
        if len(matches) > 1:
            raise InputError(
                f"{folder} holds both {matches[0].name} and {matches[1].name}. Remove one, or name the files with "
                f"data.{split} and the keys of the other splits."
            )
    is_unsplit = not any(by_split.values())
    if is_unsplit:
        parts = [entry for entry in entries if entry.suffix.lower() in _DATA_SUFFIXES and entry not in (maps or ())]
        # Parts of one export differ only in their numbers. Other files could be anything, a test set included.
        if len({"".join(filter(str.isalpha, part.name.split("-")[0])) for part in parts}) == 1:
            by_split["train"] = parts
    if not by_split["train"]:
        found = ", ".join(entry.name for entry in entries[:8]) or "nothing"
        raise InputError(
            f"{folder} has no file named train, such as train.tsv; it holds {found}. "
            "Pass one file or a glob as --data, or set data.train, data.valid and data.test."
        )
    used = {*(entry for chosen in by_split.values() for entry in chosen), *(maps or ())}
    if ignored := [entry.name for entry in entries if entry not in used and entry.suffix != ".md"]:
        log.info("Ignored in %s: %s%s", folder, ", ".join(ignored[:8]), (" and others" if len(ignored) > 8 else ""))
    files = {split: _expand_all(tuple(map(str, chosen)), "data.path") for split, chosen in by_split.items()}
    return Sources(files, is_unsplit, maps)
