"""The owners of shards on one machine: a supervised child process for each card."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from kgtrain.devices.choosing import accelerator, using
from kgtrain.parallel.jobs import Link, WorkerJob
from kgtrain.parallel.memory import SharedMemory
from kgtrain.parallel.network import is_of_lost_peer
from kgtrain.parallel.queue import PeerLostError
from kgtrain.parallel.shards.exchange import ExchangeLink
from kgtrain.parallel.shards.peers import PeerLink, Peers, Sockets, peer_sockets
from kgtrain.parallel.shards.shard import Shard
from kgtrain.parallel.supervisor import PATIENCE_FOR_FILES, START_SECONDS, Supervisor
from kgtrain.training.placement import worker_device
from kgtrain.training.plan import Plan

# The supervisor is the one to notice a stall.
_NEVER = timedelta(days=30)


@dataclass
class _OwnerJob:
    job: WorkerJob
    sockets: Sockets
    meeting_file: str

    def serve(self, control: Connection) -> None:
        device = worker_device(self.job.config, self.job.rank)
        try:
            with using(device):
                shard = Shard(self.job, self._link(device), device)
                control.send(None)
                while True:
                    method, arguments = control.recv()
                    control.send(getattr(shard, method)(*arguments))
        except RuntimeError as error:
            if is_of_lost_peer(error):
                raise PeerLostError from None
            raise

    def _link(self, device: torch.device) -> Link:
        job, parallel = self.job, self.job.config.parallel
        if parallel.peer_access:
            return PeerLink(job, Peers(job.rank, self.sockets, job.heartbeat), device)
        # The workers find each other through sockets, which nobody outside this machine should reach.
        os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        store = dist.FileStore(self.meeting_file, parallel.shards)
        dist.init_process_group(accelerator().collectives, None, _NEVER, parallel.shards, job.rank, store)
        assert dist.group.WORLD is not None
        return ExchangeLink(job, dist.group.WORLD, device)


class ChildOwners(ExitStack):
    """`Owners`. They hold nothing that needs saving, so leaving the block simply kills them."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._parallel = parallel = plan.config.parallel
        with ExitStack() as starting:
            memory, folder = (
                starting.enter_context(SharedMemory()),
                starting.enter_context(tempfile.TemporaryDirectory()),
            )
            self._supervisor = starting.enter_context(Supervisor(memory, parallel.shards, parallel.stall_seconds))
            # The parent swaps its triples for the shared ones, so that the host has one copy in all.
            plan.graph = plan.graph.with_train(memory.share(torch.from_numpy(plan.graph.train)).numpy())
            with peer_sockets(parallel.shards) as sockets:
                for job, ends in zip(WorkerJob.each_of(plan), sockets, strict=True):
                    owner = _OwnerJob(
                        replace(job, heartbeat=self._supervisor.next_heartbeat()), ends, f"{folder}/meeting"
                    )
                    self._supervisor.start(
                        f"worker {job.rank}", owner, [ends.incoming, *ends.outgoing], parallel.threads
                    )
            self._supervisor.wait_until_ready()
            self.push(starting.pop_all())

    def call(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        patience = self._parallel.stall_seconds
        if method != "train":  # Compiling kernels and writing files show no sign of life meanwhile.
            patience = max(START_SECONDS, PATIENCE_FOR_FILES * patience)
        return self._supervisor.ask(self._supervisor.children, ((method, each) for each in arguments), patience)

    def process_ids(self) -> dict[str, int]:
        return self._supervisor.process_ids()

    def check(self) -> None:
        self._supervisor.check()
