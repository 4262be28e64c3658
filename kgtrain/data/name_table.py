"""A hash table from names to consecutive ids, in numba. A name costs its bytes and about 30 more."""

import numpy as np
import pyarrow as pa
from numpy import ndarray, uint64

from kgtrain.data.graph import offsets_and_text
from kgtrain.jit import helper, kernel, prefetch

_AHEAD = 8
_ID_BITS = uint64(0xFFFFFFFF)


@kernel
def _hash_names(offsets: ndarray, text: ndarray, out: ndarray) -> None:
    """32 bits of hash for each name, in the high half of a word."""
    for i in range(len(offsets) - 1):
        name, state = text[offsets[i] : offsets[i + 1]], uint64(0xCBF29CE484222325)
        for k in range(len(name)):
            state = (state ^ uint64(name[k])) * uint64(0x100000001B3)
        out[i] = ((state ^ (state >> uint64(29))) * uint64(0xBF58476D1CE4E5B9)) & ~_ID_BITS


@helper
def _home(entry: uint64, slots: ndarray) -> np.int64:
    return np.int64(entry >> uint64(32)) & (len(slots) - 1)


@helper
def _same(left: ndarray, right: ndarray) -> bool:
    if len(left) != len(right):
        return False
    difference = 0
    for k in range(len(left)):
        difference |= left[k] ^ right[k]
    return difference == 0


@kernel
def _add(
    starts: ndarray,
    stops: ndarray,
    text: ndarray,
    hashes: ndarray,
    slots: ndarray,
    offsets: ndarray,
    names: ndarray,
    count: int,
    ids: ndarray,
) -> int:
    """A slot holds a name's hash and its id plus one. A lookup's three cache misses are each started well ahead."""
    for i in range(len(ids)):
        if i + 3 * _AHEAD < len(ids):
            prefetch(slots[_home(hashes[i + 3 * _AHEAD], slots) :].ctypes.data)
            prefetch(offsets[np.int64(slots[_home(hashes[i + 2 * _AHEAD], slots)] & _ID_BITS) :].ctypes.data)
            likely = np.maximum(np.int64(slots[_home(hashes[i + _AHEAD], slots)] & _ID_BITS) - 1, 0)
            prefetch(names[offsets[likely] :].ctypes.data)
        name, slot = text[starts[i] : stops[i]], _home(hashes[i], slots)
        while slots[slot]:
            known = np.int64(slots[slot] & _ID_BITS) - 1
            if slots[slot] & ~_ID_BITS == hashes[i] and _same(names[offsets[known] : offsets[known + 1]], name):
                break
            slot = (slot + 1) & (len(slots) - 1)
        if not slots[slot]:
            target = names[offsets[count] :]
            for k in range(len(name)):
                target[k] = name[k]
            offsets[count + 1] = offsets[count] + len(name)
            count += 1
            slots[slot] = hashes[i] | uint64(count)
        ids[i] = np.int64(slots[slot] & _ID_BITS) - 1
    return count


@kernel
def _rehash(old: ndarray, slots: ndarray) -> None:
    for entry in old:
        if entry:
            slot = _home(entry, slots)
            while slots[slot]:
                slot = (slot + 1) & (len(slots) - 1)
            slots[slot] = entry


def _with_room(array: ndarray, size: int) -> ndarray:
    if size <= len(array):
        return array
    grown = np.zeros(2 * size, array.dtype)  # Untouched pages cost no memory.
    grown[: len(array)] = array
    return grown


class NameTable:
    def __init__(self) -> None:
        self._count = 0
        self._slots = np.zeros(16, uint64)
        self._offsets = np.zeros(2, np.int64)
        self._text = np.zeros(1, np.uint8)

    def __len__(self) -> int:
        return self._count

    def add(self, *columns: pa.LargeStringArray) -> ndarray:
        """The (n, columns) ids of equally long columns. New names are numbered row by row."""
        offsets, text = offsets_and_text(pa.concat_arrays(columns))
        hashes = np.empty(len(offsets) - 1, uint64)
        _hash_names(offsets, text, hashes)
        most = self._count + len(hashes)
        self._offsets = _with_room(self._offsets, most + 2)
        self._text = _with_room(self._text, self._offsets[self._count] + len(text) + 1)
        if 2 * most > len(self._slots):
            old, self._slots = self._slots, np.zeros(2 << most.bit_length(), uint64)
            _rehash(old, self._slots)
        starts, stops, hashes = (
            part.reshape(len(columns), -1).T.flatten() for part in (offsets[:-1], offsets[1:], hashes)
        )
        ids = np.empty(len(hashes), np.int32)
        self._count = _add(starts, stops, text, hashes, self._slots, self._offsets, self._text, self._count, ids)
        return ids.reshape(-1, len(columns))

    def names(self) -> pa.LargeStringArray:
        offsets = self._offsets[: self._count + 1].copy()
        text = self._text[: offsets[-1]].copy()
        return pa.LargeStringArray.from_buffers(self._count, pa.py_buffer(offsets), pa.py_buffer(text))
