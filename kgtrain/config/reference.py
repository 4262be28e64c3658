"""The reference of all settings, generated from the schema. `kgtrain settings` prints it, and docs/ holds a copy."""

import typing
from collections.abc import Iterator
from typing import Any, Literal

from pydantic.fields import FieldInfo

from kgtrain.config.schema import SECTIONS, tagged
from kgtrain.config.tags import Tag


def _keywords(annotation: Any) -> Iterator[str]:
    for argument in typing.get_args(annotation):
        yield from [argument] if typing.get_origin(annotation) is Literal else _keywords(argument)


def _row(key: str, field: FieldInfo) -> str:
    value = str(field.default).lower() if isinstance(field.default, bool) else field.default
    default = "unset" if field.default in (None, ()) else f"`{value}`"
    description, keywords = field.description or "", [f"`{word}`" for word in _keywords(field.annotation)]
    if not all(word in description for word in keywords):
        description += f" One of {', '.join(keywords)}."
    return f"| `{key}` | {'chosen' if key in tagged(Tag.AUTOMATIC) else default} | {description} |"


def settings_reference() -> str:
    """Markdown."""
    lines = [
        "# Settings",
        "",
        "A setting marked `chosen` follows from the graph or the machine, unless you give it.",
        "",
    ]
    for name, section in SECTIONS.items():
        rows = [_row(f"{name}.{key}", field) for key, field in section.model_fields.items()]
        lines += [
            f"## {name}",
            "",
            section.__doc__ or "",
            "",
            "| Key | Default | Meaning |",
            "|---|---|---|",
            *rows,
            "",
        ]
    return "\n".join(lines)
