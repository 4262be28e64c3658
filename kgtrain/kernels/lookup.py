"""A traced lookup in plain torch: the reference for the numba and Triton ones."""

from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from kgtrain.kernels import formulas
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.hashing import dropout_scales
from kgtrain.kernels.types import MergedGradients, RowRules, Rows, Runs, Uses, ValueAndGrad


class RowKernels(Protocol):
    """What a lookup needs of the kernels that made it. `reference.Kernels` documents these."""

    buffers: Buffers
    tally: Tensor

    def add_to_tally(self, value: Tensor | float) -> None: ...

    def sum_runs(self, runs: Runs, grads: Tensor, sums: Tensor, squares: Tensor) -> None: ...

    def adagrad(
        self, weights: Tensor, accumulators: Tensor, gradients: MergedGradients, lr: float | Tensor
    ) -> None: ...


def runs_of(ids: Tensor, rows: int, owners: int = 1) -> Runs:
    """Group equal ones among (..., n) ids of a table with this many rows. Leading axes are separate steps.

    Row i belongs to owner `i % owners`. No shape depends on how many ids are distinct.
    """
    room = min(rows, ids.shape[-1])
    ordered, order = (ids if owners == 1 else ids % owners * rows + ids).sort(stable=True)
    numbers = (ordered != torch.cat([ordered[..., :1], ordered[..., :-1]], dim=-1)).cumsum(-1)
    distinct = ids.new_full((*ids.shape[:-1], room), -1)
    distinct.scatter_(-1, numbers, ordered if owners == 1 else ordered % rows)
    return Runs(distinct, order, starts_of(numbers, room), torch.empty_like(ids).scatter_(-1, order, numbers))


def starts_of(numbers: Tensor, count: int) -> Tensor:
    """(..., count + 1) where each number up to `count` begins among (..., n) ascending ones."""
    wanted = torch.arange(count + 1, device=numbers.device).expand(*numbers.shape[:-1], -1).contiguous()
    return torch.searchsorted(numbers, wanted)


class Lookup:
    """One step's uses of one table. Each use is taken once, and is given its gradient once."""

    def __init__(
        self,
        kernels: RowKernels,
        buffers: Buffers,
        rules: RowRules,
        rows: Rows,
        uses: Uses,
        table: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """With `table`, which is weights and accumulators, the step ends with `update`, and otherwise with `merged`."""
        self.kernels, self.buffers, self.rules = kernels, buffers, rules
        self.rows, self.uses, self.table = rows, uses, table
        self.width = rows.source.shape[1]

    @property
    def grads(self) -> Tensor:
        """(n, width) the gradient of each use."""
        return self.buffers.get("gradients", len(self.uses.ids), self.width)

    @cached_property
    def runs(self) -> Runs:
        return self.uses.runs or runs_of(self.uses.ids, len(self.uses.ids))

    def take(self, name: str, part: range, chunks: int, dtype: torch.dtype = torch.float32) -> ValueAndGrad:
        """The rows of consecutive uses after dropout, as (chunks, n / chunks, width)."""
        rows = self.buffers.get(name, chunks, len(part) // chunks, self.width, dtype=dtype)
        self._copy(part, rows)
        return ValueAndGrad(rows, self.grads[part.start : part.stop].view(rows.shape))

    def give(self, part: range, grad: Tensor, penalised: bool) -> None:
        """The backward pass of `take`, whose gradient buffer `grad` is. It adds the penalty, and tallies its value."""
        rules, grad = self.rules, grad.view(len(part), self.width)
        if rules.dropout:
            grad.mul_(self._dropout_scales(part))
        if penalised and self.uses.penalties is not None:
            weights = self.uses.penalties[part.start : part.stop]
            value, backward = formulas.differentiate(
                lambda rows: formulas.penalty(rows, weights, rules.power, rules.is_complex), self._stored(part)
            )
            grad.add_(backward()[0])
            self.kernels.add_to_tally(value)

    def merged(self) -> MergedGradients:
        """Where the uses have `runs`, entry i is that of run i."""
        count = len(self.runs.ids)
        sums = self.buffers.get("sums", count, self.width)
        return self.merged_into(sums, self.buffers.get("squares", count, self.rules.square_width))

    def merged_into(self, sums: Tensor, squares: Tensor) -> MergedGradients:
        """The same in the caller's memory, which has an entry for each of `uses.runs`."""
        self.kernels.sum_runs(self.runs, self.grads, sums, squares)
        return MergedGradients(self.runs.ids, sums, squares)

    def update(self) -> None:
        """Take the Adagrad step in `table`."""
        assert self.table is not None
        self.kernels.adagrad(*self.table, self.merged(), self.uses.lr)

    def _copy(self, part: range, out: Tensor) -> None:
        rows = self._stored(part)
        out.copy_((rows * self._dropout_scales(part) if self.rules.dropout else rows).view_as(out))

    def _stored(self, part: range) -> Tensor:
        return self.rows.source.index_select(0, self.rows.positions[part.start : part.stop])

    def _dropout_scales(self, part: range) -> Tensor:
        values = range(part.start * self.width, part.stop * self.width)
        return dropout_scales(self.uses.dropout_key, self.rules.dropout, values).view(len(part), self.width)
