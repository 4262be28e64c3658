"""OpenKE's layout, which has no header: a line with the count, and then ids in the order head, tail, relation."""

import re
from pathlib import Path

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.layouts import OPENKE
from kgtrain.data.formats.text import TextBlock

_COUNT = re.compile(rb"[ \t]*(\d{1,18})[ \t]*(?:[\r\n]+(?:[ \t]*\d+[ \t]+\d+[ \t]+\d+\s|\Z)|\Z)")


def stated_count(first: TextBlock, path: Path, config: DataConfig) -> int | None:
    """The count, if the file is in this layout. Only OpenKE's names for files, or a setting, tell the order."""
    is_order_known = "2id" in path.name.lower() or config.layout == OPENKE or config.columns
    match = _COUNT.match(first.data[:200] + b"\n")
    return int(match[1]) if match and is_order_known else None


def as_columns(config: DataConfig) -> DataConfig:
    return config.model_copy(update={"columns": config.columns or ("htr",), "layout": None})
