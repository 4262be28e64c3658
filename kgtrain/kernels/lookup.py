"""A traced lookup in plain torch: the reference for the numba and Triton ones."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kgtrain.kernels import formulas
from kgtrain.kernels.buffers import Buffers
from kgtrain.kernels.hashing import dropout_scales
from kgtrain.kernels.types import MergedGradients, RowRules, Rows, Runs, Uses, ValueAndGrad

if TYPE_CHECKING:
    from kgtrain.kernels.reference import Kernels


def runs_of(ids: Tensor, rows: int) -> Runs:
    """Group equal ones among (..., n) ids, of which at most `rows` are distinct. Leading axes are separate steps.

    No shape depends on how many ids are distinct.
    """
    room = min(rows, ids.shape[-1])
    ordered, order = ids.sort(stable=True)
    numbers = (ordered != torch.cat([ordered[..., :1], ordered[..., :-1]], dim=-1)).cumsum(-1)
    wanted = torch.arange(room + 1, device=ids.device).expand(*ids.shape[:-1], -1).contiguous()
    distinct = ids.new_full((*ids.shape[:-1], room), -1).scatter_(-1, numbers, ordered)
    return Runs(
        distinct, order, torch.searchsorted(numbers, wanted), torch.empty_like(ids).scatter_(-1, order, numbers)
    )


class Lookup:
    """One step's uses of one table. Each use is taken once, and is given its gradient once."""

    def __init__(
        self,
        kernels: "Kernels",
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
        return self.kernels.merge(self.uses.ids, self.grads, self.rules.square_width)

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
