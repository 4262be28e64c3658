"""From the columns of any table, in a file or in memory, to triples of names."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import DataConfig
from kgtrain.console import log
from kgtrain.data.formats import column_names
from kgtrain.data.formats.columns import choose_columns, unused_types
from kgtrain.data.formats.layouts import DIRECTIONS, EDGE_LAYOUTS, TYPED_NAMES, id_space, matches, typed_names
from kgtrain.data.formats.own_output import is_own_header
from kgtrain.data.formats.pieces import Header, Piece, Pieces, Selection
from kgtrain.data.formats.rows import Batches, Details, FileReport, NamedRows, repeated
from kgtrain.data.formats.truth import TruthColumn, TruthFilter, given_truth, known_truth
from kgtrain.data.formats.weights import read_weights
from kgtrain.errors import InputError
from kgtrain.kg.graph import names_array


class Purpose(NamedTuple):
    needs_weight: bool = False  # A weight column that the settings name must be there.
    keeps_others: bool = False  # Every row and every column is wanted.
    wants_false: bool = False  # Where rows are marked, the false ones are wanted and not the true ones.


class RowMaker:
    """The `Chooser` of triples."""

    may_have_bare_header = False

    def __init__(self, config: DataConfig, report: FileReport, purpose: Purpose) -> None:
        self._config, self._report, self._needs_weight = config, report, purpose.needs_weight
        self.keeps_others, self._wants_false = purpose.keeps_others, purpose.wants_false
        self.least_fields = 2 if config.relation else 3
        is_listed = len(config.columns) == self.least_fields
        self.named_columns: Sequence[str] = [name for name in config.columns if is_listed and not name.isdecimal()]
        self._truth: TruthFilter | None = None

    def known_roles(self, fields: Sequence[str]) -> int:
        return 3 if matches(EDGE_LAYOUTS, fields) else column_names.known_roles(fields)

    def choose(self, header: Header) -> Selection:
        config, truth = self._config, given_truth(self._config, header)
        columns = choose_columns(config, header, truth.position if truth else None, needs_weight=self._needs_weight)
        self._header, self._columns = header, columns
        self._unused_types = unused_types(config, header, columns)
        if config.truth is None and not self.keeps_others:
            truth = self._known_truth()
        if truth and not (self._truth and self._truth.column == truth):
            self._truth = TruthFilter(truth, header)
        self._report.detected.setdefault("layout", columns.layout)
        if config.relation:
            self._report.detected["relation"] = config.relation

        optional = {"weight": columns.weight, "truth": truth.position if truth else None}
        optional |= {**columns.details, **self._unused_types}
        self._others = [column for column in range(header.width) if column not in columns.triple.values()]
        if not config.columns:
            self._others = [column for column in self._others if column in header.used]
        return Selection(
            columns.triple | (self._type_columns() if columns.ids_are_per_type else {}),
            {role: column for role, column in optional.items() if column is not None},
            self._others if self.keeps_others else (),
            is_given=bool(config.columns),
            is_ragged=bool(config.columns) and all(map(str.isdecimal, config.columns)) and not header.names,
        )

    def _type_columns(self) -> dict[str, int]:
        return {role: column for role, column in self._columns.details.items() if role.endswith("_type")}

    def _known_truth(self) -> TruthColumn | None:
        header, columns = self._header, self._columns
        truth = known_truth(header, [*columns.triple.values(), columns.weight])
        if truth and is_own_header(header.names):
            name = header.name(truth.position)
            log.warning("%s: all scored rows count as true, unless you set data.truth=%s.", header.where, name)
            return None
        return truth

    def batches(self, pieces: Pieces) -> Batches:
        for piece in pieces:
            self._check_directions(piece)
            if self._truth and not self.keeps_others:
                piece = self._wanted_rows(piece, self._truth)
            yield self._rows(piece)
        if self._truth and not self.keeps_others:
            self._truth.finish()
            if not self._truth.applies:
                self._report.ignore_column("truth")

    def _check_directions(self, piece: Piece) -> None:
        if "direction" in self._columns.details and not (self._config.layout or self._config.relation):
            values = piece.text(self._columns.details["direction"])
            row = pc.index(pc.is_in(pc.utf8_lower(values), names_array([*DIRECTIONS, ""])), False).as_py()
            if row >= 0:
                raise InputError(
                    f"{piece.place(row)}: {self._header.described}, as in Gephi, where the type is a direction. Here "
                    f"it is {values[row].as_py()!r:.40}, so either column may be the relation. Set data.columns."
                )

    def _wanted_rows(self, piece: Piece, truth: TruthFilter) -> Piece:
        if (is_false := truth.false_rows(piece)) is None or (is_kept := is_false == self._wants_false).all():
            return piece
        self._report.count(
            f"rows marked {str(not self._wants_false).lower()} left out (data.truth)", int((~is_kept).sum())
        )
        kept = np.flatnonzero(is_kept)
        columns = {position: values.take(kept) for position, values in piece.columns.items()}
        return Piece(columns, lambda row: piece.place(int(kept[row])))

    def _rows(self, piece: Piece) -> NamedRows:
        columns = self._columns
        (heads, head_details), (tails, tail_details) = self._end(piece, "head"), self._end(piece, "tail")
        if self._config.relation:
            relations = repeated(self._config.relation, len(heads))
        else:
            relations = piece.columns[columns.triple["relation"]]
        weights = None if columns.weight is None else read_weights(piece, columns.weight)
        rows = NamedRows(heads, relations, tails, weights, details=(head_details, tail_details))
        if not self.keeps_others:
            return rows
        return rows.with_others([(self._header.name(column), piece.columns[column]) for column in self._others])

    def _end(self, piece: Piece, end: str) -> tuple[pa.LargeStringArray, Details]:
        """The names of the heads or of the tails, and what else the row says about them."""
        columns, type_role, label_role = self._columns, f"{end}_type", f"{end}_label"
        names, types = piece.columns[columns.triple[end]], None
        if type_role in columns.details:
            types = piece.text(columns.details[type_role])
        elif columns.ids_are_per_type and (space := id_space(self._header.name(columns.triple[end]))):
            types = repeated(space, len(names))
        if columns.ids_are_per_type and types is not None:
            written, names = names, typed_names(types, names)
            if not names.equals(written):
                self._report.detected["names"] = TYPED_NAMES
        labels = piece.text(columns.details[label_role]) if label_role in columns.details else None
        if type_role in self._unused_types:
            return names, Details(piece.text(self._unused_types[type_role]), labels, are_types_kept=False)
        return names, Details(types, labels)
