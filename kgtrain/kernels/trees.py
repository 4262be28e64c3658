"""Tensors inside named tuples, lists and dicts, treated as one value."""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

Tree = TypeVar("Tree")
# Triton builds a kernel anew for each mix of arguments that start on such a boundary and that do not.
_ALIGNED_BYTES = 16


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    value: Any = tree
    if isinstance(value, Tensor):
        value = function(value)
    elif isinstance(value, dict):
        value = {name: map_tensors(function, item) for name, item in value.items()}
    elif isinstance(value, list):
        value = [map_tensors(function, item) for item in value]
    elif isinstance(value, tuple):
        value = type(value)(*(map_tensors(function, item) for item in value))
    return value


def moved(tree: Tree, device: torch.device) -> Tree:
    return map_tensors(lambda tensor: tensor.to(device), tree)


def unstacked(tree: Tree) -> Iterable[Tree]:
    """One value for each position on the leading axis that all the tensors share. Its tensors are contiguous."""
    value: Any = tree
    parts: Iterable[Any] = repeat(value)
    if isinstance(value, Tensor):
        flat = value.reshape(len(value), -1)
        padding = -flat.shape[1] % (_ALIGNED_BYTES // value.element_size())
        rows = pad(flat, (0, padding))[:, : flat.shape[1]] if padding else flat.contiguous()
        parts = rows.view(value.shape).unbind()
    elif isinstance(value, dict):
        parts = (dict(zip(value, items, strict=True)) for items in zip(*map(unstacked, value.values()), strict=False))
    elif isinstance(value, tuple):
        parts = (type(value)(*items) for items in zip(*map(unstacked, value), strict=False))
    return parts
