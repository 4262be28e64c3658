"""Guarding the texts that a spreadsheet would run as formulas, by an apostrophe in front.

A text that only looks guarded, such as `'=1+1`, gets one more. So `unguarded` undoes `guarded` for any text.
"""

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.formats.table import joined

_FORMULA, _NUMBER = r"\s*[=+@-](?s:.)", r"\s*[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?$"


def _are_formulas_after(start: str, texts: pa.LargeStringArray) -> pa.BooleanArray:
    suspects = pc.match_substring_regex(texts, f"^{start}{_FORMULA}")
    if not pc.any(suspects).as_py():
        return suspects
    return pc.and_not(suspects, pc.match_substring_regex(texts, f"^{start}{_NUMBER}"))


def formulas(texts: pa.LargeStringArray) -> set[str]:
    """Those that a spreadsheet would run."""
    return set(texts.filter(_are_formulas_after("", texts)).to_pylist())


def guarded(texts: pa.LargeStringArray) -> pa.LargeStringArray:
    needs_guard = _are_formulas_after("'*", texts)
    return pc.if_else(needs_guard, joined("'", texts), texts) if pc.any(needs_guard).as_py() else texts


def unguarded(texts: pa.LargeStringArray) -> pa.LargeStringArray:
    has_guard = _are_formulas_after("'+", texts)
    return pc.if_else(has_guard, pc.utf8_slice_codeunits(texts, 1), texts) if pc.any(has_guard).as_py() else texts
