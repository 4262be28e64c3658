"""What a table's reader, which knows how columns are stored, exchanges with a chooser, which knows what they mean."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.errors import InputError, suggestion


class TableHeader(NamedTuple):
    names: Sequence[str]  # none, for a file without a header
    used: Sequence[int]  # the positions, from 0, of the columns that hold anything
    where: str
    hint: str = ""  # a sentence for a refusal, on what else the file may be

    @classmethod
    def of(cls, names: Sequence[str], where: object) -> "TableHeader":
        return cls(names, range(len(names)), str(where))

    @property
    def width(self) -> int:
        return max([len(self.names), *(column + 1 for column in self.used)])

    @property
    def described(self) -> str:
        if self.names:
            return f"the header is {', '.join(self.names):.200}"
        return f"there are {len(self.used)} columns and no header"

    def name(self, position: int) -> str:
        is_named = position < len(self.names) and self.names[position]
        return self.names[position] if is_named else f"column_{position + 1}"

    def position(self, column: str) -> int | None:
        """The position of a column that a setting gives by its name, or by its number from 1."""
        for names, wanted in ((self.names, column), ([name.lower() for name in self.names], column.lower())):
            if names.count(wanted) == 1:
                return names.index(wanted)
        if column.isdecimal() and 1 <= int(column) <= self.width:
            return int(column) - 1
        return None

    def find(self, column: str, key: str) -> int:
        """Like `position`, for a column that must be there. `key` is the setting."""
        if (position := self.position(column)) is not None:
            return position
        asked = f"{self.where}: {key} asks for"
        if column.isdecimal():
            raise InputError(f"{asked} column {column}, but the columns count from 1 to {self.width}.")
        found = "There is no header."
        if self.names:
            found = f"The header is {', '.join(self.names):.200}.{suggestion(column, self.names)}"
        raise InputError(f"{asked} the column {column!r}, which is not there exactly once. {found}")


class ColumnSelection(NamedTuple):
    required: dict[str, int]  # by role, the columns that every row must fill
    optional: dict[str, int]
    carried: Sequence[int] = ()  # other columns, which are passed on unchanged
    is_given: bool = False  # The user chose the columns, so the others may be empty or filled.
    is_ragged: bool = False  # A row may go on after the last column.

    @property
    def positions(self) -> list[int]:
        return sorted({*self.required.values(), *self.optional.values(), *self.carried})


class ColumnBatch(NamedTuple):
    """Some rows of the selected columns. The required ones are large_string, and have no gaps."""

    columns: dict[int, pa.Array]  # by position
    place: Callable[[int], str]  # the file and line of a row of the batch, for a message

    def text(self, position: int) -> pa.LargeStringArray:
        """A column as text, which is empty where it has no value."""
        values = self.columns[position]
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values)
        try:
            texts = values.cast(pa.large_string())
        except pa.ArrowException:
            raise InputError(
                f"{self.place(0)}: column {position + 1} holds {values.type}, where text or numbers are expected. "
                "Choose another column."
            ) from None
        return texts.fill_null("") if texts.null_count else texts


ColumnBatches = Iterator[ColumnBatch]


class ColumnChooser(Protocol):
    """Decides which columns of a table are read: `EdgeReader` for triples, and `_NodeChooser` for a node table."""

    least_fields: int  # the fewest fields that a row can have
    named_columns: Sequence[str]  # the header names that the settings refer to
    keeps_others: bool  # EdgeColumns without a role are read too.
    may_have_bare_header: bool  # A TSV whose rows are all in quotes is unquoted even if its header has none.

    def known_roles(self, fields: Sequence[str]) -> int:
        """For how many roles these fields are well-known column names. A row with two or more is a header."""

    def choose(self, header: TableHeader) -> ColumnSelection:
        """Called before the first batch, and again if more columns turn up."""


def joined(*parts: pa.LargeStringArray | str) -> pa.LargeStringArray:
    """TextRow by row, the parts one after another."""
    texts = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*texts)


def repeated(text: str, count: int) -> pa.LargeStringArray:
    return pa.repeat(pa.scalar(text, pa.large_string()), count)
