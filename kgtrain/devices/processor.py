"""What the processor is good at. Choices follow its features and never a timing, so that a seed stays repeatable."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import threadpoolctl
import torch


@cache
def _first_core() -> str:
    """As Linux describes it."""
    try:
        return Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return ""


@cache
def _description() -> frozenset[str]:
    """The vendor and the feature flags are among these words."""
    return frozenset(_first_core().split())


def processor_name() -> str:
    return (
        found[1] if (found := re.search(r"^model name\s*: (.*)", _first_core(), re.MULTILINE)) else platform.machine()
    )


def is_amd() -> bool:
    return "AuthenticAMD" in _description()


def has_bf16() -> bool:
    return not _description().isdisjoint({"avx512_bf16", "amx_bf16"})


def bf16_pays() -> bool:
    """Only matrix units make up for the conversion. With vector instructions alone, bf16 is slower than fp32."""
    return "amx_bf16" in _description()


@cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    """Finding them takes milliseconds. torch has loaded NumPy's by now."""
    return threadpoolctl.ThreadpoolController()


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Size both thread pools: torch's setting does not reach NumPy's BLAS."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with _thread_pools().limit(limits=count, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)
