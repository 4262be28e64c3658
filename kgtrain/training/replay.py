"""Training from CUDA graphs. A launch from Python takes longer than most of a step's kernels run."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from kgtrain.kernels.cuda_runtime import Recorder


class Steps(Protocol):
    """The work to record. No part of it may wait for the device."""

    device: torch.device

    def draw(self, steps: Tensor, stop: Tensor | None = None) -> list[Any]:
        """What each of (K,) steps needs. Those from number `stop` on will not be taken."""

    def take(self, drawn: Any) -> Callable[[], None]:
        """Train on one of those. Gives what the host must then do."""


class BlockReplay:
    """Each block of steps is one graph, which draws the batches too. There is a graph for each power of two."""

    def __init__(self, work: Steps, recorder: Recorder, longest: int) -> None:
        self._first = torch.zeros((), dtype=torch.int64, device=work.device)

        def train(count: int) -> None:
            for drawn in work.draw(self._first + torch.arange(count, device=work.device)):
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


class StepReplay:
    """For a host that has work after each step: one graph draws a block's batches, and each step has its own."""

    def __init__(self, work: Steps, recorder: Recorder, longest: int) -> None:
        self._first, self._stop = torch.zeros(2, dtype=torch.int64, device=work.device)
        self._draw, self._drawn = recorder.record(
            lambda: work.draw(self._first + torch.arange(longest, device=work.device), self._stop)
        )
        self._graphs = [recorder.record(partial(work.take, drawn)) for drawn in self._drawn]

    def __call__(self, steps: range) -> None:
        self._stop.fill_(steps.stop)
        for start in steps[:: len(self._graphs)]:
            self._first.fill_(start)
            self._draw()
            for replay, finish in self._graphs[: steps.stop - start]:
                replay()
                finish()
