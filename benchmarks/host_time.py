"""The host's share of a step with a host table, timed without a card: the real stores and queue, around no compute."""

import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import workload
from common import ONE_WORKER
from torch import Tensor

from kgtrain.devices.bus import Bus
from kgtrain.devices.choosing import CPU
from kgtrain.kernels.types import MergedGradients
from kgtrain.parallel.memory import SharedMemory
from kgtrain.parallel.queue import GradientQueue, Mailbox, make_mailboxes, receive
from kgtrain.parallel.ring import Ring, RingFormat, RowFormat
from kgtrain.parallel.supervisor import Supervisor
from kgtrain.tables.transfer import TransferStore
from kgtrain.training.worker import Worker

STEPS, USES, WIDTH = 64, 3000, 400
LR = torch.tensor(0.1)


class IdleBus(Bus):
    """A card moves the bytes by itself, and torch reuses its staging buffers."""

    def __init__(self) -> None:
        super().__init__(CPU)
        self._staging = torch.zeros(USES, WIDTH)

    def staging(self, *shape: int) -> Tensor:
        return self._staging[: shape[0]]


class IdleUpdater(NamedTuple):
    ring: Ring
    mailbox: Mailbox

    def serve(self, control: Connection) -> None:
        control.send(None)
        for _ in receive([self.ring], self.mailbox, list):
            pass


def _block(worker: Worker, queue: GradientQueue) -> Counter[str]:
    milliseconds: Counter[str] = Counter()

    def timed(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        started = time.thread_time()  # Which leaves out any wait for the updater.
        result = function(*arguments)
        milliseconds.update({name: 1e3 * (time.thread_time() - started) / STEPS})
        return result

    worker.kernels.bus, values = IdleBus(), torch.randn(USES, WIDTH) / 1000
    for drawn in timed("worker, not pinned", worker.draw, torch.arange(STEPS))[0]:
        for table, (name, store) in enumerate(worker.stores.items()):
            ids = drawn.stored[name].ids
            timed("worker, not pinned", TransferStore(store, worker.kernels, worker.kernels, overlap=False).lookup, ids)
            ids = ids.unique()
            gradients = MergedGradients(ids, values[: len(ids)], values[: len(ids), :0])
            timed("worker, not pinned", queue.put, table, gradients, LR)
            timed("a lone updater", store.apply, gradients, LR)
            own = ids[ids % 4 == 0]
            timed(
                "one of four updaters",
                store.apply,
                MergedGradients(own, *(part[: len(own)] for part in gradients[1:])),
                LR,
            )
        timed("worker, pinned", queue.send)
        timed("worker, pinned", queue.wait_for_turn)
    return milliseconds


def measure_host_time() -> dict[str, float]:
    """The least milliseconds a step, of three blocks."""
    with (
        workload.ready_workers(workload.settings("ComplEx", *ONE_WORKER)) as worker,
        SharedMemory() as memory,
        Supervisor(memory, 1, 60) as supervisor,
    ):
        layout = RingFormat([RowFormat(WIDTH, 0, min(USES, len(of.data.weights))) for of in worker.stores.values()], 1)
        ring, ((sender,), (receiver,)) = (
            Ring(memory.zeros((2, layout.step_bytes), torch.uint8), layout),
            make_mailboxes(1, 1),
        )
        supervisor.start("updater", IdleUpdater(ring, receiver), [receiver.incoming, *receiver.outgoing], 1)
        supervisor.wait_until_ready()
        queue = GradientQueue(ring, list(worker.stores), sender, 1, list)
        blocks = [_block(worker, queue) for _ in range(3)]
    return {name: min(block[name] for block in blocks) for name in blocks[0]}
