"""The one reader of triples under every command: from a file, a table or a list."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log
from kgtrain.data.formats.edges import EdgeReader, NamedTriples, ReadOptions, TripleBatches, is_truth_given
from kgtrain.data.formats.layouts import OPENKE, RECBOLE
from kgtrain.data.formats.links import Links
from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.table_readers import (
    BATCH_ROWS,
    TextStart,
    is_table,
    open_file,
    read_table_file,
    read_table_in_memory,
)
from kgtrain.data.formats.text import TextBlock, first_statement, from_line
from kgtrain.errors import InputError
from kgtrain.files import PathLike

_MAY_BE_RDF = re.compile(r'[<\[(@]|\{(?!\s*")|_:|(prefix|version|graph)\s|base\s*<', re.IGNORECASE)
_JSON_LD = re.compile(rb'[\s\[]*\{\s*"@(context|graph)"\s*:')
RDF_FORMATS = ("n-triples", "n-quads", "turtle", "json-ld")
# OpenKE's files have no header: a line with the count, and then ids in the order head, tail, relation.
_OPENKE_COUNT = re.compile(rb"[ \t]*(\d{1,18})[ \t]*(?:[\r\n]+(?:[ \t]*\d+[ \t]+\d+[ \t]+\d+\s|\Z)|\Z)")


class Table(Protocol):
    """A table or a batch of pyarrow's, or a data frame of pandas or Polars."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Triples: TypeAlias = PathLike | Table | Iterable[Sequence[str]]


def read_triples(
    source: Triples, config: DataConfig, *, keep_others: bool = False, wants_false: bool = False
) -> tuple[TripleBatches, FileReport]:
    """The triples in their order, a batch at a time, and a report that is filled in on the way.

    With `keep_others`, each batch has the input's other columns, and rows that are marked false are kept.
    With `wants_false`, rows that are marked true are left out instead.
    """
    report = report_for(source)

    def batches() -> TripleBatches:
        yield from read_source(source, report, config, ReadOptions(keeps_others=keep_others, wants_false=wants_false))
        check_truth_is_found([report], config)

    return batches(), report


def report_for(source: Triples, split: str = "") -> FileReport:
    if isinstance(source, str | os.PathLike):
        return FileReport(Path(source))
    kind = "table" if is_table(source) else "list"
    return FileReport(Path(f"<{split} {kind}>" if split else f"<{kind}>"))


def read_source(source: Triples, report: FileReport, config: DataConfig, options: ReadOptions) -> TripleBatches:
    if isinstance(source, str | os.PathLike):
        batches = _read_file(report, config, options)
    elif is_table(source):
        edges = EdgeReader(config, report, options)
        batches = edges.triples(read_table_in_memory(source, report, edges))
    else:
        batches = _read_list(source, config)
    links = Links(Path(config.links), config) if config.links else None
    for rows in batches:
        if links and report.detected.get("layout") == RECBOLE and "relation" not in report.detected:
            rows = links.joined(rows, report)
        if len(rows.heads):
            report.triples += len(rows.heads)
            yield rows.with_others() if options.keeps_others and rows.others is None else rows


def check_truth_is_found(reports: Sequence[FileReport], config: DataConfig) -> None:
    """Some files may lack the column, but a misspelt name would keep every false row."""
    if is_truth_given(config) and not any("truth" in report.detected.get("columns", ()) for report in reports):
        header = reports[-1].detected.get("header")
        raise InputError(
            f"data.truth asks for the column {config.truth!r}, which {reports[-1].path} does not have. "
            + (f"Its header is {', '.join(header):.200}." if header else "Give the column's position, from 1.")
        )


def _read_file(report: FileReport, config: DataConfig, options: ReadOptions) -> TripleBatches:
    with open_file(report, config) as file:
        count = None
        if isinstance(file, TextStart):
            if syntax := rdf_syntax(file, report, config):
                from kgtrain.data.formats import rdf

                yield from (rdf.read_json_ld if syntax == "json-ld" else rdf.read_rdf)(file.blocks, report)
                return
            if (count := _openke_count(file.first, report.path, config)) is not None:
                file = file._replace(first=from_line(file.first, file.first.line + 1))
            if count is not None or config.layout == OPENKE:
                report.detected["layout"] = OPENKE
                config = config.model_copy(update={"columns": config.columns or ("htr",), "layout": None})
        edges = EdgeReader(config, report, options)
        yield from edges.triples(read_table_file(file, config, report, edges))
    if count is not None and count != report.triples:
        log.warning(
            "%s should have %s by its first line, and has %s.", report.path, counted(count, "row"), report.triples
        )


def rdf_syntax(file: TextStart, report: FileReport, config: DataConfig) -> str | None:
    """`json-ld`, or `text` for the other syntaxes. None if the file is not RDF."""
    line = first_statement(file.first)
    is_json_ld = line and not config.columns and (".jsonld" in report.path.suffixes or _JSON_LD.match(file.first.data))
    if config.delimiter is not None or not (is_json_ld or _MAY_BE_RDF.match(line)):
        return None
    from kgtrain.data.formats import rdf  # Other files need not pay for the parser's memory.

    return "json-ld" if is_json_ld else "text" if rdf.is_rdf(line, report.path, config) else None


def _openke_count(first: TextBlock, path: Path, config: DataConfig) -> int | None:
    """The count on the first line. Without a name such as `train2id.txt`, a setting must tell the columns' order."""
    is_order_known = "2id" in path.name.lower() or config.layout == OPENKE or config.columns
    match = _OPENKE_COUNT.match(first.data[:200] + b"\n")
    return int(match[1]) if match and is_order_known else None


def _read_list(source: Any, config: DataConfig) -> TripleBatches:
    if not isinstance(source, Iterable):
        raise InputError(f"triples must be a file, a table or a list of names, and this is {source!r:.60}.")
    items = iter(source)
    while listed := list(islice(items, BATCH_ROWS)):
        if config.relation and all(_are_names(names, 2) for names in listed):
            listed = [(head, config.relation, tail) for head, tail in listed]
        if not all(_are_names(names, 3) for names in listed):
            raise InputError("each triple must be three names: a head, a relation and a tail.")
        try:
            yield NamedTriples.of(listed)
        except UnicodeError as error:
            raise InputError(f"names must be UTF-8 text: {error}.") from None


def _are_names(names: Any, count: int) -> bool:
    is_row = hasattr(names, "__getitem__") and hasattr(names, "__len__") and not isinstance(names, str | dict)
    return is_row and len(names) == count and all(isinstance(name, str) for name in names)
