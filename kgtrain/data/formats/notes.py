"""The note that says how files were read."""

from collections import Counter
from collections.abc import Sequence

from kgtrain.console import counted, log
from kgtrain.data.formats.layouts import PLAIN
from kgtrain.data.formats.rows import FileReport

# What goes without saying.
_PLAIN = {
    "format": "delimited",
    "encoding": "utf-8",
    "delimiter": "tab",
    "layout": PLAIN,
    "columns": {"head": 1, "relation": 2, "tail": 3},
}


def _remarks(report: FileReport) -> str:
    found = {name: value for name, value in report.detected.items() if value and value != _PLAIN.get(name)}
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
