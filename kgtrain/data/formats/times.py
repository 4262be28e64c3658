"""From the column of times to numbers or dates. All the input together decides whether the day comes first."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.formats.table import ColumnBatch
from kgtrain.errors import InputError
from kgtrain.kg.graph import DATES, names_array, no_times

_ORDERS = {"dmy": "day first", "mdy": "month first"}
_BLANKS = names_array(["", "na", "n/a", "nan", "nat", "none", "null", "\\n"])
_NUMBER = r"^[-+]?(\d{1,30}(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?$"
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, 9)}
_CLOCK = (
    r"(?:(?:t|,? +(?:at )?)(?P<hour>\d\d?):?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"[ \x{a0}\x{202f}]*(?:(?P<half>[ap])\.?m\.?)? *(?:z|utc|gmt)? *"
    r"(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?(?: utc)?)?$"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_YEAR, _DAY = r"(?P<year>\d{4}|\d\d)", r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
# In this one, the groups are named for the order day, month, year.
_EITHER_ORDER = rf"^(?P<day>\d\d?)[-/.] ?(?P<month>\d\d?)[-/.] ?{_YEAR}{_CLOCK}"
_SPELLINGS = (
    rf"^(?P<year>\d{{4}})[-/.](?P<month>\d\d?)(?:[-/.](?P<day>\d\d?))?{_CLOCK}",
    _EITHER_ORDER,
    r"^(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)" + _CLOCK,
    rf"^{_WEEKDAY}{_DAY}[- /](?P<month>[a-z]{{3,9}})\.?,?[- /]{_YEAR}{_CLOCK}",
    rf"^{_WEEKDAY}(?P<month>[a-z]{{3,9}})\.? +{_DAY},? {_YEAR}{_CLOCK}",
)
_FIRST_SHORT_YEAR = 69  # POSIX reads the years from 69 to 99 as those of the 1900s.


class TimeColumn(NamedTuple):
    batch: ColumnBatch
    position: int

    def quoted(self, row: int) -> str:
        """Where a row stands, and what it holds."""
        return f"{self.batch.place(row)}: {self.batch.text(self.position)[row].as_py()!r:.40}"


class TimeReader:
    """Collects the times of all the input's rows. They come out as float64 or as `DATES`, with NaN or NaT for none."""

    def __init__(self, order: str | None) -> None:
        # For each order that all dates so far fit: each batch's times, or its length if it has none.
        self._readings: dict[str, list[np.ndarray | int]] = {each: [] for each in ([order] if order else _ORDERS)}
        self._misfits = {each: f"data.date_order is {order}" for each in _ORDERS if each not in self._readings}
        self._ambiguous: str | None = None  # the first date that the two orders read differently
        self._examples: dict[np.dtype, str] = {}  # the first number, and the first date

    def add(self, column: TimeColumn | None, rows: int) -> None:
        """The next rows. A file may lack the column."""
        by_order = None if column is None else self._read(column)
        for order, batches in self._readings.items():
            batches.append(rows if by_order is None else by_order[order])

    @property
    def detected_order(self) -> str | None:
        """The order that some date has ruled in."""
        return next(iter(self._readings)) if self._misfits else None

    def times(self) -> np.ndarray | None:
        """(rows,) or None if no row has a time."""
        if len(self._readings) > 1 and self._ambiguous:
            raise InputError(
                f"{self._ambiguous} could have the day or the month first, and no other date tells which. "
                "Set data.date_order=dmy or data.date_order=mdy."
            )
        if not self._examples:
            return None
        kind, batches = next(iter(self._examples)), next(iter(self._readings.values()))
        return np.concatenate([no_times(each, kind) if isinstance(each, int) else each for each in batches])

    def _read(self, column: TimeColumn) -> dict[str, np.ndarray] | None:
        values = column.batch.columns[column.position]
        if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
            times = values.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False)
            is_filled, by_order = ~np.isnat(times), dict.fromkeys(self._readings, times)
        else:
            encoded = column.batch.text(column.position).dictionary_encode()
            texts, rows = pc.utf8_lower(pc.utf8_trim_whitespace(encoded.dictionary)), encoded.indices.to_numpy()
            is_filled = ~_mask(pc.is_in(texts, _BLANKS))[rows]
            by_order = self._parsed(texts, rows, is_filled, column.quoted)
        if not is_filled.any():
            return None
        self._note_kind(next(iter(by_order.values())).dtype, column.quoted(int(is_filled.argmax())))
        return by_order

    def _parsed(
        self, texts: pa.Array, rows: np.ndarray, is_filled: np.ndarray, quoted: Callable[[int], str]
    ) -> dict[str, np.ndarray]:
        """`texts` are distinct, and `rows` has the position of each row's among them."""
        is_number = _mask(pc.match_substring_regex(texts, _NUMBER))
        if is_number[rows[is_filled]].all():
            numbers = pc.if_else(is_number, texts, "nan").cast(pa.float64()).to_numpy()
            return dict.fromkeys(self._readings, numbers[rows])
        day_first, month_first = (dates[rows] for dates in _dates(texts))
        if (is_bad := is_filled & ~is_number[rows] & np.isnat(day_first) & np.isnat(month_first)).any():
            raise InputError(
                f"{quoted(int(is_bad.argmax()))} is no number, and no date that kgtrain can read. Write it like "
                "2024-01-31 or 2024-01-31 14:05:00+01:00, leave it empty, or check data.time."
            )
        if is_number.any():
            self._note_kind(np.dtype(np.float64), quoted(int(is_number[rows].argmax())))
            self._note_kind(DATES, quoted(int((is_filled & ~is_number[rows]).argmax())))
        by_order, differs = {"dmy": day_first, "mdy": month_first}, is_filled & (day_first != month_first)
        if not differs.any():
            return dict.fromkeys(self._readings, day_first)
        self._ambiguous = self._ambiguous or quoted(int(differs.argmax()))
        for order, other in zip(_ORDERS, reversed(_ORDERS), strict=True):
            if order in self._readings and (is_bad := is_filled & np.isnat(by_order[order])).any():
                self._misfits[order] = f"{quoted(int(is_bad.argmax()))} has the {_ORDERS[other]}"
                del self._readings[order]
                if not self._readings:
                    raise InputError(f"{self._misfits[order]}, but {self._misfits[other]}. Write all dates alike.")
        return by_order

    def _note_kind(self, kind: np.dtype, example: str) -> None:
        self._examples.setdefault(kind, example)
        if len(self._examples) > 1:
            number, date = self._examples[np.dtype(np.float64)], self._examples[DATES]
            raise InputError(f"{number} is a number, and {date} is a date. Write all times as one or the other.")


