"""The public embedding table, for a user's own torch code. Autograd fills the trace that a fused step fills by hand."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from kgtrain.kernels import select_kernels
from kgtrain.kernels.buffers import zeros
from kgtrain.kernels.types import MergedGradients
from kgtrain.tables.row_gradients import RowGradients
from kgtrain.tables.store import TableData
from kgtrain.tables.traced import without_frozen


class _TracedLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _hook: Tensor, table: "EmbeddingTable", ids: Tensor) -> Tensor:
        ctx.table, ctx.ids, ctx.trace, ctx.grad = table, ids.flatten(), table._trace, None
        return table._rows(ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        table = ctx.table
        if ctx.trace is not table._trace:
            raise RuntimeError("these rows were looked up before the table's last update. Look them up again.")
        grad = grad.reshape(len(ctx.ids), table.weight.shape[1])
        if table.scale_grad_by_freq:
            _, inverse, counts = ctx.ids.unique(return_inverse=True, return_counts=True)
            grad = grad / counts[inverse, None]
        if ctx.grad is None:
            ctx.grad = grad.clone(memory_format=torch.contiguous_format)
            ctx.trace.append((ctx.ids, ctx.grad))
        else:
            ctx.grad += grad
        return None, None, None


class EmbeddingTable:
    """A float32 table whose lookups are traced, and whose update touches only the rows that were looked up.

    `optimizer` and `repeats` are those of the `train` settings. `padding_idx` and `scale_grad_by_freq` mean what
    they do in `torch.nn.Embedding`. Rows start from a normal distribution of deviation `init`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        optimizer: Literal["row_adagrad", "adagrad"] = "row_adagrad",
        repeats: Literal["sum", "separate"] = "sum",
        padding_idx: int | None = None,
        scale_grad_by_freq: bool = False,
        init: float = 1.0,
        seed: int | None = None,
        device: torch.device | str = "cpu",
        kernels: Literal["auto", "reference"] = "auto",
    ) -> None:
        for name, value, choices in (
            ("optimizer", optimizer, ("row_adagrad", "adagrad")),
            ("repeats", repeats, ("sum", "separate")),
            ("kernels", kernels, ("auto", "reference")),
        ):
            if value not in choices:
                raise ValueError(f"{name} must be {choices[0]!r} or {choices[1]!r}, not {value!r}")
        if num_embeddings < 1 or embedding_dim < 1:
            raise ValueError(f"a table needs at least one row and column, not {num_embeddings} x {embedding_dim}")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise IndexError(f"padding_idx {padding_idx} is outside a table of {num_embeddings} rows")
        widths = embedding_dim, embedding_dim if optimizer == "adagrad" else 1
        data = TableData(*(zeros((num_embeddings, width), torch.device(device)) for width in widths))
        generator = None if seed is None else torch.Generator(data.weights.device).manual_seed(seed)
        data.weights.normal_(0, init, generator=generator)
        frozen = None
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        if self.padding_idx is not None:
            data.weights[self.padding_idx] = 0
            frozen = torch.arange(num_embeddings, device=device) == self.padding_idx
        self.scale_grad_by_freq = scale_grad_by_freq
        self._data, self._frozen = data, frozen
        self._kernels = select_kernels(data.weights.device, reference=kernels == "reference")
        self._square_width = data.accumulators.shape[1] if repeats == "separate" else 0
        self._trace: list[tuple[Tensor, Tensor]] = []  # ids and their gradients
        # Autograd calls a backward pass only if some input asks for a gradient.
        self._hook = torch.empty(0, requires_grad=True)

    @classmethod
    def from_pretrained(cls, weight: Tensor, **options: Any) -> "EmbeddingTable":
        """A table that starts from a copy of (rows, width) `weight`, its padding row included."""
        if weight.dim() != 2:
            raise ValueError(f"weight must be (rows, width), not {tuple(weight.shape)}")
        defaults: dict[str, Any] = {"device": weight.device, "seed": 0}
        table = cls(weight.shape[0], weight.shape[1], **defaults | options)
        table.weight.copy_(weight.detach())
        return table

    @property
    def weight(self) -> Tensor:
        """The (rows, width) values themselves, not a copy."""
        return self._data.weights

    @property
    def accumulator(self) -> Tensor:
        """Adagrad's state: (rows, 1), or (rows, width) per coordinate."""
        return self._data.accumulators

    def __call__(self, ids: Any, *, trace: bool = True) -> Tensor:
        """Integer ids of any shape give (..., width). With `trace=False` or under `no_grad`, nothing is noted."""
        ids = torch.as_tensor(ids, device=self.weight.device)
        if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
            raise TypeError(f"ids must be integers, not {ids.dtype}")
        ids = ids.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
        if ids.numel():
            for extreme in map(int, ids.aminmax()):
                if not 0 <= extreme < len(self.weight):
                    raise IndexError(f"id {extreme} is outside a table of {len(self.weight)} rows")
        if trace and torch.is_grad_enabled() and ids.numel():
            return _TracedLookup.apply(self._hook, self, ids)
        return self._rows(ids)

    def _rows(self, ids: Tensor) -> Tensor:
        rows = self.weight.new_empty(*ids.shape, self.weight.shape[1])
        self._kernels.gather(self.weight, ids.flatten(), rows.view(-1, self.weight.shape[1]))
        return rows

    def gradient(self) -> RowGradients:
        """The traced gradient so far, with repeats summed. The trace stays as it is."""
        if not self._trace:
            return RowGradients(self.weight.new_empty(0, dtype=torch.int64), self.weight[:0], len(self.weight))
        merged = self._merged(keep=True)
        ids, order = merged.ids.sort()
        return RowGradients(ids[ids >= 0], merged.sums[order[ids >= 0]], len(self.weight))

    def update(self, lr: float) -> None:
        """Apply Adagrad to the traced rows, and clear the trace."""
        if not 0 <= lr < math.inf:
            raise ValueError(f"lr must be finite and not negative, not {lr}")
        if self._trace:
            self._kernels.adagrad(*self._data, self._merged(keep=False), lr)
        self.zero_grad()

    def zero_grad(self) -> None:
        """Clear the trace without applying it."""
        self._trace = []

    def _merged(self, *, keep: bool) -> MergedGradients:
        """The trace with repeats summed. Merging works in place, unless told to `keep` the trace intact."""
        if len(self._trace) == 1 and not keep:
            ids, grads = self._trace[0]
        else:
            ids, grads = (torch.cat(parts) for parts in zip(*self._trace, strict=True))
        return without_frozen(self._kernels.merge(ids, grads, self._square_width), self._frozen)
