"""What the files of a data folder are, by their names."""

import re
from pathlib import Path

from kgtrain.errors import InputError
from kgtrain.kg.graph import SPLITS

_STEMS = {"train": "train", "valid": "valid", "validation": "valid", "dev": "valid", "test": "test"}
_WORDS = _STEMS | {"val": "valid", "training": "train", "testing": "test"}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})(?![a-z])")
_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?")
_TABLE_SUFFIXES = {".tsv", ".csv", ".txt", ".nt", ".parquet", ".gz", ".bz2", ".zst", ".xz"}
# These count only where there is none of the above, since they often hold an ontology or metadata.
_OTHER_SUFFIXES = {".jsonl", ".ndjson", ".nq", ".ttl", ".trig", ".jsonld", ".kg", ".tab"}
_DATA_SUFFIXES = _TABLE_SUFFIXES | _OTHER_SUFFIXES


def _stem(entry: Path) -> str:
    return entry.name.split(".")[0].lower()


def _may_be_data(entry: Path) -> bool:
    return entry.suffix.lower() in (*_DATA_SUFFIXES, "", *(f".{word}" for word in _WORDS))


def node_tables(entries: list[Path]) -> list[Path]:
    tables = (entry for entry in entries if entry.suffix.lower() in _DATA_SUFFIXES)
    return [entry for entry in tables if re.fullmatch(r"(.*[_-])?nodes", _stem(entry))]


def split_files(entries: list[Path]) -> dict[str, list[Path]]:
    """The files or folders of each split: `train.tsv` and its like, or else a family such as `NAME_train.txt`."""
    by_split = {split: [entry for entry in entries if _STEMS.get(_stem(entry)) == split] for split in SPLITS}
    if not by_split["train"] and (family := _family(entries)):
        return family
    if by_split["train"] and not by_split["valid"]:
        by_split["valid"] = [entry for entry in entries if _stem(entry) == "val" and _may_be_data(entry)]
    for split, found in by_split.items():
        _check_is_one(found, split)
    if by_split["train"]:  # Rule learners keep most of the training triples in facts.txt.
        facts = by_split["train"][0].name.lower().replace("train", "facts", 1)
        by_split["train"] += [entry for entry in entries if entry.name.lower() == facts]
    return by_split


def inference_files(entries: list[Path]) -> dict[str, list[Path]]:
    """By split, the files of the second graph that an inductive benchmark tests on."""
    second = r"(.*[_-])?inference"
    patterns = rf"{second}([_-]graph)?", r"(.*[_-])?inf(erence)?[_-]valid(ation)?", r"(.*[_-])?inf(erence)?[_-]test"
    found = ([entry for entry in entries if re.fullmatch(pattern, _stem(entry))] for pattern in patterns)
    return dict(zip(SPLITS, found, strict=True))


def _family(entries: list[Path]) -> dict[str, list[Path]] | None:
    """Names that differ only in the word for their split. A lone `my_train.tsv` is nobody's training split."""
    families: dict[str, dict[str, list[Path]]] = {}
    for entry in filter(_may_be_data, entries):
        name = _SHARD.sub("", entry.name.lower())
        while Path(name).suffix in _DATA_SUFFIXES:
            name = Path(name).stem
        if words := list(_WORD.finditer(name)):
            word = words[-1]
            family = families.setdefault(
                f"{name[: word.start()]}*{name[word.end() :]}", {split: [] for split in SPLITS}
            )
            family[_WORDS[word[0]]].append(entry)
    whole = [family for family in families.values() if family["train"] and (family["valid"] or family["test"])]
    if not whole:
        return None
    _check_is_one([family["train"][0] for family in whole], "train")
    for split, found in whole[0].items():
        if not all(_SHARD.search(entry.name) for entry in found):
            _check_is_one(found, split)
    return whole[0]


def _check_is_one(found: list[Path], split: str) -> None:
    if len(found) > 1:
        raise InputError(
            f"{found[0].parent} holds both {found[0].name} and {found[1].name}. Remove one, or name the files with "
            f"data.{split} and the keys of the other splits."
        )


def parts_of_one_table(entries: list[Path]) -> list[Path]:
    """Parts of one export differ only in their numbers. Other files could be anything, a test set included."""
    for suffixes in (_TABLE_SUFFIXES, _OTHER_SUFFIXES):
        if parts := [entry for entry in entries if entry.suffix.lower() in suffixes and not _is_partition(entry)]:
            is_one = len({"".join(filter(str.isalpha, part.name.split("-")[0])) for part in parts}) == 1
            return parts if is_one else []
    partitions = list(filter(_is_partition, entries))
    return partitions if len({entry.name.split("=")[0] for entry in partitions}) == 1 else []


def _is_partition(entry: Path) -> bool:
    """A folder such as `relation=treats`."""
    return "=" in entry.name and entry.is_dir()
