"""Tensors that several processes map. A child gets a file descriptor and never a copy.

The files have no name, so they vanish with the last process, and on Linux they do not count against /dev/shm.
"""

import ctypes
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

_HUGE_PAGE = 2**21
# Linux's numbers, which Python does not name.
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_mmap.restype = ctypes.c_void_p


class _Handle(NamedTuple):
    descriptor: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_disk: bool = False

    @property
    def size(self) -> int:
        return max(1, math.prod(self.shape)) * self.dtype.itemsize

    def map(self, *, is_new: bool = False) -> Tensor:
        if self.on_disk or self.size < _HUGE_PAGE:
            memory = mmap.mmap(self.descriptor, self.size)
            memory.madvise(mmap.MADV_RANDOM)  # Reading ahead on a disk would only evict useful pages.
            raw = torch.frombuffer(memory, dtype=torch.uint8)
        else:
            raw = self._in_huge_pages(is_new)
        return raw.view(self.dtype)[: math.prod(self.shape)].view(self.shape)

    def _in_huge_pages(self, is_new: bool) -> Tensor:
        """Random rows otherwise wait on address translation, and those that a GPU reads most of all.

        Most systems give shared memory no huge pages by themselves. They gather them on request, in an aligned mapping.
        """
        room = mmap.mmap(
            -1, self.size + _HUGE_PAGE, flags=mmap.MAP_SHARED | _MAP_NORESERVE
        )  # Only its addresses are used.
        whole = torch.frombuffer(room, dtype=torch.uint8)
        start = -whole.data_ptr() % _HUGE_PAGE
        raw, access = whole[start : start + self.size], mmap.PROT_READ | mmap.PROT_WRITE
        if _mmap(raw.data_ptr(), self.size, access, mmap.MAP_SHARED | _MAP_FIXED, self.descriptor, 0) != raw.data_ptr():
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        if is_new:
            raw[::_HUGE_PAGE] = 0  # A range with no page in it is passed over.
        with suppress(OSError):  # Linux before 6.1 cannot, and any may run out of them.
            room.madvise(mmap.MADV_HUGEPAGE)
            room.madvise(_MADV_COLLAPSE, start, self.size - self.size % _HUGE_PAGE)
        return raw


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
        tensor = handle.map(is_new=True)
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
