"""Leaving out the rows that a file marks as false or negated."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.data.formats.column_names import NEGATIONS, is_negation, plain
from kgtrain.data.formats.pieces import Header, Piece
from kgtrain.errors import InputError
from kgtrain.kg.graph import names_array


class Marks(NamedTuple):
    """In lower case."""

    true: frozenset[str]
    false: frozenset[str]


_YES = frozenset({"1", "+1", "1.0", "true", "t", "yes", "y", "positive"})
_NO = frozenset({"0", "0.0", "-1", "-1.0", "false", "f", "no", "n", "negative"})
_NOTHING = frozenset({"", "na", "nan", "none", "null", "\\n"})
_TRUTH = Marks(_YES, _NO)
_NEGATION = Marks(_NO | _NOTHING, _YES | {"not"})
# A 0 in a column without a name may as well be a time or a count.
_SIGNS = Marks(frozenset({"1", "+1", "1.0", "true"}), frozenset({"-1", "-1.0", "false"}))

_TRUTH_NAMES = ("truth", "istrue", "ispositive", "label", "labelfloat")


class TruthColumn(NamedTuple):
    position: int
    marks: Marks
    is_certain: bool  # Otherwise it counts only while it holds nothing but marks.


def given_truth(config: DataConfig, header: Header) -> TruthColumn | None:
    """A file may lack it: a benchmark marks its test triples, and not those for training."""
    if not names_truth(config) or (position := header.position(str(config.truth))) is None:
        return None
    return TruthColumn(position, _NEGATION if is_negation(header.name(position)) else _TRUTH, True)


def names_truth(config: DataConfig) -> bool:
    return config.truth is not None and config.truth.lower() != "none"


def known_truth(header: Header, taken: Collection[int | None]) -> TruthColumn | None:
    """By its name, or as the one column that follows the triple in a file without a header."""
    free = [column for column in header.used if column not in taken]
    if not header.names:
        return TruthColumn(free[0], _SIGNS, False) if free == [header.width - 1] else None
    for names, marks, is_certain in ((NEGATIONS, _NEGATION, True), (_TRUTH_NAMES, _TRUTH, False)):
        by_name = {plain(header.name(column)): column for column in free}
        if found := [by_name[name] for name in names if name in by_name]:
            return TruthColumn(found[0], marks, is_certain)
    return None


class TruthFilter:
    def __init__(self, column: TruthColumn, header: Header) -> None:
        self.column, self._header = column, header
        self._known = column.marks.true | column.marks.false
        self._seen: set[str] = set()
        self._has_dropped = False
        position = column.position
        self._setting = header.name(position) if header.names else str(position + 1)

    @property
    def applies(self) -> bool:
        """Whether the column has held nothing but marks."""
        return self._seen <= self._known

    def false_rows(self, piece: Piece) -> np.ndarray | None:
        """(n,) bool, or None if the column has turned out to be something else."""
        if not (self.applies or self._could_be_marks()):
            return None
        if pa.types.is_nested(kind := piece.columns[self.column.position].type) and not self.column.is_certain:
            self._seen.add(str(kind))  # A list of labels is no mark.
            return None
        values = pc.utf8_lower(piece.text(self.column.position))
        self._seen.update(pc.unique(values)[:100].to_pylist())
        if self.applies:
            is_false = pc.is_in(values, names_array(list(self.column.marks.false))).to_numpy(zero_copy_only=False)
            self._has_dropped |= bool(is_false.any())
            return is_false
        if not (self.column.is_certain or self._has_dropped):
            return None
        row = pc.index(pc.is_in(values, names_array(list(self._known))), False).as_py()
        raise InputError(
            f"{piece.place(row)}: column {self._setting} should mark the row as true or false, and holds "
            f"{piece.text(self.column.position)[row].as_py()!r:.40}. Correct it, or set data.truth=none."
        )

    def finish(self) -> None:
        if not self.applies and self._could_be_marks() and self._seen & _YES and self._seen & _NO:
            raise InputError(
                f"{self._header.where}: column {self._setting} holds only {', '.join(map(repr, sorted(self._seen)))}, "
                f"so it may mark rows as true or false. Set data.truth={self._setting} if it does, or data.truth=none."
            )

    def _could_be_marks(self) -> bool:
        return self._seen <= _YES | _NO | {""}
