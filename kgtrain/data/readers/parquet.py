"""Reading triples from Parquet, a batch at a time."""

from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kgtrain.config.schema import DataConfig
from kgtrain.data.readers.columns import choose_layout
from kgtrain.data.readers.rows import Batches, FileReport, NamedRows, are_weights, parse_weight
from kgtrain.data.readers.text import MAX_LINE_BYTES
from kgtrain.errors import InputError

_BATCH_ROWS = 2**17


def read_parquet(stream: IO[bytes], config: DataConfig, report: FileReport, needs_weight: bool) -> Batches:
    try:
        file = pq.ParquetFile(stream)
        header = file.schema_arrow.names
        layout = choose_layout(config, header, range(len(header)), str(report.path), needs_weight=needs_weight)
        columns = {role: header[position] for role, position in layout._asdict().items() if position is not None}
        report.detected |= {"format": "parquet", "header": header, "columns": columns}
        report.count("other columns ignored", len(header) - len(columns))
        for batch in file.iter_batches(_BATCH_ROWS, columns=list(columns.values())):
            heads, relations, tails = (_names(batch, header[position], report) for position in layout[:3])
            sizes = sum(pc.binary_length(names).to_numpy() for names in (heads, relations, tails))
            if len(too_long := np.flatnonzero(sizes > MAX_LINE_BYTES)):
                raise InputError(
                    f"{report.path}, row {report.triples + too_long[0] + 1}: the triple is longer than the limit of "
                    f"{MAX_LINE_BYTES // 2**20} MiB. Check data.columns."
                )
            yield NamedRows(
                heads, relations, tails, _weights(batch, columns["weight"], report) if "weight" in columns else None
            )
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {report.path} as Parquet: {error}. Check the file, and data.columns.") from None


def _names(batch: pa.RecordBatch, column: str, report: FileReport) -> pa.LargeStringArray:
    names = batch[column].cast(pa.large_string())
    if (row := pc.index(pc.fill_null(names, ""), "").as_py()) >= 0:
        raise InputError(f"{report.path}, row {report.triples + row + 1}: {column} is empty. Mend or remove the row.")
    return names


def _weights(batch: pa.RecordBatch, column: str, report: FileReport) -> np.ndarray:
    values = batch[column]
    if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
        weights = values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
        if are_weights(weights):
            return weights
    rows = enumerate(values.to_pylist(), report.triples + 1)
    return np.array([parse_weight(str(value), f"{report.path}, row {row}") for row, value in rows], np.float32)
