"""The one reader of triples under every command. A file's content decides its format."""

from collections import Counter
from collections.abc import Sequence
from io import BufferedReader
from itertools import chain

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log
from kgtrain.data.readers.delimited import from_line, read_delimited
from kgtrain.data.readers.ntriples import is_ntriples, read_ntriples
from kgtrain.data.readers.parquet import read_parquet
from kgtrain.data.readers.rows import Batches, FileReport
from kgtrain.data.readers.text import PARQUET_MAGIC, TextFile, opened

# What goes without saying.
_PLAIN = {
    "format": "delimited",
    "encoding": "utf-8",
    "delimiter": "tab",
    "columns": {"head": 1, "relation": 2, "tail": 3},
}


def read_rows(report: FileReport, config: DataConfig, *, needs_weight: bool = False) -> Batches:
    """The triples of `report.path` in their order, a batch at a time. The report is filled in on the way."""
    with opened(report.path) as stream:
        # A name may begin with PAR1 too, but Parquet goes on with a byte that starts no text.
        is_parquet = stream.peek(5)[:5] in (PARQUET_MAGIC + b"\x15", PARQUET_MAGIC + b"\x26")
        for rows in (read_parquet if is_parquet else _read_text)(stream, config, report, needs_weight):
            if len(rows.heads):
                report.triples += len(rows.heads)
                yield rows


def _read_text(stream: BufferedReader, config: DataConfig, report: FileReport, needs_weight: bool) -> Batches:
    file = TextFile(report.path, stream, config.encoding)
    report.detected |= {"encoding": file.encoding, "compression": file.compression}
    report.count("lines skipped by data.skip", config.skip)
    blocks = (block for whole in file.blocks() if (block := from_line(whole, config.skip + 1)).data)
    if first := next(blocks, None):
        if config.delimiter is None and is_ntriples(first):
            yield from read_ntriples(chain([first], blocks), report)
        else:
            yield from read_delimited(chain([first], blocks), config, report, needs_weight)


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
