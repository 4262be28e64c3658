"""How the numba kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba

# Everything that lets a loop vectorise, except the assumption that no NaN or infinity occurs.
_SAFE_FASTMATH = {"reassoc", "contract", "nsz", "arcp"}


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile serial code that allocates nothing: without the runtime, a row view costs no reference count."""
    options = {"fastmath": _SAFE_FASTMATH, "error_model": "numpy", "nogil": True, "_nrt": False} | options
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
