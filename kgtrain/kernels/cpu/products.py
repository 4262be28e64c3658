"""Matrix products on one thread, for processors with AVX2 or AVX-512.

A step's products are small and their factors are cold. A library then spends much of its time on packing and
converting them. Here the left factor is read in place, and bf16 products give fp32 results.
"""

import numpy as np
from numpy import ndarray, uint32
from torch import Tensor

from kgtrain.jit import helper, kernel
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.cpu.lanes import LANES, load, store
from kgtrain.kernels.cpu.tiles import ROWS, VECTORS, multiply_tile, transpose

# The right factor is packed in panels of this size, which stay in the cache.
PANEL = _DEPTH, _COLUMNS = 512, LANES * VECTORS
_NO_ROWS = np.empty((0, 0), np.float32), np.empty(0, np.int64)


@helper
def _pack(right: ndarray, is_transposed: bool, depths: range, columns: range, panel: ndarray) -> None:
    if is_transposed:
        for j in range(columns.start, columns.stop, LANES):
            for k in range(depths.start, depths.stop, LANES):
                source, target = right[j, k:].ctypes.data, panel[k - depths.start, j - columns.start :].ctypes.data
                transpose(source, right.strides[0], columns.stop - j, min(LANES, depths.stop - k), target)
    else:
        for k in depths:
            row, line = right[k, columns.start : columns.stop], panel[k - depths.start]
            if len(row) == _COLUMNS:
                for j in range(0, _COLUMNS, LANES):
                    store(line, j, load(row, j))
            else:
                for j in range(len(row)):
                    line[j] = row[j]


@kernel
def product(
    is_bf16: bool,
    left: ndarray,
    flip_left: bool,
    right: ndarray,
    flip_right: bool,
    panel: ndarray,
    out: ndarray,
    wanted: tuple[ndarray, ndarray],
) -> None:
    """Of (C, m, k) and (C, k, n) words. A factor that is flipped is stored with its last two axes swapped.

    A product leaves the memory bus idle. So each tile also prefetches one of the `wanted` rows, which are a table and
    positions in it, for as long as both last.
    """
    chunks, rows, columns = out.shape
    depth = left.shape[1 if flip_left else 2]
    row_stride, depth_stride = (4, left.strides[1]) if flip_left else (left.strides[1], 4)
    (table, positions), tile = wanted, 0
    for chunk in range(chunks):
        for k in range(0, depth, _DEPTH):
            for j in range(0, columns, _COLUMNS):
                deep, wide = min(_DEPTH, depth - k), min(_COLUMNS, columns - j)
                _pack(right[chunk], flip_right, range(k, k + deep), range(j, j + wide), panel)
                for i in range(0, rows, ROWS):
                    first = np.int64(left[chunk].ctypes.data) + i * row_stride + k * depth_stride
                    source = first, row_stride, depth_stride
                    target = np.int64(out[chunk, i, j:].ctypes.data), out.strides[1], np.int64(k > 0)
                    ahead = np.int64(panel.ctypes.data), 0
                    if tile < len(positions):
                        ahead = np.int64(table[positions[tile]].ctypes.data), -(-table.strides[0] // deep)
                    multiply_tile(is_bf16, source, panel.ctypes.data, target, (rows - i, deep, wide), ahead)
                    tile += 1


@helper
def _bf16_pair(low: uint32, high: uint32) -> uint32:
    """The bits of two floats, each rounded to its upper half. Arithmetic's own NaN stays one."""
    return uint32(uint32(low + uint32(0x8000)) >> uint32(16) | uint32(high + uint32(0x8000)) & uint32(0xFFFF0000))


@kernel
def _pair_up(bits: ndarray, along_rows: bool, out: ndarray) -> None:
    """Halve one axis of (C, a, b) floats, by putting entry n of each half into word n. An odd middle goes alone."""
    for chunk in range(len(out)):
        for i in range(out.shape[1]):
            low, words = bits[chunk, i], out[chunk, i]
            if along_rows:
                high = low[len(words) :]
            else:
                high = bits[chunk, i + out.shape[1]] if i + out.shape[1] < bits.shape[1] else low[:0]
            for j in range(len(high)):
                words[j] = _bf16_pair(low[j], high[j])
            for j in range(len(high), len(words)):
                words[j] = _bf16_pair(low[j], uint32(0))


def multiply(left: Tensor, right: Tensor, out: Tensor, buffers: Buffers, *, bf16: bool) -> None:
    """(C, m, k) times (C, k, n) into the contiguous (C, m, n). The factors may be transposed views."""
    operands: list[ndarray | bool] = []
    for name, factor in (("left", left), ("right", right)):
        is_flipped = not factor.is_contiguous()
        words = (factor.mT.contiguous() if is_flipped else factor).numpy()
        if bf16:
            along_rows, (chunks, rows, columns) = is_flipped == (name == "right"), words.shape
            shape = (chunks, rows, -(-columns // 2)) if along_rows else (chunks, -(-rows // 2), columns)
            bits, words = words.view(uint32), buffers.get(f"{name} pairs", *shape).numpy()
            _pair_up(bits, along_rows, words.view(uint32))
        operands += words, is_flipped
    product(bf16, *operands, buffers.array("panel", *PANEL), out.numpy(), _NO_ROWS)
