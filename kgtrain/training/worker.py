"""A worker runs its share of a range of steps. A `Team` is all the workers of a run, as the loop sees them."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from kgtrain.config import Config
from kgtrain.kernels import Kernels
from kgtrain.kernels.devices import accelerator
from kgtrain.models import Model
from kgtrain.tables.store import RowStore
from kgtrain.tables.traced import TracedTable
from kgtrain.training.sampler import Batch, Sampler
from kgtrain.training.step import Step

# The share of the rate, by the share of the run that is done.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    # Adagrad divides by a root that grows like that of the steps, so the real step falls about linearly.
    "arch": lambda done: (1 - done) * (1 + 15 * done) ** 0.5,
}


@dataclass
class Totals:
    """What one worker did in some steps. Totals add up."""

    steps: int = 0
    examples: int = 0
    loss: float = 0.0  # summed over the examples
    seconds: float = 0.0
    # What a queue or a network measures: "blocked_seconds", "staleness" summed over the steps, and the like.
    counters: dict[str, float] = field(default_factory=dict)

    def describe(self) -> dict[str, float]:
        """For the log."""
        fields = {"steps": self.steps, "examples_per_second": self.examples / (self.seconds or 1), **self.counters}
        return fields | ({"staleness": fields["staleness"] / max(1, self.steps)} if "staleness" in fields else {})

    def __add__(self, other: "Totals") -> "Totals":
        names = self.counters | other.counters
        return Totals(
            self.steps + other.steps,
            self.examples + other.examples,
            self.loss + other.loss,
            self.seconds + other.seconds,
            {name: self.counters.get(name, 0) + other.counters.get(name, 0) for name in names},
        )


class Team(Protocol):
    size: int

    def run(self, steps: range) -> list[Totals]:
        """Train these steps. On return every update is in the tables, and no worker is running."""

    def check(self) -> None:
        """Raise if a member has failed. For long work between runs."""


class Worker:
    """Worker `rank` of `size` takes every step whose number modulo `size` is `rank`. Alone, it is its own `Team`."""

    def __init__(
        self,
        config: Config,
        model: Model,
        sampler: Sampler,
        stores: Mapping[str, RowStore],
        kernels: Kernels,
        total_steps: int,
        *,
        frozen: Mapping[str, Tensor] | None = None,
        rank: int = 0,
        size: int = 1,
        own_examples: bool = False,
        on_step: Callable[[], Any] = lambda: None,
    ) -> None:
        """With `own_examples`, the sampler holds only this worker's examples, and so counts only its steps."""
        self.config, self.sampler, self.stores = config, sampler, stores
        self.kernels, self.device = kernels, kernels.device
        self.total_steps, self.rank, self.size = total_steps, rank, size
        self.own_examples, self.on_step = own_examples, on_step
        masks = {name: mask.to(self.device) for name, mask in (frozen or {}).items()}
        separate = config.train.repeats == "separate"
        tables = {
            name: TracedTable(store, kernels, separate=separate, frozen=masks.get(name))
            for name, store in stores.items()
        }
        self.step = Step(config, model, tables, kernels)
        self._replay: Callable[..., Tensor] | None = None

    def lr(self, step: int) -> float:
        return self.config.train.lr * _SCHEDULES[self.config.train.schedule](min(1, step / self.total_steps))

    def warm_up(self) -> None:
        """Compile the kernels and fill the buffers."""
        batch = next(self.sampler.batches(range(1))).as_padding()
        self.step(self._on_device(batch), batch, 0.0)
        self._flush()
        if self.config.parallel.cuda_graph:

            def step(lr: Tensor, *parts: Tensor) -> Tensor:
                return torch.as_tensor(self.step(batch := Batch._make((*parts, None)), batch, lr))

            self._replay = accelerator().capture(step, torch.zeros((), device=self.device), *batch.tensors)

    def run(self, steps: range) -> list[Totals]:
        started = time.perf_counter()
        mine = steps[(self.rank - steps.start) % self.size :: self.size]
        sampled = range(mine.start // self.size, mine.start // self.size + len(mine)) if self.own_examples else mine
        loss = torch.zeros((), dtype=torch.float64, device=self.device)
        examples = torch.zeros_like(loss)
        for step, (stored, following) in zip(mine, pairwise(chain(self.sampler.batches(sampled), [None])), strict=True):
            assert stored is not None
            if following is not None:
                for name, store in self.stores.items():
                    store.prefetch(following.ids(name))
            batch = self._on_device(stored)
            lr = self.lr(step)
            loss += self._replay(lr, *batch.tensors) if self._replay else self.step(batch, stored, lr)
            examples += batch.present.sum()
            self.on_step()
        self._flush()
        # The only wait for the device. A value that was not finite in any step has made the total so too.
        total_loss, total_examples = torch.stack([loss, examples]).tolist()
        seconds = time.perf_counter() - started
        return [Totals(len(mine), round(total_examples), total_loss * self.config.train.batch_size, seconds)]

    def check(self) -> None:
        pass

    def _on_device(self, batch: Batch) -> Batch:
        if batch.present.device == self.device:
            return batch
        around = batch.neighbourhood and batch.neighbourhood.to(self.device)
        return Batch._make((*self.kernels.bus.upload(*batch.tensors)(), around))

    def _flush(self) -> None:
        for store in self.stores.values():
            store.flush()
