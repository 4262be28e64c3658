"""A worker runs its share of a range of steps. A `WorkerGroup` is all the workers of a run, as the loop sees them."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kgtrain.config.schema import Config
from kgtrain.devices.choosing import accelerator
from kgtrain.kernels import Kernels
from kgtrain.kernels.trees import Tree, map_tensors, unstacked
from kgtrain.kernels.types import Uses
from kgtrain.models import Model
from kgtrain.tables.store import RowStore
from kgtrain.training.inputs import Inputs, block_inputs, block_uses, with_ids
from kgtrain.training.neighbours import Neighbourhood
from kgtrain.training.replay import Launches, RunBlock
from kgtrain.training.sampler import Batch, Sampler
from kgtrain.training.step import Step
from kgtrain.training.transport import Transport

# The share of the rate, by the share of the run that is done.
_SCHEDULES: dict[str, Callable[[Tensor], Tensor]] = {
    "constant": torch.ones_like,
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


class WorkerGroup(Protocol):
    size: int

    def run(self, steps: range) -> list[Totals]:
        """Train these steps. On return every update is in the tables, and no worker is running."""

    def check(self) -> None:
        """Raise if a member has failed. For long work between runs."""


class Drawn(NamedTuple):
    """One step, ready to be taken."""

    inputs: Inputs
    stored: dict[str, Uses]  # `inputs.uses` on the tables' side of the bus
    neighbourhood: Neighbourhood | None


def nothing() -> None:
    pass


class Worker:
    """One of a run's workers. Alone, it is its own `WorkerGroup`."""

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
        on_progress: Callable[[], Any] = nothing,
        transport: Transport | None = None,
        draws_ahead: int = 0,
    ) -> None:
        """`transport` is the one that made the stores."""
        self.config, self.model, self.sampler, self.stores = config, model, sampler, stores
        self.kernels, self.device = kernels, kernels.device
        self.total_steps, self.rank, self.size = total_steps, rank, config.parallel.workers * config.parallel.ranks
        self.on_progress, self.transport = on_progress, transport or Transport()
        self.step = Step(config, model, sampler.layout, stores, kernels, frozen or {})
        self._examples = torch.zeros((), dtype=torch.float64, device=sampler.device)
        self._block_steps = sampler.steps_per_block
        self._launches = Launches(self, sampler.device, min(draws_ahead, self._block_steps))
        self._train_block: RunBlock = self._launches
        # With a transport that takes idle steps, they are those from this one on.
        self._idle_from = torch.zeros((), dtype=torch.int64, device=sampler.device)

    def lr(self, steps: Tensor) -> Tensor:
        done = (steps.double() / self.total_steps).clamp(max=1)
        return self.config.train.lr * _SCHEDULES[self.config.train.schedule](done)

    def warm_up(self) -> None:
        """Compile the kernels, fill the buffers and record the graphs. No row changes."""
        self.drop_graphs()
        recorder = accelerator().recorder() if self.config.parallel.cuda_graph else None
        with recorder.warming_up() if recorder else nullcontext():
            first = torch.zeros(1, dtype=torch.int64, device=self.sampler.device)
            (drawn,), _ = self.draw(first, idle=True)
            self.take(drawn)
            self._flush()
        if recorder or self.transport.takes_idle_steps:
            own_steps = math.ceil(self.total_steps / self.size)
            longest = min(self.sampler.steps_per_block, 2 ** (own_steps.bit_length() - 1))
            self._block_steps = self.transport.block_steps(longest)
        self._train_block = self.transport.runner(self, recorder, self._block_steps, self._launches)

    def drop_graphs(self) -> None:
        self._train_block = self._launches

    def share(self, steps: range) -> range:
        """This worker's part of all the workers' steps, as its sampler numbers them."""
        if self.sampler.owner is not None:  # Its step n is the run's step n * size + rank.
            return range(*(-((self.rank - end) // self.size) for end in (steps.start, steps.stop)))
        return steps[len(steps) * self.rank // self.size : len(steps) * (self.rank + 1) // self.size]

    def run(self, steps: range) -> list[Totals]:
        real = taken = self.share(steps)
        if self.config.parallel.is_sharded:  # Each worker serves the others in every step, so all take equally many.
            taken = range(real.start, real.start + math.ceil(len(steps) / self.size))
        self._idle_from.fill_(real.stop)
        totals = self.train([taken])
        while taken := self.transport.make_room(taken):
            self.warm_up()
            totals += self.train([taken])
        return [replace(totals, steps=len(real))]

    def train(self, shares: Iterable[range]) -> Totals:
        started, count = time.perf_counter(), 0
        self.kernels.tally.zero_()
        self._examples.zero_()
        for steps in shares:
            count += len(steps)
            for start in range(0, len(steps), self._block_steps):
                self._train_block(steps[start : start + self._block_steps])
                self.on_progress()
        measured = self._flush()
        # The only wait for a table on the device. A value that was not finite in any step has made the total so too.
        loss = self.kernels.tally.sum().item() * self.config.train.batch_size
        return Totals(count, round(self._examples.item()), loss, time.perf_counter() - started, measured)

    def check(self) -> None:
        pass

    def draw(self, steps: Tensor, *, idle: bool = False) -> tuple[list[Drawn], Tensor]:
        """The (K,) steps of one block, and their (K,) numbers of examples. An idle step changes no row."""
        block = self.sampler.block(steps)
        lr = self.lr(steps if self.sampler.owner is None else steps * self.size + self.rank)
        uses = block_uses(block, lr, self.model)
        uses = {name: of._replace(runs=self.stores[name].announce(of.ids, of.lr)) for name, of in uses.items()}
        if idle or self.transport.takes_idle_steps:
            block = block.padded(self.transport.carried(steps, steps < (0 if idle else self._idle_from)))
        return self._prepared(block, uses), block.present.sum((1, 2), dtype=torch.float64)

    def count(self, examples: Tensor) -> None:
        self._examples += examples.sum()

    def _prepared(self, block: Batch, uses: dict[str, Uses]) -> list[Drawn]:
        inputs = stored = block_inputs(block, uses, self.sampler.layout, self.config, self.model)
        if self.model.encoder:
            pairs = zip(unstacked(inputs), self.sampler.each_of(block), strict=True)
            return [self._with_neighbourhood(*pair) for pair in pairs]
        inputs = self._on_device(inputs)
        if self.config.parallel.devices != "cpu":
            inputs = inputs.with_runs({name: len(store.data.weights) for name, store in self.stores.items()})
        each = list(unstacked(inputs))
        of_stores = unstacked(stored.uses) if self.sampler.device != self.device else (step.uses for step in each)
        return [Drawn(*pair, None) for pair in zip(each, of_stores, strict=True)]

    def _with_neighbourhood(self, inputs: Inputs, batch: Batch) -> Drawn:
        inputs = inputs._replace(uses=with_ids(inputs.uses, batch.ids))
        return Drawn(self._on_device(inputs), inputs.uses, self._on_device(batch.neighbourhood))

    def take(self, drawn: Drawn) -> None:
        self.step(*drawn)

    def prefetch(self, drawn: Drawn) -> None:
        """A hint that this step comes after the next."""
        self.on_progress()
        for name, uses in drawn.stored.items():
            self.stores[name].prefetch(uses.ids)

    def _on_device(self, tree: Tree) -> Tree:
        if self.sampler.device == self.device:
            return tree
        return map_tensors(lambda tensor: self.kernels.bus.upload(tensor)()[0], tree)

    def _flush(self) -> dict[str, float]:
        for store in self.stores.values():
            store.flush()
        return self.transport.flush()
