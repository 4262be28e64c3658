"""The ways to run a block of steps. Two can replay CUDA graphs, since a launch from Python outlasts most kernels."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from kgtrain.devices.cuda_runtime import Recorder

RunBlock = Callable[[range], None]


class Steps(Protocol):
    """The work. No part that is recorded may wait for the device."""

    device: torch.device

    def draw(self, steps: Tensor) -> tuple[list[Any], Tensor]:
        """What each of (K,) steps needs, and their (K,) numbers of examples."""

    def count(self, examples: Tensor) -> None:
        """Add those of the steps that are taken to the total."""

    def prefetch(self, drawn: Any) -> None: ...

    def take(self, drawn: Any) -> None:
        """Train on one of those."""


class Slots(Protocol):
    """Two places on the device, which the gradients of a few steps fill in turn."""

    steps_per_slot: int

    def open(self, first_step: int) -> None:
        """The next steps are those of the block from this one on. It is recorded with them."""

    def fill(self, slot: int, take_steps: Callable[[], None]) -> None:
        """Call the function once the slot is free, and send the slot on."""


def recorded(recorder: Recorder | None, function: Callable[[], None]) -> Callable[[], None]:
    return recorder.record(function)[0] if recorder else function


class Launches:
    """Every kernel is launched from Python."""

    def __init__(self, work: Steps, device: torch.device, ahead: int) -> None:
        """Drawing twenty steps costs no more than drawing one, so at least `ahead` are drawn, in case they follow."""
        self._work, self._device, self._ahead, self._drawn = work, device, ahead, range(0)

    def __call__(self, steps: range) -> None:
        if not (self._ahead and steps.start in self._drawn and steps[-1] in self._drawn):
            self._drawn = range(steps.start, max(steps.stop, steps.start + self._ahead))
            numbers = torch.arange(self._drawn.start, self._drawn.stop, device=self._device)
            self._block, self._examples = self._work.draw(numbers)
        part = slice(steps.start - self._drawn.start, steps.stop - self._drawn.start)
        self._work.count(self._examples[part])
        for drawn, following in pairwise([*self._block[part], None]):
            if following:
                self._work.prefetch(following)
            self._work.take(drawn)


class BlockReplay:
    """Each block of steps is one graph, which draws the batches too. There is a graph for each power of two."""

    def __init__(self, work: Steps, recorder: Recorder, longest: int) -> None:
        self._first = torch.zeros((), dtype=torch.int64, device=work.device)

        def train(count: int) -> None:
            block, examples = work.draw(self._first + torch.arange(count, device=work.device))
            work.count(examples)
            for drawn in block:
                work.take(drawn)

        # The longest comes first, so that the others find its memory free.
        counts = [2**power for power in reversed(range(longest.bit_length()))]
        self._graphs = {count: recorder.record(partial(train, count))[0] for count in counts}

    def __call__(self, steps: range) -> None:
        for count, replay in self._graphs.items():
            while len(steps) >= count:
                self._first.fill_(steps.start)
                replay()
                steps = steps[count:]


class SlotReplay:
    """For gradients that the host must send on: one graph draws a block, and each slot's steps have their own.

    A slot is always filled, so the steps after the last must be idle ones.
    """

    def __init__(self, work: Steps, slots: Slots, recorder: Recorder | None, longest: int) -> None:
        self._slots, self._first = slots, torch.zeros((), dtype=torch.int64, device=work.device)
        block: list[Any] = []

        def draw() -> None:
            block[:], examples = work.draw(self._first + torch.arange(longest, device=work.device))
            work.count(examples)

        def take(first: int) -> None:
            slots.open(first)
            for drawn in block[first : first + slots.steps_per_slot]:
                work.take(drawn)

        self._block = block  # It keeps the memory that the graphs read.
        self._draw = recorded(recorder, draw)
        self._takes = [recorded(recorder, partial(take, first)) for first in range(0, longest, slots.steps_per_slot)]

    def __call__(self, steps: range) -> None:
        self._first.fill_(steps.start)
        self._draw()
        for turn, take in enumerate(self._takes[: -(-len(steps) // self._slots.steps_per_slot)]):
            self._slots.fill(turn % 2, take)
