"""A folder of RecBole's: interactions of users and items, and perhaps a knowledge graph that is linked to the items."""

from pathlib import Path
from typing import Any

from kgtrain.config.schema import DataConfig
from kgtrain.console import log
from kgtrain.data.formats.layouts import INTERACTS
from kgtrain.errors import InputError
from kgtrain.kg.graph import SPLITS


def is_interactions(path: Path) -> bool:
    return ".inter" in path.suffixes[-2:]


def question(config: DataConfig) -> dict[str, Any]:
    """The settings that ask which items a user will take."""
    relations = (config.relation or INTERACTS,)
    return {
        "data.split_relations": relations,
        "eval.relations": config.split_relations or relations,
        "eval.side": "tail",
    }


def files_of(entries: list[Path], config: DataConfig) -> tuple[dict[str, list[Path]], dict[str, Any]]:
    """Among a folder's entries: the files of each split, and the settings that they imply."""
    interactions, facts, links = (
        [entry for entry in entries if suffix in entry.suffixes[-2:]] for suffix in (".inter", ".kg", ".link")
    )
    files = {split: [entry for entry in interactions if split in entry.name.split(".")] for split in SPLITS}
    if not files["train"]:
        files = {"train": interactions, "valid": [], "test": []}
    for found in (*files.values(), facts, links):
        if len(found) > 1:
            raise InputError(
                f"{found[0].parent} holds both {found[0].name} and {found[1].name}. Remove one, or name the files "
                "with data.train, data.valid, data.test and data.links."
            )
    implied = question(config)
    if facts and (links or config.links):
        files["train"] += facts
        implied["data.links"] = config.links or str(links[0])
    elif facts:
        log.warning("%s is not read, since no .link file says which of its entities are items.", facts[0])
    return files, implied
