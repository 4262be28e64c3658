"""The kinds of value that a setting can have, each with the ways in which people write it."""

import re
from decimal import Decimal, InvalidOperation
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from kgtrain.errors import InputError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
DELIMITER_WORDS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


def _whole_number(value: Any) -> Any:
    """Accept `1e6` where an integer is expected."""
    if isinstance(value, str):
        try:
            number = Decimal(value)
            if number.is_finite() and number.adjusted() < 30 and number == number.to_integral_value():
                return int(number)
        except InvalidOperation:
            pass
    return value


def _texts(value: Any) -> Any:
    """Accept one value where a list is expected, and `Path` objects."""
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _numbers(value: Any) -> Any:
    """Accept `0`, `0,1` and `[0, 1]`, and leave a keyword as it is."""
    if isinstance(value, int):
        return [value]
    if isinstance(value, str) and not value.isalpha():
        return [item.strip() for item in value.strip("[] ").split(",") if item.strip()]
    return value


def _words(value: Any) -> Any:
    """Accept `a,b` and `[a, b]` for a list, and numbers as text."""
    items = value.strip("[] ").split(",") if isinstance(value, str) else value
    return [str(item).strip() for item in items] if isinstance(items, list | tuple) else items


def _delimiter(text: str) -> str:
    text = DELIMITER_WORDS.get(text.lower(), text)
    if len(text) != 1 or text in '"\r\n':
        raise ValueError("one character, or tab, comma, semicolon, pipe or space")
    return text


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("the name of a text encoding, such as utf-8, utf-16, cp1252 or latin-1") from None
    return name


def duration(value: str | float) -> float:
    """Seconds, from a number of them or from a text such as `90s`, `10m` or `1h30m`."""
    text, part = str(value).lower().replace(" ", "")[:50], r"(\d+(?:\.\d+)?)(s|sec|m|min|h|d)"
    text += "s" if re.fullmatch(r"[\d.]+", text) else ""
    seconds = sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(part, text))
    if not (seconds and re.fullmatch(f"({part})+", text)):
        raise InputError(f"the budget cannot be {value!r}. It should be a time such as 90s, 10m or 1h30m.")
    return seconds


def _metric(name: str) -> str:
    if not re.fullmatch(r"mrr|(recall|ndcg)@[1-9][0-9]{0,8}", name):
        raise ValueError("mrr, recall@K or ndcg@K, such as recall@20")
    return name


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Natural = Annotated[int, BeforeValidator(_whole_number), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(_whole_number), Field(ge=1, lt=2**63)]
Size = Annotated[Count, Field(le=10**12)]
Processes = Annotated[Count, Field(lt=2**15)]  # Their numbers are kept in 16 bits.
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
# Values that kernels hold in float32.
Factor = Annotated[float, Field(ge=0, le=1e30)]
PositiveFactor = Annotated[float, Field(gt=0, le=1e30)]
Offset = Annotated[float, Field(ge=-1e30, le=1e30)]
Share = Annotated[float, Field(ge=0, le=1)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_texts)]
Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | PurePath) else value)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Delimiter = Annotated[str, AfterValidator(_delimiter)]
Encoding = Annotated[str, AfterValidator(_encoding)]
Keyword = BeforeValidator(_lower)
Metric = Annotated[str, AfterValidator(_metric), Keyword]
Devices = Annotated[
    Literal["auto", "cpu"] | Annotated[tuple[Natural, ...], Field(min_length=1)], BeforeValidator(_numbers), Keyword
]
