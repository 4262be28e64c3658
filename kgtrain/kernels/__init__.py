"""The numeric operations: plain torch as the reference, numba on CPUs and Triton on CUDA."""

from functools import cache

import torch
from torch import Tensor

from kgtrain.console import log
from kgtrain.devices.choosing import accelerator, missing_build_tools
from kgtrain.kernels.messages import MessageKernels
from kgtrain.kernels.rank_counter import RankCounter
from kgtrain.kernels.reference import Kernels


def select_kernels(device: torch.device, *, reference: bool = False, bf16: bool = False) -> Kernels:
    """The fastest kernels that start on `device`. `bf16` applies to matrix products alone."""
    if not reference and device.type == "cpu":
        from kgtrain.kernels.cpu import CpuKernels

        return CpuKernels(device, bf16=bf16)
    if not reference and device.type not in ("cpu", "meta") and _can_build():
        try:
            return tuned_gpu_kernels(device, bf16)
        except Exception as error:  # Triton may be missing, or unable to compile for this card.
            log.warning("Triton cannot start (%s: %s), so the reference kernels run.", type(error).__name__, error)
    return Kernels(device, bf16=bf16)


def select_rank_counter(kernels: Kernels, known: Tensor) -> RankCounter:
    """The one that goes with these kernels."""
    if kernels.name != "triton":
        return RankCounter(kernels, known)
    from kgtrain.kernels.gpu.counting import TritonRankCounter

    return TritonRankCounter(kernels, known)


def tuned_gpu_kernels(device: torch.device, bf16: bool) -> Kernels:
    """Raises if they cannot start."""
    if simulated := accelerator().kernels:
        return simulated(device, bf16)
    from kgtrain.kernels.gpu import TritonKernels

    kernels = TritonKernels(device, bf16=bf16)
    kernels.probe()
    return kernels


@cache
def _can_build() -> bool:
    if missing := missing_build_tools():
        log.warning("%s Until then, the slower reference kernels run.", missing)
    return not missing


@cache
def select_message_kernels(fused: bool) -> MessageKernels:
    """Fused ones are for a CPU."""
    if fused:
        from kgtrain.kernels.cpu.messages import CpuMessageKernels

        return CpuMessageKernels()
    return MessageKernels()
