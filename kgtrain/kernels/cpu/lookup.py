"""The traced lookup on a CPU. It keeps no gradient for each use, but only a sum for each row that needs one."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kgtrain.kernels.cpu import rows, uses
from kgtrain.kernels.hashing import dropout_threshold
from kgtrain.kernels.lookup import Lookup
from kgtrain.kernels.types import MergedGradients, ValueAndGrad

# Stands for an argument that is left out. None would need a compilation of its own.
NO_ROWS = np.empty((0, 0), np.float32)


def arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in tensors]


class NumbaLookup(Lookup):
    """With a `table`, that must also be the source of the rows. The reference documents each method."""

    @cached_property
    def _slots(self) -> tuple[np.ndarray, np.ndarray]:
        """Each use's slot, and the id of each entry that the slots name."""
        if runs := self.uses.runs:
            return runs.of_use.numpy().astype(np.int32), runs.ids.numpy()
        ids, array = self.uses.ids.numpy(), self.buffers.array
        hashed = array("hash table", rows.hash_table_size(len(ids)), dtype=torch.int32)
        slots = array("slots", len(ids), dtype=torch.int32)
        distinct = array("distinct ids", len(ids), dtype=torch.int64)
        return slots, distinct[: uses.assign_slots(ids, self.table is not None, hashed, slots, distinct)]

    @cached_property
    def trace(self) -> uses.Trace:
        (slots, ids), rules, penalties = self._slots, self.rules, self.uses.penalties
        source = self.rows.source.numpy()
        room = len(ids) if self.uses.runs else min(len(slots), len(source))
        return uses.Trace(
            source=source,
            positions=self.rows.positions.numpy(),
            dropout_threshold=dropout_threshold(rules.dropout),
            dropout_key=int(self.uses.dropout_key) if rules.dropout else 0,
            penalties=NO_ROWS.ravel() if penalties is None else penalties.numpy(),
            power=float(rules.power),
            is_complex=rules.is_complex,
            accumulators=self.table[1].numpy() if self.table else NO_ROWS,
            lr=float(self.uses.lr.numpy()),
            slots=slots,
            is_filled=np.zeros(len(ids), bool),
            sums=self.buffers.array("sums", room, self.width)[: len(ids)],
            squares=self.buffers.array("squares", room, rules.square_width)[: len(ids)],
        )

    def take(self, name: str, part: range, chunks: int, dtype: torch.dtype = torch.float32) -> ValueAndGrad:
        shape = chunks, len(part) // chunks, self.width
        grad = self.buffers.get(f"{name} gradient", *shape)
        if self._is_start_of_source(part):
            return ValueAndGrad(self.rows.source[: len(part)].view(shape), grad)
        taken = self.buffers.get(name, *shape)
        uses.take(self.trace, part.start, *arrays(taken))
        return ValueAndGrad(taken, grad)

    def _is_start_of_source(self, part: range) -> bool:
        """As when all entities are the candidates, which then need no copy."""
        positions = self.trace.positions[part.start : part.stop]
        is_likely = positions[-1] == len(part) - 1 and not self.rules.dropout
        return is_likely and np.array_equal(positions, np.arange(len(part)))

    def give(self, part: range, grad: Tensor, penalised: bool) -> None:
        self.kernels.add_to_tally(uses.give(self.trace, part.start, *arrays(grad), penalised))

    def merged(self) -> MergedGradients:
        return MergedGradients(*map(torch.from_numpy, (self._slots[1], self.trace.sums, self.trace.squares)))

    def merged_into(self, sums: Tensor, squares: Tensor) -> MergedGradients:
        merged = self.merged()
        return MergedGradients(merged.ids, sums.copy_(merged.sums), squares.copy_(merged.squares))

    def update(self) -> None:
        trace = self.trace
        rows.adagrad(trace.source, trace.accumulators, self._slots[1], trace.sums, trace.squares, trace.lr)
