"""The traced lookup on a GPU. Its uses come sorted, since a whole block of steps is sorted at once."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kgtrain.kernels.gpu import rows, uses
from kgtrain.kernels.hashing import dropout_threshold
from kgtrain.kernels.lookup import Lookup, RowKernels
from kgtrain.kernels.types import Runs

# A tile of rows has to fit in a program's registers.
_WIDEST_SUM, _TILE = 1024, 4
# A warp reads fastest with four floats for each of its 32 threads.
_FLOATS_PER_WARP = 128


class Launcher(RowKernels, Protocol):
    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None: ...


@dataclass(frozen=True)
class Blocks:
    """How a row is cut among programs and warps. It is fixed: autotuning would rerun updates that work in place."""

    count: int
    size: int

    @classmethod
    def of(cls, columns: int, most: int) -> "Blocks":
        size = min(most, next_power_of_2(columns))
        return cls(cdiv(columns, size), size)

    @classmethod
    def of_halves(cls, width: int) -> "Blocks":
        return cls.of(cdiv(width, 2), 512)

    @property
    def options(self) -> dict[str, int]:
        return {"BLOCK": self.size, "num_warps": min(8, max(1, self.size // _FLOATS_PER_WARP))}


class TritonLookup(Lookup):
    """The reference documents each method."""

    kernels: Launcher

    @property
    def arguments(self) -> tuple[Tensor, Tensor, Tensor]:
        """With which a kernel takes a use."""
        return *self.rows, self.uses.dropout_key

    @property
    def taking(self) -> dict[str, Any]:
        """The constants of a kernel that takes uses."""
        options = Blocks.of_halves(self.width).options
        return options | {"WIDTH": self.width, "DROPOUT": dropout_threshold(self.rules.dropout)}

    def giving(self, penalised: bool) -> dict[str, Any]:
        power = self.rules.power if penalised and self.uses.penalties is not None else 0
        return self.taking | {"POWER": float(power), "COMPLEX": self.rules.is_complex}

    def grid(self, part: range) -> tuple[int, int]:
        return len(part), Blocks.of_halves(self.width).count

    def _copy(self, part: range, out: Tensor) -> None:
        self.kernels.launch(uses.take, self.grid(part), *self.arguments, out, part.start, **self.taking)

    def give(self, part: range, grad: Tensor, penalised: bool) -> None:
        constants = self.giving(penalised)
        if constants["DROPOUT"] or constants["POWER"]:
            arguments = *self.arguments, self.uses.penalties, self.grads, self.kernels.tally, part.start
            self.kernels.launch(uses.give, self.grid(part), *arguments, **constants)

    def update(self) -> None:
        assert self.table is not None
        blocks, per_coordinate = Blocks.of(self.width, _WIDEST_SUM), self.table[1].shape[1] > 1
        if blocks.count > 1 and not per_coordinate:  # No program could move its block before all have summed theirs.
            return super().update()
        runs = self.runs
        summing = _sum_windows(self.kernels, runs, self.grads, self.rules.square_width > 0)
        constants = blocks.options | {"PER_COORDINATE": per_coordinate, "WIDTH": self.width, "TILE": _TILE}
        grid = len(runs.ids), blocks.count
        return self.kernels.launch(rows.update, grid, *summing, runs.ids, *self.table, self.uses.lr, **constants)


def sum_runs(kernels: Launcher, runs: Runs, grads: Tensor, sums: Tensor, squares: Tensor) -> None:
    (count, width), square_width = sums.shape, squares.shape[1]
    blocks = Blocks.of(width, _WIDEST_SUM)
    # A row's mean square comes in a share from each of its blocks.
    shares = kernels.buffers.get("shares of squares", count, blocks.count) if square_width == 1 < blocks.count else None
    outputs = sums, (squares if shares is None else shares) if square_width else None
    constants = blocks.options | {"PER_COORDINATE": square_width > 1, "WIDTH": width, "TILE": _TILE}
    summing = _sum_windows(kernels, runs, grads, square_width > 0)
    kernels.launch(rows.merge, (count, blocks.count), *summing, *outputs, **constants)
    if shares is not None:
        torch.sum(shares, 1, keepdim=True, out=squares)


def _sum_windows(kernels: Launcher, runs: Runs, grads: Tensor, with_squares: bool) -> tuple[Tensor | None, ...]:
    """Gives the arguments with which a kernel then sums each run."""
    windows, width = len(grads) // rows.WINDOW, grads.shape[1]
    buffers = kernels.buffers
    sums = buffers.get("window sums", max(1, windows), width)
    squares = buffers.get("window squares", max(1, windows), width) if with_squares else None
    if windows:
        blocks = Blocks.of(width, 128)
        arguments = runs.order, runs.of_use, grads, sums, squares
        kernels.launch(rows.sum_windows, (windows, blocks.count), *arguments, WIDTH=width, BLOCK=blocks.size)
    return runs.order, runs.starts, grads, sums, squares
