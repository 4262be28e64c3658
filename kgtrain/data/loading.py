"""Tab-separated files of triples, read into a `Graph`."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from kgtrain.config import DataConfig
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.errors import InputError


def load_graph(config: DataConfig, seed: int) -> Graph:
    if config.path:
        files = {split: sorted(Path(config.path).glob(f"{split}.*")) for split in SPLITS}
    else:
        files = {split: [Path(name) for name in getattr(config, split)] for split in SPLITS}
    if not files["train"]:
        raise InputError("there is no training file. Pass --data FOLDER.")
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    splits = {}
    for split, paths in files.items():
        rows = []
        for path in paths:
            for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
                if not line:
                    continue
                if len(fields := line.split("\t")) != 3:
                    raise InputError(f"{path}, line {number}: expected three fields separated by tabs.")
                tables = entities, relations, entities
                rows.append([ids.setdefault(name, len(ids)) for ids, name in zip(tables, fields, strict=True)])
        splits[split] = np.array(rows, np.int32).reshape(-1, 3)
    return Graph(pa.array(list(entities), pa.large_string()), pa.array(list(relations), pa.large_string()), **splits)
