"""Notes and progress. Both go to standard error, so that standard output holds results alone."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from kgtrain.machine import launch

log = logging.getLogger("kgtrain")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_notes() -> None:
    """Print notes as well as warnings. The command line does; a library caller sets up `logging` itself."""
    log.handlers = [_AboveProgressBars()]
    log.setLevel(logging.WARNING if launch().rank else logging.INFO)
    log.propagate = False


@contextmanager
def quietly() -> Iterator[None]:
    """For work whose notes another part of the command prints."""
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)


def progress(description: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """A progress bar that is drawn only on a terminal, and only where notes are shown."""
    quiet = not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty())
    return tqdm(desc=description, total=total, unit=unit, unit_scale=True, leave=False, disable=quiet, **options)


def listed(names: Sequence[str], most: int = 10) -> str:
    """The first few names, for a sentence."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f"{name!r:.80}" for name in names[:most]) + rest


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """`counted(1200, "triple")` is "1,200 triples"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def byte_size(count: float) -> str:
    """A size in decimal units, such as "1.5 GB"."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def printable(name: str) -> str:
    """A user's text for a terminal, with control characters spelt out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in name)


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligned columns: the first `left` of them to the left, and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = ([*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])] for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in aligned)
