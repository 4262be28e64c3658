"""Shards on cards that read each other's memory. Each card's updater is a side stream in its worker's process.

A worker reads any row where it lies. It leaves its gradients in a slot on its own card, and every updater takes its own
rows from there. Events order this on the cards, so no kernel spins and no host waits for a card. A stream can only wait
for an event that has been recorded, though, so the hosts meet once for each slot.
"""

import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.devices.choosing import accelerator
from kgtrain.kernels import Kernels
from kgtrain.parallel.jobs import WorkerJob
from kgtrain.parallel.outbox import Outbox
from kgtrain.parallel.queue import POLL_MILLISECONDS, PeerLostError
from kgtrain.parallel.ring import Ring
from kgtrain.tables.store import RowStore, TableData
from kgtrain.training.replay import recorded
from kgtrain.training.sampler import Sampler
from kgtrain.training.scaling import steps_per_slot
from kgtrain.training.transport import Transport

_SENDER = struct.Struct("H")
_LONGEST_MESSAGE = 1024


class Sockets(NamedTuple):
    """One worker's descriptors. Unlike a pipe, a socket can carry the descriptor of a card's memory."""

    incoming: int
    outgoing: Sequence[int]  # to each worker


@contextmanager
def peer_sockets(workers: int) -> Iterator[list[Sockets]]:
    """For children to inherit. They have no name and no port."""
    pairs = [socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(workers)]
    try:
        yield [Sockets(reading.fileno(), [writing.fileno() for _, writing in pairs]) for reading, _ in pairs]
    finally:
        for pair in pairs:
            for end in pair:
                end.close()


class Message(NamedTuple):
    content: bytes
    descriptors: list[int]


class Peers:
    """The workers' hosts. Whatever lists them starts with this one, and goes round."""

    def __init__(self, rank: int, sockets: Sockets, on_wait: Callable[[], None]) -> None:
        self.rank, self.size, self._on_wait = rank, len(sockets.outgoing), on_wait
        self._others = [(rank + offset) % self.size for offset in range(1, self.size)]
        self._incoming = socket.socket(fileno=sockets.incoming)
        self._incoming.settimeout(POLL_MILLISECONDS / 1000)
        self._outgoing = [socket.socket(fileno=sockets.outgoing[other]) for other in self._others]
        # A peer that has left this meeting may already have sent its message for the next.
        self._arrived: dict[int, deque[Message]] = {other: deque() for other in self._others}

    def meet(self, content: bytes = b"", descriptors: Sequence[int] = ()) -> list[Message]:
        """Send a message to each of the others, and wait for theirs."""
        try:
            for peer in self._outgoing:
                socket.send_fds(peer, [_SENDER.pack(self.rank) + content], descriptors)
        except ConnectionError:
            raise PeerLostError from None
        while not all(self._arrived.values()):
            try:
                data, received, _, _ = socket.recv_fds(self._incoming, _LONGEST_MESSAGE, 1)
            except TimeoutError:
                self._on_wait()
            else:
                self._arrived[_SENDER.unpack_from(data)[0]].append(Message(data[_SENDER.size :], received))
        return [messages.popleft() for messages in self._arrived.values()]

    def shared_zeros(self, device: torch.device, size: int, alignment: int) -> Tensor:
        """(workers, at least size) uint8, with a part on each worker's card."""

        def trade(descriptor: int) -> list[int]:
            return [message.descriptors[0] for message in self.meet(descriptors=[descriptor])]

        memory = accelerator().map_parts(device, size, alignment, trade)
        memory[0, :size].zero_()
        accelerator().synchronize()
        self.meet()
        return memory


class _SharedEvents:
    """One event of each worker."""

    def __init__(self, peers: Peers) -> None:
        local = accelerator().event(is_shared=True)
        self.record = local.record
        local.record()  # So that nobody waits for an event that was never recorded.
        self._every = [
            local,
            *(accelerator().open_event(message.content) for message in peers.meet(local.ipc_handle())),
        ]

    def wait(self) -> None:
        for event in self._every:
            event.wait()


