"""Triton helpers for the comparators, whose programs each have one square of (C, S, N) scores."""

import triton
import triton.language as tl


@triton.jit
def own_square(size: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's chunk, its queries among `size`, and its candidates among `count`."""
    program = tl.program_id(0).to(tl.int64)
    across, down = tl.cdiv(count, BLOCK), tl.cdiv(size, BLOCK)
    i = program // across % down * BLOCK + tl.arange(0, BLOCK)
    j = program % across * BLOCK + tl.arange(0, BLOCK)
    return program // (across * down), i, j
