"""From the columns of a table of edges to triples of names, with their weights, and without the false rows."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.console import log
from kgtrain.data.formats.columns import choose_columns, time_column, unused_types
from kgtrain.data.formats.layouts import (
    DIRECTIONS,
    NEGATIONS,
    TYPED_NAMES,
    id_space,
    is_negation,
    is_output_header,
    known_roles,
    normalized,
    typed_names,
)
from kgtrain.data.formats.report import FileReport
from kgtrain.data.formats.table import ColumnBatch, ColumnBatches, ColumnSelection, TableHeader, repeated
from kgtrain.data.formats.times import TimeColumn
from kgtrain.errors import InputError
from kgtrain.kg.graph import names_array

LARGEST_WEIGHT = 1e9


class TruthValues(NamedTuple):
    """The values, in lower case, that mark a row as true or as false."""

    true: frozenset[str]
    false: frozenset[str]


_YES = frozenset({"1", "+1", "1.0", "true", "t", "yes", "y", "positive"})
_NO = frozenset({"0", "0.0", "-1", "-1.0", "false", "f", "no", "n", "negative"})
_NOTHING = frozenset({"", "na", "nan", "none", "null", "\\n"})
_TRUTH = TruthValues(_YES, _NO)
_NEGATION = TruthValues(_NO | _NOTHING, _YES | {"not"})
# A 0 in a column without a name may as well be a time or a count.
_SIGNS = TruthValues(frozenset({"1", "+1", "1.0", "true"}), frozenset({"-1", "-1.0", "false"}))

_TRUTH_NAMES = ("truth", "istrue", "ispositive", "label", "labelfloat")


class EndDetails(NamedTuple):
    """What a file of edges says about the entity at one end of each."""

    types: pa.LargeStringArray | None = None
    labels: pa.LargeStringArray | None = None
    are_types_kept: bool = True  # Otherwise they only serve to refuse an id that has two types.


class NamedTriples(NamedTuple):
    heads: pa.LargeStringArray
    relations: pa.LargeStringArray
    tails: pa.LargeStringArray
    weights: np.ndarray | None = None  # (n,) float32
    others: pa.Table | None = None  # the input's other columns, where they were asked for
    details: tuple[EndDetails, EndDetails] = EndDetails(), EndDetails()  # of the heads and of the tails
    times: TimeColumn | None = None  # as they are written

    @classmethod
    def of(cls, triples: Sequence[Sequence[str]]) -> "NamedTriples":
        heads, relations, tails = (names_array([triple[column] for triple in triples]) for column in range(3))
        return cls(heads, relations, tails)

    def with_others(self, columns: Sequence[tuple[str, pa.Array]] = ()) -> "NamedTriples":
        # The heads give the table its length, even if it is left with no column.
        names, arrays = zip(("", self.heads), *columns, strict=True)
        return self._replace(others=pa.table(list(arrays), names=list(names)).remove_column(0))


TripleBatches = Iterator[NamedTriples]


class ReadOptions(NamedTuple):
    needs_weight: bool = False  # A weight column that the settings name must be there.
    keeps_others: bool = False  # Every row and every column is wanted.
    wants_false: bool = False  # Where rows are marked, the false ones are wanted and not the true ones.


class EdgeReader:
    """Chooses the columns of a table of edges, and then turns its batches into triples."""

    may_have_bare_header = False

    def __init__(self, config: DataConfig, report: FileReport, options: ReadOptions) -> None:
        self._config, self._report, self._needs_weight = config, report, options.needs_weight
        self.keeps_others, self._wants_false = options.keeps_others, options.wants_false
        self.least_fields = 2 if config.relation else 3
        is_listed = len(config.columns) == self.least_fields
        self.named_columns: Sequence[str] = [name for name in config.columns if is_listed and not name.isdecimal()]
        if not self.named_columns and (time := config.time_column) and not time.isdecimal():
            self.named_columns = [time]
        self._truth: _TruthFilter | None = None

    def known_roles(self, fields: Sequence[str]) -> int:
        return known_roles(fields)

    def choose(self, header: TableHeader) -> ColumnSelection:
        config, truth = self._config, _given_truth(self._config, header)
        time = time_column(config, header)
        columns = choose_columns(config, header, [truth and truth.position, time], needs_weight=self._needs_weight)
        self._time = None if time in columns.triple.values() else time
        self._header, self._columns = header, columns
        self._unused_types = unused_types(config, header, columns)
        if config.truth is None and not self.keeps_others:
            truth = self._detected_truth()
        if truth and not (self._truth and self._truth.column == truth):
            self._truth = _TruthFilter(truth, header)
        self._report.detected.setdefault("layout", columns.layout)
        if columns.relation:
            self._report.detected["relation"] = columns.relation

        optional = {"weight": columns.weight, "time": self._time, "truth": truth.position if truth else None}
        optional |= {**columns.details, **self._unused_types}
        self._others = [column for column in range(header.width) if column not in columns.triple.values()]
        if not config.columns:
            self._others = [column for column in self._others if column in header.used]
        return ColumnSelection(
            columns.triple | (self._type_columns() if columns.ids_are_per_type else {}),
            {role: column for role, column in optional.items() if column is not None},
            self._others if self.keeps_others else (),
            is_given=bool(config.columns),
            is_ragged=bool(config.columns) and all(map(str.isdecimal, config.columns)) and not header.names,
        )

    def _type_columns(self) -> dict[str, int]:
        return {role: column for role, column in self._columns.details.items() if role.endswith("_type")}

    def _detected_truth(self) -> "_TruthColumn | None":
        header, columns = self._header, self._columns
        truth = _well_known_truth(header, [*columns.triple.values(), columns.weight, self._time])
        if truth and is_output_header(header.names):
            name = header.name(truth.position)
            log.warning("%s: all scored rows count as true, unless you set data.truth=%s.", header.where, name)
            return None
        return truth

    def triples(self, batches: ColumnBatches) -> TripleBatches:
        for batch in batches:
            self._check_directions(batch)
            if self._truth and not self.keeps_others:
                batch = self._wanted_rows(batch, self._truth)
            yield self._rows(batch)
        if self._truth and not self.keeps_others:
            self._truth.finish()
            if not self._truth.applies:
                self._report.ignore_column("truth")

    def _check_directions(self, batch: ColumnBatch) -> None:
        if "direction" in self._columns.details and not (self._config.layout or self._config.relation):
            values = batch.text(self._columns.details["direction"])
            row = pc.index(pc.is_in(pc.utf8_lower(values), names_array([*DIRECTIONS, ""])), False).as_py()
            if row >= 0:
                raise InputError(
                    f"{batch.place(row)}: {self._header.described}, as in Gephi, where the type is a direction. Here "
                    f"it is {values[row].as_py()!r:.40}, so either column may be the relation. Set data.columns."
                )

    def _wanted_rows(self, batch: ColumnBatch, truth: "_TruthFilter") -> ColumnBatch:
        if (is_false := truth.false_rows(batch)) is None or (is_kept := is_false == self._wants_false).all():
            return batch
        self._report.count(f"rows marked {str(self._wants_false).lower()} left out (data.truth)", int((~is_kept).sum()))
        kept = np.flatnonzero(is_kept)
        columns = {position: values.take(kept) for position, values in batch.columns.items()}
        return ColumnBatch(columns, lambda row: batch.place(int(kept[row])))

    def _rows(self, batch: ColumnBatch) -> NamedTriples:
        columns = self._columns
        heads, head_details = self._names_and_details(batch, "head")
        tails, tail_details = self._names_and_details(batch, "tail")
        if columns.relation:
            relations = repeated(columns.relation, len(heads))
        else:
            relations = batch.columns[columns.triple["relation"]]
        weights = None if columns.weight is None else _read_weights(batch, columns.weight)
        times = None if self._time is None else TimeColumn(batch, self._time)
        rows = NamedTriples(heads, relations, tails, weights, details=(head_details, tail_details), times=times)
        if not self.keeps_others:
            return rows
        return rows.with_others([(self._header.name(column), batch.columns[column]) for column in self._others])

    def _names_and_details(self, batch: ColumnBatch, end: str) -> tuple[pa.LargeStringArray, EndDetails]:
        """The names of the heads or of the tails, and what else the row says about them."""
        columns, type_role, label_role = self._columns, f"{end}_type", f"{end}_label"
        names, types = batch.columns[columns.triple[end]], None
        if type_role in columns.details:
            types = batch.text(columns.details[type_role])
        elif columns.ids_are_per_type and (space := id_space(self._header.name(columns.triple[end]))):
            types = repeated(space, len(names))
        if columns.ids_are_per_type and types is not None:
            written, names = names, typed_names(types, names)
            if not names.equals(written):
                self._report.detected["names"] = TYPED_NAMES
        labels = batch.text(columns.details[label_role]) if label_role in columns.details else None
        if type_role in self._unused_types:
            return names, EndDetails(batch.text(self._unused_types[type_role]), labels, are_types_kept=False)
        return names, EndDetails(types, labels)


class _TruthColumn(NamedTuple):
    position: int
    marks: TruthValues
    is_certain: bool  # Otherwise it counts only while it holds nothing but marks.


def _given_truth(config: DataConfig, header: TableHeader) -> _TruthColumn | None:
    """The column that data.truth names. A file may lack it, as when only the test triples are marked."""
    if not is_truth_given(config) or (position := header.position(str(config.truth))) is None:
        return None
    return _TruthColumn(position, _NEGATION if is_negation(header.name(position)) else _TRUTH, True)


def is_truth_given(config: DataConfig) -> bool:
    return config.truth is not None and config.truth.lower() != "none"


def _well_known_truth(header: TableHeader, taken: Collection[int | None]) -> _TruthColumn | None:
    """A column named `negated` or the like. Without a header, the one column that follows the triple."""
    free = [column for column in header.used if column not in taken]
    if not header.names:
        return _TruthColumn(free[0], _SIGNS, False) if free == [header.width - 1] else None
    for names, marks, is_certain in ((NEGATIONS, _NEGATION, True), (_TRUTH_NAMES, _TRUTH, False)):
        by_name = {normalized(header.name(column)): column for column in free}
        if found := [by_name[name] for name in names if name in by_name]:
            return _TruthColumn(found[0], marks, is_certain)
    return None


class _TruthFilter:
    """Finds the false rows, batch by batch. A column that is not certain to hold marks can turn out not to."""

    def __init__(self, column: _TruthColumn, header: TableHeader) -> None:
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

    def false_rows(self, batch: ColumnBatch) -> np.ndarray | None:
        """(n,) bool, or None if the column has turned out to be something else."""
        if not (self.applies or self._could_be_marks()):
            return None
        if pa.types.is_nested(kind := batch.columns[self.column.position].type) and not self.column.is_certain:
            self._seen.add(str(kind))  # A list of labels is no mark.
            return None
        values = pc.utf8_lower(batch.text(self.column.position))
        self._seen.update(pc.unique(values)[:100].to_pylist())
        if self.applies:
            is_false = pc.is_in(values, names_array(list(self.column.marks.false))).to_numpy(zero_copy_only=False)
            self._has_dropped |= bool(is_false.any())
            return is_false
        if not (self.column.is_certain or self._has_dropped):
            return None
        row = pc.index(pc.is_in(values, names_array(list(self._known))), False).as_py()
        raise InputError(
            f"{batch.place(row)}: column {self._setting} should mark the row as true or false, and holds "
            f"{batch.text(self.column.position)[row].as_py()!r:.40}. Correct it, or set data.truth=none."
        )

    def finish(self) -> None:
        """Refuse a column that was not applied, but holds only such values as 0 and 1."""
        if not self.applies and self._could_be_marks() and self._seen & _YES and self._seen & _NO:
            raise InputError(
                f"{self._header.where}: column {self._setting} holds only {', '.join(map(repr, sorted(self._seen)))}, "
                f"so it may mark rows as true or false. Set data.truth={self._setting} if it does, or data.truth=none."
            )

    def _could_be_marks(self) -> bool:
        return self._seen <= _YES | _NO | {""}


def _read_weights(batch: ColumnBatch, position: int) -> np.ndarray:
    """(n,) float32"""
    values = batch.columns[position]
    is_numeric = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
    try:
        numbers = (values if is_numeric else batch.text(position)).cast(pa.float32(), safe=False)
    except pa.ArrowInvalid:
        pass
    else:
        weights = numbers.to_numpy(zero_copy_only=False)
        if ((weights >= 0) & (weights <= LARGEST_WEIGHT)).all():
            return weights
    has_commas = pc.any(pc.match_substring(texts := batch.text(position), ",")).as_py()
    parsed = (_parse_weight(text, batch.place(row), has_commas) for row, text in enumerate(texts.to_pylist()))
    return np.fromiter(parsed, np.float32)


def _parse_weight(text: str, where: str, has_commas: bool) -> float:
    """A decimal comma is accepted where it cannot be a thousands separator. Beside one, the same goes for a point."""
    if has_commas and (parts := re.fullmatch(r"([1-9]\d{0,2})[,.](\d{3})", text)):
        raise InputError(
            f"{where}: the weight {text!r} could be {parts[1]}.{parts[2]} or {parts[1]}{parts[2]}. "
            "Write weights with a decimal point, or set data.weight=none."
        )
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value <= LARGEST_WEIGHT:
        raise InputError(
            f"{where}: the weight {text!r:.40} is not a number from 0 to {LARGEST_WEIGHT:.0e}. "
            "Correct it, or set data.weight to another column or to none."
        )
    return value
