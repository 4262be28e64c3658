"""The versions on which a kernel's result can depend."""

import platform
from importlib import metadata

import torch

from kgtrain.version import __version__


def _installed(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def versions() -> dict[str, str | None]:
    """None for what is not installed."""
    own = {"kgtrain": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return own | {"cuda": torch.version.cuda} | {name: _installed(name) for name in ("triton", "numba", "numpy")}
