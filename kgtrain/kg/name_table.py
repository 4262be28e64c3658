"""A hash table from names to consecutive ids. A name costs its bytes and about 25 more.

It works on whole batches in NumPy. A numba loop would gain little, and `inspect` and `split` would have to load numba.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray, uint64

from kgtrain.kg.graph import offsets_and_text, pieces

_ID_BITS = uint64(0xFFFFFFFF)
_MULTIPLIER = uint64(0xBF58476D1CE4E5B9)


def _mixed(words: ndarray) -> ndarray:
    words *= _MULTIPLIER
    words ^= words >> 32
    return words


def _hashes(names: pa.LargeStringArray) -> ndarray:
    """32 bits for each name, in the high half of a word. The names are read eight bytes at a time."""
    offsets, text = offsets_and_text(names)
    words_at = np.ndarray(len(text) + 1, "<u8", text.tobytes() + bytes(8), strides=1)
    starts, lengths = offsets[:-1], np.diff(offsets)
    whole = lengths >> 3
    last = words_at[starts + 8 * whole] << (63 - 8 * (lengths & 7)).view(uint64) << 1
    hashes = _mixed(last ^ last >> 32 ^ lengths.view(uint64))
    longer, number = np.flatnonzero(whole), 0
    while len(longer):
        which = longer if len(longer) < len(names) else slice(None)
        hashes[which] = _mixed(hashes[which] ^ words_at[starts[which] + 8 * number])
        number += 1
        longer = longer[whole[which] > number]
    return hashes * _MULTIPLIER & ~_ID_BITS


def _with_room(array: ndarray, size: int) -> ndarray:
    if size <= len(array):
        return array
    grown = np.zeros(2 * size, array.dtype)  # Untouched pages cost no memory.
    grown[: len(array)] = array
    return grown


class NameTable:
    """Ids from 0, in order of first appearance."""

    def __init__(self) -> None:
        self._count = 0
        # A slot holds a name's hash and its id plus one, or 0. A name is in the first free slot from its hash on.
        self._slots = np.zeros(16, uint64)
        self._offsets = np.zeros(1, np.int64)
        self._text = np.zeros(1, np.uint8)

    def __len__(self) -> int:
        return self._count

    def add(self, *columns: pa.LargeStringArray) -> ndarray:
        """The (n, columns) ids of equally long columns. New names are numbered row by row."""
        names = pa.concat_arrays(columns)
        if len(columns) == 1 and 0 < 8 * self._count < len(names):  # A few names recur, as relations do.
            few = names.dictionary_encode()
            return self._add(few.dictionary, 1).take(few.indices.to_numpy(), axis=0)
        return self._add(names, len(columns))

    def find(self, names: pa.LargeStringArray) -> ndarray:
        """(n,) ids, with -1 for a name that has not been added."""
        return self._find(names, _hashes(names))

    def names(self) -> pa.LargeStringArray:
        """A view. Later names go behind it, or into a new array, so it never changes."""
        offsets = self._offsets[: self._count + 1]
        text = self._text[: offsets[-1]]
        return pa.LargeStringArray.from_buffers(self._count, pa.py_buffer(offsets), pa.py_buffer(text))

    def _add(self, names: pa.LargeStringArray, columns: int) -> ndarray:
        hashes = _hashes(names)
        ids = self._find(names, hashes)
        by_row = ids.reshape(columns, -1).T
        if ids.min(initial=0) < 0:
            row, column = np.nonzero(by_row < 0)
            missing = column * len(by_row) + row
            new = names.take(missing).dictionary_encode()
            ids[missing] = self._count + (numbers := new.indices.to_numpy())
            entries = np.empty(len(new.dictionary), uint64)
            entries[numbers] = hashes[missing] | (ids[missing] + 1).astype(uint64)
            self._append(new.dictionary, entries)
        return by_row

    def _find(self, names: pa.LargeStringArray, hashes: ndarray) -> ndarray:
        """(n,) ids, with -1 for a new name."""
        slots = self._probe(hashes, (hashes >> 32).view(np.int64))
        ids = self._slots[slots].astype(np.int32) - 1
        wrong = self._mismatches(names, ids)
        while len(wrong):  # Two names share a hash, so the search goes on behind the wrong one.
            slots[wrong] = self._probe(hashes[wrong], slots[wrong] + 1)
            ids[wrong] = self._slots[slots[wrong]].astype(np.int32) - 1
            wrong = wrong[self._mismatches(names.take(wrong), ids[wrong])]
        return ids

    def _probe(self, hashes: ndarray, starts: ndarray) -> ndarray:
        """For each hash, the first slot from its start on that holds it or is free."""
        mask = len(self._slots) - 1
        slots = starts & mask
        entries = self._slots.take(slots)
        pending = np.flatnonzero((entries ^ hashes > _ID_BITS) & (entries > 0))
        while len(pending):
            slots[pending] = following = slots[pending] + 1 & mask
            entries = self._slots.take(following)
            pending = pending.compress((entries ^ hashes[pending] > _ID_BITS) & (entries > 0))
        return slots

    def _mismatches(self, names: pa.LargeStringArray, ids: ndarray) -> ndarray:
        """The positions where an id is not -1, and is another name's."""
        if not self._count:
            return ids[:0]
        known = np.maximum(ids, 0)
        found = pc.take(self.names(), known, boundscheck=False)
        return np.flatnonzero(pc.not_equal(found, names).to_numpy(zero_copy_only=False) & (ids >= 0))

    def _append(self, names: pa.LargeStringArray, entries: ndarray) -> None:
        offsets, text = offsets_and_text(names)
        first, end = self._count, self._offsets[self._count]
        self._count += len(names)
        self._offsets = _with_room(self._offsets, self._count + 1)
        self._offsets[first : self._count + 1] = end + offsets
        self._text = _with_room(self._text, end + len(text))
        self._text[end : end + len(text)] = text
        if 2 * self._count > len(self._slots):
            old, self._slots = self._slots, np.zeros(2 << self._count.bit_length(), uint64)
            for piece in pieces(old):
                self._insert(piece[piece > 0])
        self._insert(entries)

    def _insert(self, entries: ndarray) -> None:
        """Where several want one free slot, one gets it and the others move on."""
        slots = (entries >> 32).view(np.int64)
        while len(entries):
            slots &= len(self._slots) - 1
            is_free = self._slots[slots] == 0
            self._slots[slots[is_free]] = entries[is_free]
            is_left = self._slots[slots] != entries
            slots, entries = slots[is_left] + 1, entries[is_left]
