"""A card's side of a queue: a step sums its gradients straight into a slot on the card, grouped by their owners.

A block's ids are known before it runs, so the grouping costs a step nothing.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kgtrain.devices.choosing import accelerator
from kgtrain.devices.cuda_runtime import Recorder
from kgtrain.kernels import Kernels
from kgtrain.kernels.lookup import runs_of, starts_of
from kgtrain.kernels.types import MergedGradients, Runs
from kgtrain.parallel.queue import GradientQueue
from kgtrain.parallel.ring import Parcel, Ring
from kgtrain.tables.store import RowStore, TableData
from kgtrain.tables.transfer import MappedStore
from kgtrain.training.replay import Launches, RunBlock, SlotReplay, Steps
from kgtrain.training.transport import Transport


class Outbox(Transport):
    """Two slots of some steps each. A subclass says how they reach the owners, and where the rows are."""

    takes_idle_steps = skips_frozen_rows = True

    def __init__(self, ring: Ring, rows: Mapping[str, int], frozen: Mapping[str, Tensor], longest: int) -> None:
        """`rows` has the size of each table, and `frozen` masks. No block has more than `longest` steps."""
        device = ring.memory.device
        self.ring, self.steps_per_slot, self._rows = ring, len(ring.memory) // 2, rows
        self._frozen = {table: mask.to(device) for table, mask in frozen.items()}
        self._block = torch.zeros(self.block_steps(longest), ring.format.header_bytes, dtype=torch.uint8, device=device)
        self._headers = dict(zip(rows, ring.format.headers(self._block), strict=True))
        self._parcels = [dict(zip(rows, of_step, strict=True)) for of_step in ring.parcels()]
        self._steps = dict.fromkeys(rows, 0)

    def store(self, table: str, data: TableData, kernels: Kernels) -> RowStore:
        return MappedStore(_OutboxStore(data, kernels, self, table), kernels)

    def block_steps(self, longest: int) -> int:
        """Whole pairs of slots, so that the two alternate from one block to the next."""
        return max(longest, 2 * self.steps_per_slot)

    def runner(self, work: Steps, recorder: Recorder | None, longest: int, launches: Launches) -> RunBlock:
        return SlotReplay(work, self, recorder, longest)

    def positions(self, table: str, ids: Tensor) -> Tensor:
        """Where this worker reads those rows."""
        return ids

    def positions_at_owner(self, ids: Tensor) -> Tensor:
        return ids

    def fill(self, slot: int, take_steps: Callable[[], None]) -> None:
        raise NotImplementedError

    def slot(self, number: int) -> Tensor:
        """(steps_per_slot, bytes)"""
        return self.ring.memory[number * self.steps_per_slot :][: self.steps_per_slot]

    def open(self, first_step: int) -> None:
        headers = self._block[first_step : first_step + self.steps_per_slot]
        self.slot(first_step // self.steps_per_slot % 2)[:, : headers.shape[1]].copy_(headers)
        self._steps = dict.fromkeys(self._steps, first_step)

    def announce(self, table: str, ids: Tensor, lr: Tensor) -> Runs:
        """Write the headers of a block with (K, n) ids and (K,) rates."""
        owners, header = self.ring.format.owners, self._headers[table]
        runs = runs_of(ids, self._rows[table], owners)
        is_spare = is_skipped = runs.ids < 0
        if table in self._frozen:
            is_skipped = is_spare | self._frozen[table][runs.ids]
        header.ids[: len(ids)] = torch.where(is_skipped, -1, self.positions_at_owner(runs.ids))
        header.starts[: len(ids)] = starts_of(torch.where(is_spare, owners, runs.ids % owners), owners)
        header.lr[: len(ids)] = lr
        return runs._replace(ids=torch.where(is_spare, -1, self.positions(table, runs.ids)))

    def next_parcel(self, table: str) -> Parcel:
        self._steps[table] += 1
        return self._parcels[(self._steps[table] - 1) % len(self._parcels)][table]


class _OutboxStore(RowStore):
    in_place = False

    def __init__(self, data: TableData, kernels: Kernels, outbox: Outbox, table: str) -> None:
        super().__init__(data, kernels)
        self._outbox, self._table = outbox, table

    def announce(self, ids: Tensor, lr: Tensor) -> Runs:
        return self._outbox.announce(self._table, ids, lr)

    def destination(self) -> tuple[Tensor, Tensor]:
        _, sums, squares = self._outbox.next_parcel(self._table).gradients
        return sums, squares

    def apply(self, gradients: MergedGradients, lr: float | Tensor) -> None:
        """They are in the slot already."""


class HostOutbox(Outbox):
    """For updaters on the host. A side stream copies each step into their pinned ring while the next one runs."""

    def __init__(
        self,
        queue: GradientQueue,
        rows: Mapping[str, int],
        frozen: Mapping[str, Tensor],
        longest: int,
        device: torch.device,
    ) -> None:
        layout = queue.ring.format
        super().__init__(
            Ring(torch.zeros(2, layout.step_bytes, dtype=torch.uint8, device=device), layout), rows, frozen, longest
        )
        self._queue, self._copying = queue, accelerator().side_stream()
        self._filled, self._copied = accelerator().event(), accelerator().event()
        self._unsent = 0

    def fill(self, slot: int, take_steps: Callable[[], None]) -> None:
        """This slot's last copy is over, since it was sent while the other was filled."""
        self._queue.wait_for_turn(self._unsent)
        take_steps()
        self._filled.record()
        self._send_copied()
        with self._copying():
            self._filled.wait()
            self._queue.open_record.copy_(self.slot(slot)[0], non_blocking=True)
            self._copied.record()
        self._unsent = 1
        if not self._queue.depth:
            self._send_copied()

    def flush(self) -> dict[str, float]:
        self._send_copied()
        return self._queue.flush()

    def _send_copied(self) -> None:
        if self._unsent:
            self._copied.synchronize()
            self._queue.send()
            self._unsent = 0
