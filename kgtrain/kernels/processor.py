"""What the processor is good at. Choices follow its features and never a timing, so that a seed stays repeatable."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import threadpoolctl
import torch


@cache
def _description() -> frozenset[str]:
    """The words that Linux lists for the first core: its vendor and feature flags among them."""
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    except OSError:
        return frozenset()


def is_amd() -> bool:
    return "AuthenticAMD" in _description()


def vector_lanes() -> int:
    """Floats in a vector register. Narrower processors split the eight."""
    return 16 if "avx512f" in _description() else 8


def has_bf16(device: torch.device) -> bool:
    """Without hardware support, bf16 products are slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and not _description().isdisjoint({"avx512_bf16", "amx_bf16"})


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Size both thread pools: torch's setting does not reach NumPy's BLAS."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpoolctl.threadpool_limits(count, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)
