"""The folders of OGB's knowledge graphs, ogbl-biokg and ogbl-wikikg2, as they are downloaded.

Their splits are pickles. torch reads those with an allow-list of NumPy's arrays, and so runs no code of theirs.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from kgtrain.data.entity_details import EntityDetails
from kgtrain.data.formats.layouts import TYPE_MARK
from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.table import joined
from kgtrain.data.numbering import Numbered
from kgtrain.errors import InputError
from kgtrain.kg.graph import SPLITS, EntityTypes, GivenLists, find_ids, names_array, no_triples

_ALL_SPLITS = "split_dict.pt"
_NAMES_OF_A_TYPE = "_entidx2name.csv.gz"
_AGAIN = "Download the folder again."


class _Names(NamedTuple):
    entities: pa.LargeStringArray
    relations: pa.LargeStringArray
    types: list[str]  # none where ids count over all entities
    starts: np.ndarray  # (types + 1,) the first entity of each type; or 0 and the number of entities


def split_folder(folder: Path) -> Path | None:
    """Such as `split/random`, if this is one of OGB's folders."""
    found = sorted({file.parent for name in (_ALL_SPLITS, "train.pt") for file in folder.glob(f"split/*/{name}")})
    if len(found) > 1:
        raise InputError(f"{folder} has both the splits {found[0].name} and {found[1].name}. Move one away.")
    return found[0] if found else None


def read_ogb(splits_folder: Path, *, holds_out: bool) -> Numbered:
    """Without `holds_out`, all triples are training triples."""
    together = _unpickled(splits_folder / _ALL_SPLITS) if (splits_folder / _ALL_SPLITS).exists() else None
    splits, reports, lists, names = {}, {}, {}, None
    for split in SPLITS:
        path = splits_folder / (f"{split}.pt" if together is None else _ALL_SPLITS)
        fields = _unpickled(path) if together is None else together.pop(split, None)
        if not (isinstance(fields, dict) and {"head", "relation", "tail"} <= fields.keys()):
            raise InputError(
                f"{path} has no heads, relations and tails of {split} triples. Of OGB's folders, kgtrain reads the "
                "knowledge graphs: ogbl-biokg and ogbl-wikikg2."
            )
        names = names or _names(splits_folder.parents[1] / "mapping")
        part = _Split(path, fields, names)
        splits[split] = np.stack([part.entities("head"), part.relations(), part.entities("tail")], axis=1)
        reports[split] = [FileReport(path, len(splits[split]), {"format": "ogb"})]
        for side in ("tail", "head"):
            if holds_out and split != "train" and f"{side}_neg" in fields:
                lists[f"{split}_{side}"] = GivenLists.of(part.entities(side, "_neg"))
    assert names is not None
    if not holds_out:
        splits = {"train": np.concatenate(list(splits.values())), "valid": no_triples(), "test": no_triples()}
    of_each = np.arange(len(names.starts) - 1, dtype=np.int32).repeat(np.diff(names.starts))
    details = EntityDetails(EntityTypes(names.types, of_each) if names.types else None)
    return Numbered(splits, None, (names.entities, names.relations), details, reports, None, None, lists)


class _Split:
    """It takes each field out as it is read, since the negatives of a split can fill gigabytes."""

    def __init__(self, path: Path, fields: dict[str, Any], names: _Names) -> None:
        self._path, self._fields, self._names, self._triples = path, fields, names, np.size(fields["relation"])

    def relations(self) -> np.ndarray:
        return self._ids("relation", np.array([len(self._names.relations)]))

    def entities(self, side: str, suffix: str = "") -> np.ndarray:
        """(n,) or, of negatives, (n, k). Where ids count in each type, a negative has its answer's."""
        types, starts = self._types(side), self._names.starts
        ids = self._ids(side + suffix, np.diff(starts)[types])
        np.add(ids.T, starts[types].astype(np.int32), out=ids.T)
        return ids

    def _types(self, side: str) -> np.ndarray:
        if not self._names.types:
            return np.zeros(1, np.int64)
        try:
            written = names_array(self._fields.get(f"{side}_type", []))
        except (pa.ArrowException, TypeError):
            written = names_array([])
        types = find_ids(written, names_array(self._names.types))
        if len(types) != self._triples or (types < 0).any():
            raise InputError(f"{self._path}: {side}_type must give each triple a type that mapping/ has. {_AGAIN}")
        return types

    def _ids(self, field: str, counts: np.ndarray) -> np.ndarray:
        """`counts` says how many names there are: for all rows, or for each."""
        ids = np.asarray(self._fields.pop(field))
        if ids.dtype.kind not in "iu" or ids.ndim != 1 + field.endswith("_neg") or len(ids) != self._triples:
            raise InputError(f"{self._path}: {field} must hold integers, in one row for each triple. {_AGAIN}")
        if ids.size and (ids.min() < 0 or (counts <= ids.T).any()):
            raise InputError(f"{self._path}: {field} holds an id that mapping/ has no name for. {_AGAIN}")
        return ids.astype(np.int32)


def _unpickled(path: Path) -> dict[str, Any]:
    import torch  # Other inputs are read without it.

    rebuilders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.int64(0).__reduce__()[0]}
    # NumPy 1 wrote the first of these modules' names, and NumPy 2 writes the second.
    modules = "numpy.core.multiarray", "numpy._core.multiarray"
    allowed: list[Any] = [(each, f"{module}.{name}") for name, each in rebuilders.items() for module in modules]
    allowed += [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "bhilqBHILQfdU"}]
    try:
        with torch.serialization.safe_globals(allowed):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        cause = next((line.strip() for line in str(error).splitlines() if "error:" in line), str(error))
        raise InputError(
            f"cannot read {path} as plain arrays, and kgtrain runs no code from a pickle: "
            f"{cause.split('. ')[0]:.200}. {_AGAIN}"
        ) from None
    return dict(content) if isinstance(content, Mapping) else {}


def _names(folder: Path) -> _Names:
    if not (typed := sorted(folder.glob(f"*{_NAMES_OF_A_TYPE}"))):
        entities, relations = (_read_names(folder / f"{name}.csv.gz") for name in ("nodeidx2entityid", "reltype2relid"))
        return _Names(entities, relations, [], np.array([0, len(entities)]))
    types = [path.name.removesuffix(_NAMES_OF_A_TYPE) for path in typed]
    of_types = [joined(kind, TYPE_MARK, _read_names(path)) for kind, path in zip(types, typed, strict=True)]
    starts = np.cumsum([0, *map(len, of_types)])
    return _Names(pa.concat_arrays(of_types), _read_names(folder / "relidx2relname.csv.gz"), types, starts)


def _read_names(path: Path) -> pa.LargeStringArray:
    """In the order of their ids, from a file with a header and then an id and a name on each line."""
    columns = csv.ConvertOptions(column_types={"f0": pa.int64(), "f1": pa.large_string()}, include_columns=["f0", "f1"])
    try:
        table = csv.read_csv(path, csv.ReadOptions(skip_rows=1, autogenerate_column_names=True), None, columns)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read the names in {path}: {error!s:.200}. {_AGAIN}") from None
    ids, names = (column.combine_chunks() for column in table.sort_by("f0").columns)
    if not ids.equals(pa.array(np.arange(len(ids)))) or pc.count_distinct(names).as_py() < len(names):
        raise InputError(f"{path} must give each id from 0 on a name of its own. {_AGAIN}")
    return names
