"""Reused scratch tensors. A fresh large temporary costs page faults on every step."""

import math
import mmap
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from kgtrain.kernels.types import ValueAndGrad

_HUGE_PAGE = 2**21


def zeros(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """`torch.zeros`, but in huge pages on a CPU. Random rows otherwise wait on address translation."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel was built without them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    start = -raw.data_ptr() % _HUGE_PAGE
    return raw[start : start + size].view(dtype).view(shape)


class Buffers:
    """Tensors by name, with whatever they last held. A name always gives the same memory, grown if need be."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._memory: dict[str, Tensor] = {}
        self._views: dict[str, Tensor] = {}
        self._arrays: dict[str, np.ndarray] = {}

    def get(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        view = self._views.get(name)
        if view is None or view.shape != shape or view.dtype != dtype:
            size = math.prod(shape)
            memory = self._memory.get(name)
            if memory is None or memory.numel() < size or memory.dtype != dtype:
                # One that has had to grow will do so again, as an encoder's steps vary in size.
                memory = self._memory[name] = zeros((size if memory is None else size * 9 // 8,), self.device, dtype)
            view = self._views[name] = memory[:size].view(shape)
            self._arrays.pop(name, None)
        return view

    def array(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> np.ndarray:
        """The same for NumPy, where a name keeps its type. Even a call to torch that does no work is slow from cold."""
        array = self._arrays.get(name)
        if array is None or array.shape != shape:
            array = self._arrays[name] = self.get(name, *shape, dtype=dtype).numpy()
        return array

    def with_grad(
        self, name: str, *shape: int, dtype: torch.dtype = torch.float32, grad_dtype: torch.dtype = torch.float32
    ) -> ValueAndGrad:
        return ValueAndGrad(self.get(name, *shape, dtype=dtype), self.get(f"{name} gradient", *shape, dtype=grad_dtype))
