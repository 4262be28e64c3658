"""An account of how a file was read: what was detected, and what was skipped or mended."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kgtrain.console import counted, log

_IGNORED = "other columns ignored"

# The note does not mention these.
_DEFAULTS = {
    "format": "delimited",
    "encoding": "utf-8",
    "delimiter": "tab",
    "layout": "plain",
    "columns": {"head": 1, "relation": 2, "tail": 3},
}


@dataclass
class FileReport:
    path: Path  # such as <table>, for what is in memory
    triples: int = 0
    detected: dict[str, Any] = field(default_factory=dict)  # the format, the encoding, the delimiter and so on
    counts: Counter[str] = field(default_factory=Counter)  # of each thing that was skipped or mended

    def count(self, what: str, count: int = 1) -> None:
        if count:
            self.counts[what] += count

    def note_columns(self, columns: dict[str, Any], width: int) -> None:
        """`columns` has the name or the number of each role's column."""
        self.detected["columns"] = columns
        self.counts.pop(_IGNORED, None)
        self.count(_IGNORED, width - len(columns))

    def ignore_column(self, role: str) -> None:
        del self.detected["columns"][role]
        self.count(_IGNORED)

    def as_json(self) -> dict[str, Any]:
        return {"path": str(self.path), "triples": self.triples, **self.detected, "counts": dict(self.counts)}


def _remarks(report: FileReport) -> str:
    found = {name: value for name, value in report.detected.items() if value and value != _DEFAULTS.get(name)}
    if report.detected.get("delimiter") != "tab":
        found.pop("quoting", None)
    if header := found.get("header"):
        found["header"] = f"{', '.join(header)!r:.120}"
    if columns := found.get("columns"):
        found["columns"] = " ".join(f"{role}={column}" for role, column in columns.items())
    return "; ".join(name if value is True else f"{name} {value}" for name, value in found.items())


def note_reading(reports: Sequence[FileReport]) -> None:
    """Say what was detected, skipped or mended: once for all the files that were read alike."""
    alike: dict[str, list[FileReport]] = {}
    for report in reports:
        alike.setdefault(_remarks(report), []).append(report)
    for remarks, group in alike.items():
        counts = sum((report.counts for report in group), Counter[str]())
        if text := "; ".join(filter(None, [remarks, *(f"{what}: {count:,}" for what, count in counts.items())])):
            names = ", ".join(report.path.name for report in group) if len(group) <= 3 else counted(len(group), "file")
            log.info("Read %s: %s", names, text)
