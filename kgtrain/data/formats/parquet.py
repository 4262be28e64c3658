"""Reading Parquet, a batch at a time."""

from io import BufferedReader
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from kgtrain.data.formats.column_names import known_roles
from kgtrain.data.formats.pieces import Chooser, Header, Pieces
from kgtrain.data.formats.rows import FileReport, repeated
from kgtrain.data.formats.tables import BATCH_ROWS, TableColumns
from kgtrain.data.formats.text import PARQUET_MAGIC
from kgtrain.errors import InputError

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def is_parquet(stream: BufferedReader) -> bool:
    """A name may begin with PAR1 too, but Parquet goes on with a byte that starts no text."""
    return stream.peek(5)[:5] in (PARQUET_MAGIC + b"\x15", PARQUET_MAGIC + b"\x26")


def parquet_pieces(stream: BufferedReader, report: FileReport, chooser: Chooser) -> Pieces:
    report.detected["format"] = "parquet"
    try:
        file = pq.ParquetFile(stream)
        stored = file.schema_arrow.names
        partitions = _partitions(report.path, stored)
        names = [*stored, *partitions]
        chosen = TableColumns(Header.of(names, report.path), report, chooser)
        wanted = {position: names[position] for position in chosen.positions}
        for batch in file.iter_batches(BATCH_ROWS, columns=[name for name in wanted.values() if name in stored]):
            columns = {name: repeated(value, len(batch)) for name, value in partitions.items()}
            columns |= dict(zip(batch.column_names, batch.columns, strict=True))
            yield chosen.piece({position: columns[name] for position, name in wanted.items()})
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {report.path} as Parquet: {error}. Check the file, and data.columns.") from None


def _partitions(path: Path, stored: list[str]) -> dict[str, str]:
    """The columns that stand only in the names of the folders just above the file, as in `relation=treats/`."""
    if len(stored) >= 3 and not known_roles(stored):
        return {}  # The columns go by their positions, which one more would make ambiguous.
    folders = takewhile(lambda name: "=" in name, reversed(path.absolute().parent.parts))
    pairs = reversed([map(unquote, name.split("=", 1)) for name in folders])
    return {key: "" if value == _NULL_PARTITION else value for key, value in pairs if key not in stored}
