"""Reading a `Config` from a YAML file and `section.key=value` overrides, and writing one.

Every scalar is read as text and converted by the schema. YAML's own rules would make `1e-3` a string and `010` eight.
"""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from kgtrain.config.ranges import Ranges, is_searched, parse_ranges
from kgtrain.config.schema import DATA_SET_NAMES, KEYS, SAMPLE, SECTIONS, Config, tagged, unknown_key
from kgtrain.config.tags import Tag
from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.files import PathLike

MAX_BYTES = 256 * 1024
MAX_NESTING = 8
# Values that name a built-in data set, and not a path, unless such a path exists.
_BUILT_IN_NAMES = {"data.path": DATA_SET_NAMES, "data.nodes": (SAMPLE,)}


def load_config(
    file: PathLike | None = None,
    overrides: Sequence[str] = (),
    data: PathLike | None = None,
) -> Config:
    """The settings of `file`, then `overrides` such as `"train.lr=0.1"`, then `data` in place of every input."""
    return _load(file, overrides, data, None)


def load_search(file: PathLike | None, overrides: Sequence[str], data: PathLike | None) -> tuple[Config, Ranges]:
    """Like `load_config`, where a setting may also have a range or choices."""
    ranges: Ranges = {}
    return _load(file, overrides, data, ranges), ranges


def _load(file: PathLike | None, overrides: Sequence[str], data: PathLike | None, ranges: Ranges | None) -> Config:
    config = Config()
    if file is not None:
        values, origins = _read_file(Path(file))
        config = _layered(config, _resolved(values, Path(file).absolute().parent), origins, ranges)
    values = _parse_overrides(overrides)
    if data is not None:
        for key in filter(values.get, tagged(Tag.INPUT)):
            log.warning("%s is ignored, because --data replaces every input. Use data.train instead of --data.", key)
        values = {key: value for key, value in values.items() if key not in tagged(Tag.INPUT)}
        values["data.path"] = str(data)
    return _layered(config, _resolved(values, Path.cwd()), dict.fromkeys(values, "command line"), ranges)


def _layered(config: Config, values: dict[str, Any], origins: Mapping[str, str], ranges: Ranges | None) -> Config:
    """`config` with one more layer of values. Those that are ranges go into `ranges`, if that is given.

    A later layer's value replaces an earlier range, and the reverse.
    """
    if ranges is not None:
        searched = parse_ranges({key: value for key, value in values.items() if is_searched(key, value)}, origins)
        for key in values:
            ranges.pop(key, None)
        ranges |= searched
        values = values | dict.fromkeys(searched)
    return config.updated(values, origins)


def config_text(config: Config) -> str:
    """YAML that `load_config` reads back as the same settings."""
    sections = config.model_dump(mode="json", exclude_none=True)
    return yaml.safe_dump(sections, sort_keys=False, allow_unicode=True, width=1000)


def _parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(
                f"command line: {override!r} is not of the form section.key=value. "
                "A config file follows --config, and the input follows --data."
            )
        if key in values:
            raise InputError(f"command line: {key} is given twice. Keep one.")
        if key in tagged(Tag.LIST) and text.startswith("[") and text.endswith("]"):
            values[key] = [item.strip() for item in text[1:-1].split(",") if item.strip()]
        else:
            values[key] = None if text in ("", "null") else text
    return values


def with_absolute_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by dotted key that were made in Python, with their paths from the current folder.

    A run reads its config from its own folder, so it must save no relative path. A built-in name stays one, since
    `load_config` may have decided that from another folder.
    """
    names = {key: values[key] for key, known in _BUILT_IN_NAMES.items() if str(values.get(key)).lower() in known}
    return _resolved(values, Path.cwd()) | names


def _resolved(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """The same values with relative paths made absolute against `base`."""

    def absolute(key: str, text: str) -> str:
        path = Path(os.path.expanduser(text))  # noqa: PTH111 - pathlib raises on an unknown ~user
        if text.lower() in _BUILT_IN_NAMES.get(key, ()) and not (base / path).exists():
            return text.lower()
        if key == "text.model" and not text.startswith((".", "~")) and not (base / path).exists():
            return text  # It is a name on the hub.
        # A folder named `run[1]` must not turn into a pattern when the rest of the path is one.
        is_pattern = glob.has_magic(text) and not (base / path).exists()
        return str((Path(glob.escape(str(base))) if is_pattern else base) / path)

    resolved = dict(values)
    for key in tagged(Tag.PATH):
        if value := values.get(key):
            resolved[key] = [absolute(key, item) for item in value] if isinstance(value, list) else absolute(key, value)
    return resolved


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's values by dotted key, and the place where each stands."""
    root = _compose(path, _read_bytes(path))
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    if root is None or _is_null(root):
        return values, origins
    for key, node, where in _entries(path, root, ""):
        if key in origins:
            raise InputError(f"{where}: {key} is given twice; the first is at {origins[key]}. Keep one.")
        origins[key] = where
        if key in KEYS:
            values[key] = _value(node, key, where)
        elif key not in SECTIONS:
            raise InputError(f"{where}: {unknown_key(key)}")
    return values, origins


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config file {path}: {error.strerror}. Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a config file. Data follows --data.")
    return raw


@lru_cache(maxsize=8)  # A command reads its run's settings several times.
def _compose(path: Path, text: bytes) -> yaml.Node | None:
    try:
        depth = 0
        for event in yaml.parse(text, Loader=yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise InputError(f"{path} nests more than {MAX_NESTING} levels deep. Settings are section: key: value.")
        return yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{path}, line {line}: not valid YAML: {error.problem}. "
            "Indent with spaces, and put quotes around a value that starts with punctuation."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def _entries(path: Path, mapping: yaml.Node, prefix: str) -> Iterator[tuple[str, yaml.Node, str]]:
    """Each section and setting of a mapping: its dotted key, its value and its place."""
    if not isinstance(mapping, yaml.MappingNode):
        what = f"{prefix.rstrip('.')} is a section, and" if prefix else "a config file"
        example = next(key for key in KEYS if key.startswith(prefix)).split(".")
        raise InputError(
            f"{path}, line {mapping.start_mark.line + 1}: {what} holds `key: value` lines, "
            f"such as `{example[1]}: ...` indented under `{example[0]}:`."
        )
    for name, node in mapping.value:
        key = prefix + (name.value if isinstance(name, yaml.ScalarNode) else "?")
        yield key, node, f"{path}, line {name.start_mark.line + 1}"
        if key in SECTIONS and not _is_null(node):
            yield from _entries(path, node, f"{key}.")


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _value(node: yaml.Node, key: str, where: str) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return None if _is_null(node) else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        if sum(len(item.value) for item in node.value) > MAX_BYTES:
            raise InputError(f"{where}: aliases make {key} longer than {MAX_BYTES // 1024} KiB, which is the limit.")
        return [item.value for item in node.value]
    raise InputError(f"{where}: {key} takes one value or a plain list, not nested settings.")
