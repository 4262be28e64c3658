"""A hidden file beside the files of `kgtrain split`, so that a run on them knows what was held out together.

The triples alone cannot tell: some published splits have the same traits, and those keep their protocol.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import get_args

from kgtrain.kg.graph import KnowledgeGraph, Ties
from kgtrain.kg.twins import Twins

_NAME = ".kgtrain-split"


def write_mark(graph: KnowledgeGraph, folder: Path) -> None:
    """A split that tied no triples together needs none."""
    if graph.split_ties == "pairs" or Twins.of(*graph.splits.values()):
        (folder / _NAME).write_text(f"{graph.split_ties}\n")


def marked_ties(files: Iterable[Path]) -> Ties | None:
    """None unless all the files lie in one folder that has a mark."""
    folders = {file.parent for file in files if file.is_file()}
    with suppress(OSError):
        if len(folders) == 1:
            mark = (folders.pop() / _NAME).read_bytes().strip()
            return next((ties for ties in get_args(Ties) if ties.encode() == mark), None)
    return None
