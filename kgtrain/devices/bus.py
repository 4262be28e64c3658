"""Moving tensors between the host and a worker's device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# A transfer that has started. Calling it gives the tensors, ready for use on the receiving side.
Arrival = Callable[[], list[Tensor]]


class PinningError(Exception):
    """The device cannot be given access to that host memory."""


class Bus:
    """Plain copies that finish at once. CUDA's subclass overlaps them with compute."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def staging(self, *shape: int) -> Tensor:
        """A float32 host tensor to fill and then upload."""
        return torch.empty(shape)

    def upload(self, *tensors: Tensor) -> Arrival:
        """The caller must not write to the tensors afterwards."""
        copies = [tensor.to(self.device) for tensor in tensors]
        return lambda: copies

    def download(self, *tensors: Tensor) -> Arrival:
        """The caller may overwrite the tensors at once."""
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
        return lambda: copies

    @contextmanager
    def pinned(self, tensor: Tensor) -> Iterator[Tensor]:
        """The device's view of a contiguous host tensor that has its pages to itself. May raise `PinningError`."""
        yield tensor
