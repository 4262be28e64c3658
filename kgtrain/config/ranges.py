"""The ranges and choices that a search may be given in place of a setting's value."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kgtrain.config.schema import KEYS, Config, tagged
from kgtrain.config.tags import Tag
from kgtrain.errors import InputError

MOST_CHOICES = 100


class Range(NamedTuple):
    low: float
    high: float

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int)

    @property
    def is_logarithmic(self) -> bool:
        return 0 < 4 * self.low <= self.high


Ranges = dict[str, Range | list[Any]]


def is_searched(key: str, value: object) -> bool:
    """Whether a value is written as `low..high`, or as a list of choices."""
    is_listed = isinstance(value, list) or (isinstance(value, str) and value.startswith("[") and value.endswith("]"))
    is_range = isinstance(value, str) and ".." in value
    return key in tagged(Tag.SEARCHABLE) and (is_listed or is_range)


def parse_ranges(written: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> Ranges:
    """Each value is checked and converted as a plain value of that setting would be. A tuple counts as a range."""
    ranges: Ranges = {}
    for key, value in written.items():
        where = (origins or {}).get(key, "ranges")
        if isinstance(value, str) and is_searched(key, value):
            is_listed = value.startswith("[")
            value = value[1:-1].split(",") if is_listed else tuple(value.split(".."))
        if key in KEYS and (key not in tagged(Tag.SEARCHABLE) or key.endswith("_seconds")):
            raise InputError(f"{where}: {key} cannot be searched, because all trials share it.")
        if not isinstance(value, list | tuple) or not 1 <= len(value) <= MOST_CHOICES:
            raise InputError(f"{where}: {key} needs a range such as 0.01..1, or a list of 1 to {MOST_CHOICES} choices.")
        items = (item.strip() if isinstance(item, str) else item for item in value)
        values = [Config().updated({key: item}, {key: where}).flat()[key] for item in items]
        if isinstance(value, list):
            ranges[key] = list(dict.fromkeys(values))
        elif len(values) == 2 and {type(each) for each in values} in ({int}, {float}) and values[0] < values[1]:
            ranges[key] = Range(*values)
        else:
            raise InputError(f"{where}: a range for {key} needs two numbers, of which the first is the lower.")
    return ranges
