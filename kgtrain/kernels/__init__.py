"""The numeric operations: plain torch as the reference, numba on CPUs and Triton on CUDA."""

import torch

from kgtrain.console import log
from kgtrain.kernels.reference import Kernels


def select_kernels(device: torch.device, *, reference: bool = False, bf16: bool = False) -> Kernels:
    """The fastest kernels that start on `device`. `bf16` applies to matrix products alone."""
    if not reference and device.type == "cpu":
        try:
            from kgtrain.kernels.cpu import CpuKernels
        except ImportError as error:
            log.warning("numba cannot start (%s), so the slower reference kernels run.", error)
        else:
            return CpuKernels(device, bf16=bf16)
    return Kernels(device, bf16=bf16)
