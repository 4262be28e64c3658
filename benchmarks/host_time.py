"""The host's share of a step with a host table, timed without a card: the real stores and queue, around no compute."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import workload
from common import ONE_WORKER
from torch import Tensor

from kgtrain.kernels.bus import Arrival, Bus
from kgtrain.kernels.devices import CPU
from kgtrain.kernels.types import MergedGradients
from kgtrain.parallel.memory import SharedMemory
from kgtrain.parallel.queue import DeviceQueue, GradientQueue, Mailbox, Ring, RowFormat, make_mailboxes, receive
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

    def download_into(self, targets: Sequence[Tensor], tensors: Sequence[Tensor]) -> Arrival:
        return list


class IdleUpdater(NamedTuple):
    ring: Ring
    mailbox: Mailbox

    def serve(self, control: Connection) -> None:
        control.send(None)
        for _ in receive([self.ring], self.mailbox, 1, list):
            pass


def _block(worker: Worker, copying: GradientQueue, pinned: DeviceQueue) -> Counter[str]:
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
            timed("worker, not pinned", copying.put, table, gradients, LR)
            pinned.put(table, gradients, LR)
            timed("a lone updater", store.apply, gradients, LR)
            timed("one of four updaters", store.apply, gradients._replace(ids=ids.where(ids % 4 == 0, -1)), LR)
        timed("worker, pinned", pinned.sender())
    return milliseconds


def measure_host_time() -> dict[str, float]:
    """The least milliseconds a step, of three blocks."""
    with (
        workload.ready_workers(workload.settings("ComplEx", *ONE_WORKER)) as worker,
        SharedMemory() as memory,
        Supervisor(memory, 2, 60) as supervisor,
    ):
        formats = [RowFormat(WIDTH, 0, min(USES, len(store.data.weights))) for store in worker.stores.values()]
        ends = []
        for _ in range(2):
            ring, ((sender,), (receiver,)) = Ring.of(memory, formats, 1), make_mailboxes(1, 1)
            supervisor.start("updater", IdleUpdater(ring, receiver), [receiver.incoming, *receiver.outgoing], 1)
            ends.append((ring, sender))
        supervisor.wait_until_ready()
        queues = GradientQueue(*ends[0], 1, list), DeviceQueue(*ends[1], 1, list, IdleBus())
        blocks = [_block(worker, *queues) for _ in range(3)]
    return {name: min(block[name] for block in blocks) for name in blocks[0]}
