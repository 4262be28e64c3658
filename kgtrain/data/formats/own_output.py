"""Recognising the tables that kgtrain prints, so that they read back as the same names."""

import re
from collections.abc import Sequence

# What `predict`, `score` and `eval --ranks` start with. Any columns may follow, the user's own among them.
_TRIPLES = r"head\trelation\ttail\t(score|side\trank)(?![^\t\r\n])"
_VECTORS = r"name\t(type\t)?v0"


def is_own_triples(text: str) -> bool:
    return bool(re.match(_TRIPLES, text))


def is_own_header(names: Sequence[str]) -> bool:
    return is_own_triples("\t".join(names[:5]))


def is_own_table(start: bytes) -> bool:
    return bool(re.match(f"{_TRIPLES}|{_VECTORS}".encode(), start))
