"""Writing a table in each format that kgtrain reads, and reading it back as names."""

import csv
import gzip
import json
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from support import write_tsv

from kgtrain import load_config
from kgtrain.data.reading import read_graph

FORMS = ["tsv", "csv.gz", "parquet", "jsonl", "arrow", "pandas", "polars"]


def stored(rows, form, stem="edges"):
    """Dicts with the same keys, as a file or as a table."""
    path = Path(f"{stem}.{form}")
    if form == "tsv":
        return write_tsv(path, [rows[0], *(row.values() for row in rows)])
    if form == "csv.gz":
        with gzip.open(path, "wt", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([rows[0], *(row.values() for row in rows)])
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif form == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        return {"arrow": pa.Table.from_pylist, "pandas": pd.DataFrame, "polars": pl.DataFrame}[form](rows)
    return path


def reading(source, *overrides):
    if isinstance(source, str | Path):
        return read_graph(load_config(None, overrides, source).data)
    return read_graph(load_config(None, overrides).data, {"train": source})


def named(graph, split="train"):
    return list(zip(*(names.to_pylist() for names in graph.names_of(graph.splits[split])), strict=True))


def read(source, *overrides):
    return named(reading(source, *overrides).graph)


def saved(content, name="edges.txt"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content, encoding="utf-8")
    return name
