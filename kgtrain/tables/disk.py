"""Tables in mapped files. Left alone, the system would fetch their pages one by one, as each is touched."""

import ctypes
import mmap
import resource
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from kgtrain.kernels.types import Rows, Runs
from kgtrain.tables.store import StoreInFront, TableData

# Only ever a hint, so its result is ignored.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@contextmanager
def read_in_order(tables: Iterable[TableData]) -> Iterator[None]:
    """For a pass over whole tables. Otherwise rows are read at random, and reading ahead would evict useful pages."""
    arrays = [array for table in tables for array in table]
    for array in arrays:
        _madvise(array.data_ptr(), array.nbytes, mmap.MADV_SEQUENTIAL)
    try:
        yield
    finally:
        for array in arrays:
            _madvise(array.data_ptr(), array.nbytes, mmap.MADV_RANDOM)


def _request_rows(array: Tensor, ids: np.ndarray) -> None:
    size = array[0].nbytes
    starts = array.data_ptr() + ids * size
    pages = starts - starts % mmap.PAGESIZE
    for page, length in zip(pages.tolist(), (starts + size - pages).tolist(), strict=True):
        _madvise(page, length, mmap.MADV_WILLNEED)


class DiskStore(StoreInFront):
    """For rows that are on a disk. It asks for all of a step's at once, so that the reads overlap."""

    _blocks_read = 0

    def lookup(self, ids: Tensor, runs: Runs | None = None) -> Rows:
        # Asking costs a system call for each row, which is wasted while every page is cached.
        before, self._blocks_read = self._blocks_read, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        if self._blocks_read > before:
            distinct = np.unique(ids.numpy())
            for array in self.data:
                _request_rows(array, distinct)
        return self.inner.lookup(ids)
