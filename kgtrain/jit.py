"""How the numba kernels are compiled."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

# Everything that lets a loop vectorise, except the assumption that no NaN or infinity occurs.
_SAFE_FASTMATH = {"reassoc", "contract", "nsz", "arcp"}
_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from (kgtrain[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile serial code that allocates nothing: without the runtime, a row view costs no reference count."""
    options = {"fastmath": _SAFE_FASTMATH, "error_model": "numpy", "nogil": True, "_nrt": False} | options
    # numba's cache notices a change to the function's own file only, though helpers and constants from other files are
    # compiled in. It names its entries after the function, so a name that follows those files makes it notice them.
    function.__qualname__ += f"_{_digest_with_imports(function.__module__)}"
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # Neither the package nor the home folder is writable, as in many containers.
        return numba.njit(function, **options)


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel, always inlined so that the loop around it can vectorise."""
    return kernel(function, forceinline=True)


def viewer(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper that gives views of arrays. No compiled function may without the runtime, so numba pastes it in."""
    return kernel(function, inline="always")


@cache
def _digest_with_imports(module: str) -> str:
    """Of a module's source, and of all of kgtrain's modules that it imports, directly or not."""
    found, unread = {module}, [module]
    while unread:
        for origin, names in _IMPORT.findall(_source(unread.pop())):
            # An imported name may be a submodule.
            imported = {origin, *(f"{origin}.{name}" for name in re.findall(r"\w+", names))}
            unread += imported - found
            found |= imported
    return hashlib.sha256("".join(map(_source, sorted(found))).encode()).hexdigest()[:12]


@cache
def _source(module: str) -> str:
    """Empty for a name that is none of kgtrain's modules."""
    path = _ROOT.joinpath(*module.split("."))
    for file in (path.with_suffix(".py"), path / "__init__.py"):
        if file.is_file():
            return file.read_text("utf-8")
    return ""
