"""Tensors that several processes map. A child gets a file descriptor and never a copy.

The files have no name, so they vanish with the last process, and on Linux they do not count against /dev/shm.
"""

import io
import math
import mmap
import os
import pickle
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Handle(NamedTuple):
    descriptor: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_disk: bool = False

    @property
    def size(self) -> int:
        return max(1, math.prod(self.shape)) * self.dtype.itemsize

    def map(self) -> Tensor:
        memory = mmap.mmap(self.descriptor, self.size)
        # Rows are read at random: reading ahead on a disk would only evict useful pages.
        with suppress(OSError, AttributeError):
            memory.madvise(mmap.MADV_RANDOM if self.on_disk else mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=self.dtype)[: math.prod(self.shape)].view(self.shape)


class SharedMemory(ExitStack):
    """Leaving the block closes the descriptors. A tensor stays valid for as long as it is referred to."""

    def __init__(self) -> None:
        super().__init__()
        # Each tensor is held, so that its address cannot be reused by another.
        self._shared: dict[tuple[int, torch.Size], tuple[Tensor, _Handle]] = {}
        self.callback(self._shared.clear)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32, disk: Path | None = None) -> Tensor:
        """In memory, or mapped from a file in the folder `disk`."""
        if disk is None and hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("kgtrain")
            self.callback(os.close, descriptor)
        else:
            descriptor = self.enter_context(tempfile.TemporaryFile(dir=disk)).fileno()  # noqa: SIM115
        handle = _Handle(descriptor, tuple(shape), dtype, disk is not None)
        os.ftruncate(descriptor, handle.size)
        if disk is not None and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, handle.size)  # A full disk fails here, not as a SIGBUS in mid-run.
        tensor = handle.map()
        self._shared[tensor.data_ptr(), tensor.shape] = tensor, handle
        return tensor

    def share(self, tensor: Tensor) -> Tensor:
        """The tensor itself if it is shared already, or else a shared copy."""
        if (tensor.data_ptr(), tensor.shape) in self._shared:
            return tensor
        return self.zeros(tensor.shape, tensor.dtype).copy_(tensor)

    def dumps(self, value: Any) -> tuple[bytes, set[int]]:
        """`value` with each tensor in it shared, and the descriptors that a child must inherit to call `loads`."""
        stream, descriptors = io.BytesIO(), set()

        def handle_of(item: Any) -> _Handle | None:
            if not isinstance(item, Tensor):
                return None
            shared = self.share(item)
            # Another job may hold the same private tensor, and should get the same copy.
            _, handle = self._shared[shared.data_ptr(), shared.shape]
            self._shared[item.data_ptr(), item.shape] = item, handle
            descriptors.add(handle.descriptor)
            return handle

        class Pickler(pickle.Pickler):
            persistent_id = staticmethod(handle_of)

        Pickler(stream).dump(value)
        return stream.getvalue(), descriptors


def loads(payload: bytes) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, handle: _Handle) -> Tensor:
            return handle.map()

    return Unpickler(io.BytesIO(payload)).load()
