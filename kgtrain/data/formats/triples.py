"""The one reader of triples under every command: from a file, a table or a list."""

import os
import re
from collections.abc import Iterable, Sequence
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log
from kgtrain.data.formats import openke
from kgtrain.data.formats.formats import open_text, text_pieces
from kgtrain.data.formats.layouts import OPENKE
from kgtrain.data.formats.notes import note_reading as note_reading
from kgtrain.data.formats.parquet import is_parquet, parquet_pieces
from kgtrain.data.formats.row_maker import Purpose, RowMaker
from kgtrain.data.formats.rows import Batches, FileReport, NamedRows
from kgtrain.data.formats.tables import BATCH_ROWS, is_table, memory_pieces
from kgtrain.data.formats.text import first_statement, from_line, opened
from kgtrain.data.formats.truth import names_truth
from kgtrain.errors import InputError
from kgtrain.files import PathLike

_MAY_BE_RDF = re.compile(r"[<\[(@]|_:|prefix\s|base\s*<", re.IGNORECASE)


class Table(Protocol):
    """A table or a batch of pyarrow's, or a data frame of pandas or Polars."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Triples: TypeAlias = PathLike | Table | Iterable[Sequence[str]]


def read_triples(
    source: Triples, config: DataConfig, *, keep_others: bool = False, wants_false: bool = False
) -> tuple[Batches, FileReport]:
    """The triples in their order, a batch at a time, and a report that is filled in on the way.

    With `keep_others`, each batch has the input's other columns, and rows that are marked false are kept.
    With `wants_false`, rows that are marked true are left out instead.
    """
    report = report_for(source)

    def batches() -> Batches:
        yield from read_source(source, report, config, Purpose(keeps_others=keep_others, wants_false=wants_false))
        check_truth_is_found([report], config)

    return batches(), report


def read_rows(report: FileReport, config: DataConfig) -> Batches:
    """The triples of the file `report.path`."""
    return read_source(report.path, report, config, Purpose())


def report_for(source: Triples, split: str = "") -> FileReport:
    if isinstance(source, str | os.PathLike):
        return FileReport(Path(source))
    kind = "table" if is_table(source) else "list"
    return FileReport(Path(f"<{split} {kind}>" if split else f"<{kind}>"))


def read_source(source: Triples, report: FileReport, config: DataConfig, purpose: Purpose) -> Batches:
    if isinstance(source, str | os.PathLike):
        batches = _read_file(report, config, purpose)
    elif is_table(source):
        maker = RowMaker(config, report, purpose)
        batches = maker.batches(memory_pieces(source, report, maker))
    else:
        batches = _read_list(source, config)
    for rows in batches:
        if len(rows.heads):
            report.triples += len(rows.heads)
            yield rows.with_others() if purpose.keeps_others and rows.others is None else rows


def check_truth_is_found(reports: Sequence[FileReport], config: DataConfig) -> None:
    """Some files may lack the column, but a misspelt name would keep every false row."""
    if names_truth(config) and not any("truth" in report.detected.get("columns", ()) for report in reports):
        header = reports[-1].detected.get("header")
        raise InputError(
            f"data.truth asks for the column {config.truth!r}, which {reports[-1].path} does not have. "
            + (f"Its header is {', '.join(header):.200}." if header else "Give the column's position, from 1.")
        )


def _read_file(report: FileReport, config: DataConfig, purpose: Purpose) -> Batches:
    with opened(report.path) as stream:
        if is_parquet(stream):
            maker = RowMaker(config, report, purpose)
            yield from maker.batches(parquet_pieces(stream, report, maker))
        else:
            yield from _read_text(stream, report, config, purpose)


def _read_text(stream: BufferedReader, report: FileReport, config: DataConfig, purpose: Purpose) -> Batches:
    if (text := open_text(stream, config, report)) is None:
        return
    if config.delimiter is None and _MAY_BE_RDF.match(line := first_statement(text.first)):
        from kgtrain.data.formats import rdf  # Other files need not pay for the parser's memory.

        if rdf.is_rdf(line, report.path, config):
            yield from rdf.read_rdf(text.blocks, report)
            return
    count = openke.stated_count(text.first, report.path, config)
    if count is not None:
        text = text._replace(first=from_line(text.first, text.first.line + 1))
    if count is not None or config.layout == OPENKE:
        report.detected["layout"] = OPENKE
        config = openke.as_columns(config)
    maker = RowMaker(config, report, purpose)
    yield from maker.batches(text_pieces(text, config, report, maker))
    if count is not None and count != report.triples:
        log.warning(
            "%s should have %s by its first line, and has %s.", report.path, counted(count, "row"), report.triples
        )


def _read_list(source: Any, config: DataConfig) -> Batches:
    if not isinstance(source, Iterable):
        raise InputError(f"triples must be a file, a table or a list of names, and this is {source!r:.60}.")
    items = iter(source)
    while listed := list(islice(items, BATCH_ROWS)):
        if config.relation and all(_are_names(names, 2) for names in listed):
            listed = [(head, config.relation, tail) for head, tail in listed]
        if not all(_are_names(names, 3) for names in listed):
            raise InputError("each triple must be three names: a head, a relation and a tail.")
        try:
            yield NamedRows.of(listed)
        except UnicodeError as error:
            raise InputError(f"names must be UTF-8 text: {error}.") from None


def _are_names(names: Any, count: int) -> bool:
    is_row = hasattr(names, "__getitem__") and hasattr(names, "__len__") and not isinstance(names, str | dict)
    return is_row and len(names) == count and all(isinstance(name, str) for name in names)
