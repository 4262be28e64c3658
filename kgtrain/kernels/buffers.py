"""Reused scratch tensors. A fresh large temporary costs page faults on every step."""

import math

import torch
from torch import Tensor

from kgtrain.kernels.types import Flow


class Buffers:
    """Uninitialised tensors by name. Asking for a name again gives the same memory, grown if need be."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._memory: dict[str, Tensor] = {}
        self._views: dict[str, Tensor] = {}

    def get(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        view = self._views.get(name)
        if view is None or view.shape != shape or view.dtype != dtype:
            size = math.prod(shape)
            memory = self._memory.get(name)
            if memory is None or memory.numel() < size or memory.dtype != dtype:
                memory = self._memory[name] = torch.empty(size, dtype=dtype, device=self.device)
            view = self._views[name] = memory[:size].view(shape)
        return view

    def flow(self, name: str, *shape: int) -> Flow:
        return Flow(self.get(name, *shape), self.get(f"{name} gradient", *shape))