class PeerLink:
    """A `Link` through mapped memory. Accumulators stay private to their owner."""

    def __init__(self, job: WorkerJob, peers: Peers, device: torch.device) -> None:
        self.peers, self.device = peers, device
        self.tables: dict[str, TableData] = {}
        self.mapped: dict[str, Tensor] = {}  # by table: all shards, with unmapped rows between them
        for name, table in job.placements.items():
            (rows, width), accumulators = table.shard_shapes(peers.size)
            self.mapped[name] = (
                peers.shared_zeros(device, 4 * rows * width, 4 * width).view(torch.float32).view(-1, width)
            )
            self.tables[name] = TableData(self.mapped[name][:rows], torch.zeros(accumulators, device=device))

    def positions(self, table: str, ids: Tensor) -> Tensor:
        """In `mapped`."""
        size = self.peers.size
        return (ids - self.peers.rank) % size * (len(self.mapped[table]) // size) + ids // size

    def transport(self, job: WorkerJob, sampler: Sampler, kernels: Kernels) -> Transport:
        return PeerOutbox(self, job, sampler.steps_per_block, kernels)

    def fetch(self, table: str, ids: np.ndarray) -> Tensor:
        return self.mapped[table].index_select(0, self.positions(table, torch.tensor(ids).long()).to(self.device))


class PeerOutbox(Outbox):
    """One slot is filled while the updaters empty the other. A step so misses less than two slots of each worker's."""

    def __init__(self, link: PeerLink, job: WorkerJob, longest: int, kernels: Kernels) -> None:
        parallel, peers = job.config.parallel, link.peers
        self._link, self._peers, self._kernels, self._depth = link, peers, kernels, parallel.queue_depth
        layout, steps = job.ring_format(peers.size), 2 * steps_per_slot(parallel.queue_depth)
        memory = peers.shared_zeros(link.device, steps * layout.step_bytes, 1)
        rings = [Ring(part[: steps * layout.step_bytes].view(steps, -1), layout) for part in memory]
        super().__init__(rings[0], job.table_rows, job.frozen, longest)
        self._sources = [ring.parcels() for ring in rings]
        self._filled, self._applied = ([_SharedEvents(peers) for _ in range(2)] for _ in range(2))
        self._updater = accelerator().side_stream()
        # Graphs that run at the same time cannot share their temporaries, so these have a recorder of their own.
        recorder = accelerator().recorder(for_side_stream=True) if parallel.cuda_graph else None
        with recorder.warming_up() if recorder else nullcontext():
            self._update(0)  # The slots are empty.
        self._updates = [recorded(recorder, partial(self._update, slot)) for slot in range(2)]
        accelerator().synchronize()
        peers.meet()
        self._is_drained, self._blocked_seconds, self._staleness = True, 0.0, 0

    def store(self, table: str, data: TableData, kernels: Kernels) -> RowStore:
        return super().store(table, data._replace(weights=self._link.mapped[table]), kernels)

    def positions(self, table: str, ids: Tensor) -> Tensor:
        return self._link.positions(table, ids)

    def positions_at_owner(self, ids: Tensor) -> Tensor:
        return ids // self._peers.size

    def fill(self, slot: int, take_steps: Callable[[], None]) -> None:
        """A meeting lies between each record and the waits for it, and another between those and the next record."""
        self._applied[slot].wait()
        take_steps()
        self._filled[slot].record()
        self._meet()
        with self._updater():
            self._filled[slot].wait()
            self._updates[slot]()
            self._applied[slot].record()
        steps = self.steps_per_slot
        self._staleness += sum(range(steps)) + (0 if self._is_drained else steps * steps)
        self._is_drained = False
        if not self._depth:
            self._drain()

    def flush(self) -> dict[str, float]:
        """The host does not see when an update is applied, so the staleness is the most that it can have been."""
        self._drain()
        counters = {"blocked_seconds": self._blocked_seconds, "staleness": self._staleness}
        self._blocked_seconds, self._staleness = 0.0, 0
        return counters

    def _update(self, slot: int) -> None:
        """One source after another, since two may have the same row."""
        rank, steps = self._peers.rank, self.steps_per_slot
        for step in range(slot * steps, (slot + 1) * steps):
            for source in self._sources:
                for data, (gradients, starts, lr) in zip(self._link.tables.values(), source[step], strict=True):
                    self._kernels.adagrad_span(*data, gradients, starts[rank : rank + 2], lr)

    def _drain(self) -> None:
        self._meet()
        for events in self._applied:
            events.wait()
        self._is_drained = True

    def _meet(self) -> None:
        started = time.perf_counter()
        self._peers.meet()
        self._blocked_seconds += time.perf_counter() - started