def _mask(array: pa.BooleanArray) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def _dates(texts: pa.Array) -> np.ndarray:
    """(2, n) of lower-case texts: with the day first and with the month first, where that is open. NaT for no date."""
    dates, left = no_times(2 * len(texts), DATES).reshape(2, -1), np.arange(len(texts))
    for spelling in _SPELLINGS:
        found = pc.extract_regex(texts.take(left), spelling)
        fits = _mask(found.is_valid())
        parts = dict(zip((field.name for field in found.type), found.filter(fits).flatten(), strict=True))
        dates[:, left[fits]] = _assembled(parts)
        if spelling == _EITHER_ORDER:
            dates[1, left[fits]] = _assembled(parts | {"day": parts["month"], "month": parts["day"]})
        left = left[~fits]
    return dates


def _assembled(parts: dict[str, pa.Array]) -> np.ndarray:
    """(n,) in UTC, from the groups of a spelling. A time without a zone is taken as it stands."""

    def number(texts: pa.Array, blank: int = 0) -> np.ndarray:
        return pc.if_else(pc.equal(texts, ""), None, texts).cast(pa.int64()).fill_null(blank).to_numpy()

    def equals(name: str, text: str) -> np.ndarray:
        return _mask(pc.equal(parts[name], text))

    names = parts["month"].dictionary_encode()
    months = [int(name) if name.isdecimal() else _MONTH_NUMBERS.get(name, 0) for name in names.dictionary.to_pylist()]
    month, day, year = np.array(months, int)[names.indices.to_numpy()], number(parts["day"], 1), number(parts["year"])
    year = year + (pc.binary_length(parts["year"]).to_numpy() == 2) * np.where(year < _FIRST_SHORT_YEAR, 2000, 1900)
    hour, minute, second = (number(parts[name]) for name in ("hour", "minute", "second"))
    has_half, start = ~equals("half", ""), ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    date = start.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    is_date = (month >= 1) & (month <= 12) & (date.astype("datetime64[M]") == start)
    is_date &= (hour <= np.where(has_half, 12, 24)) & (minute < 60) & (second <= 60)
    hour = np.where(has_half, hour % 12 + 12 * equals("half", "p"), hour)
    zone = (60 * number(parts["zone_hour"]) + number(parts["zone_minute"])) * np.where(equals("sign", "-"), -1, 1)
    fraction = number(pc.utf8_rpad(pc.utf8_slice_codeunits(parts["fraction"], 0, 6), 6, "0"))
    since_midnight = (((60 * hour + minute - zone) * 60 + second) * 10**6 + fraction).astype("timedelta64[us]")
    return np.where(is_date, date + since_midnight, np.datetime64("NaT", "us"))
