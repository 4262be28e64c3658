"""Grouping the uses of equal ids by a sort, with shapes that do not depend on how many ids are distinct."""

import torch
from torch import Tensor

from kgtrain.kernels.types import Runs


def runs_of(ids: Tensor, rows: int) -> Runs:
    """For (..., n) ids, of which at most `rows` are distinct. Leading axes are separate steps, and are kept."""
    room = min(rows, ids.shape[-1])
    ordered, order = ids.sort(stable=True)
    numbers = (ordered != torch.cat([ordered[..., :1], ordered[..., :-1]], dim=-1)).cumsum(-1)
    wanted = torch.arange(room + 1, device=ids.device).expand(*ids.shape[:-1], -1).contiguous()
    distinct = ids.new_full((*ids.shape[:-1], room), -1).scatter_(-1, numbers, ordered)
    return Runs(
        distinct, order, torch.searchsorted(numbers, wanted), torch.empty_like(ids).scatter_(-1, order, numbers)
    )
