"""Randomness as a pure function of a counter, the same on every device, so that no generator needs saving."""

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
WORD_MULTIPLIER = 0x45D9F3B
# SplitMix64's constants as signed integers, which is all that torch has.
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64


def _folded(x: Tensor, bits: int) -> Tensor:
    return x ^ ((x >> bits) & (2 ** (64 - bits) - 1))


def random_bits(key: Tensor | int, counter: Tensor) -> Tensor:
    """63 random bits for each element of the broadcast of two int64 tensors."""
    x = (counter + 1) * _GOLDEN + key
    x = _folded(x, 30) * _FIRST
    x = _folded(x, 27) * _SECOND
    return _folded(x, 31) & (2**63 - 1)


def dropout_threshold(rate: float) -> int:
    """A value is dropped if its 32 random bits are below this."""
    return int(rate * 2**32)


def dropout_scales(key: Tensor, rate: float, positions: range) -> Tensor:
    """(n,) 0 for a dropped value and 1 / (1 - rate) for a kept one. Each value needs a hash, so it is a cheap one."""
    x = (torch.arange(positions.start, positions.stop, device=key.device) + (key & WORD)) & WORD
    x = (((x >> 16) ^ x) * WORD_MULTIPLIER + ((key >> 32) & WORD)) & WORD
    x = (((x >> 16) ^ x) * WORD_MULTIPLIER) & WORD
    return ((x >> 16) ^ x >= dropout_threshold(rate)) / (1 - rate)


def permuted(position: Tensor, size: Tensor, key: Tensor) -> Tensor:
    """Where a random permutation of `range(size)`, chosen by `key`, sends `position`. All three broadcast.

    No table is stored, so an epoch over a billion triples starts at once. Each round scrambles the largest
    power-of-two prefix with a bijection and then mirrors the range, which brings the rest into that prefix.
    """
    bits = torch.frexp(size.double()).exponent.long() - 1
    mask, shift = (torch.ones_like(bits) << bits) - 1, (bits + 2) // 2
    keys = random_bits(torch.arange(4, device=key.device).view(4, *[1] * key.dim()), key)
    last = size - 1
    for factor, addend in zip(keys | 1, keys >> 31, strict=True):
        mixed = torch.addcmul(addend, position, factor) & mask
        mixed = ((mixed ^ (mixed >> shift)) * _FIRST) & mask
        position = last - torch.where(position <= mask, mixed ^ (mixed >> shift), position)
    return position
