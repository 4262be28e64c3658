"""Workers and updaters as supervised child processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest

import torch

from kgtrain.devices.choosing import CPU
from kgtrain.parallel.dealing import Dealer
from kgtrain.parallel.jobs import UpdaterJob, WorkerJob
from kgtrain.parallel.memory import SharedMemory
from kgtrain.parallel.queue import make_mailboxes
from kgtrain.parallel.ring import Ring
from kgtrain.parallel.supervisor import Child, Supervisor
from kgtrain.training.placement import worker_device
from kgtrain.training.worker import Totals


class ProcessPool:
    """A `WorkerGroup` of child processes. The end of each `run` is a barrier with an empty queue."""

    def __init__(self, supervisor: Supervisor, workers: list[Child], dealer: Dealer | None) -> None:
        self.supervisor, self.workers, self.dealer, self.size = supervisor, workers, dealer, len(workers)

    def run(self, steps: range) -> list[Totals]:
        if self.dealer:
            self.dealer.deal(steps, self.size)
        return self.supervisor.ask(self.workers, [steps] * self.size, self.supervisor.stall_seconds)

    def check(self) -> None:
        self.supervisor.check()


@contextmanager
def start_pool(jobs: list[WorkerJob], memory: SharedMemory) -> Iterator[tuple[ProcessPool, dict[str, int]]]:
    """Workers that are ready for their first step, and the process id of each child by name."""
    parallel, on_cpu = jobs[0].config.parallel, worker_device(jobs[0].config, 0) == CPU
    if on_cpu:
        with jobs[0].started(CPU):  # numba's cache takes no lock, so the kernels are compiled before any child starts.
            pass
    # A GPU's host runs ahead of it and would claim every step. With partitions, a worker has only its own examples.
    is_dealt = on_cpu and parallel.workers > 1 and not parallel.partition_relations
    with Supervisor(memory, parallel.workers + parallel.updaters, parallel.stall_seconds) as boss, Dealer() as dealer:
        workers = _start_children(boss, [replace(job, dealer=dealer.descriptor) for job in jobs] if is_dealt else jobs)
        boss.wait_until_ready()
        pool = ProcessPool(boss, workers, dealer if is_dealt else None)
        yield pool, boss.process_ids()


def _start_children(supervisor: Supervisor, jobs: list[WorkerJob]) -> list[Child]:
    """Start workers and updaters, and give the workers."""
    first, parallel = jobs[0], jobs[0].config.parallel
    layout = first.ring_format(parallel.updaters)
    shape = parallel.queue_depth + 1, layout.step_bytes
    rings = [Ring(supervisor.memory.zeros(shape, torch.uint8), layout) for _ in jobs if parallel.updaters]
    of_workers, of_updaters = make_mailboxes(len(rings), parallel.updaters)
    try:
        for box in of_updaters:
            updater = UpdaterJob(first.config, first.tables, box, rings, supervisor.next_heartbeat())
            supervisor.start(f"updater {box.number}", updater, [box.incoming, *box.outgoing], 1)
        workers = []
        for job, ring, mailbox in zip_longest(jobs, rings, of_workers):
            pipes = [
                *([mailbox.incoming, *mailbox.outgoing] if mailbox else []),
                *([] if job.dealer is None else [job.dealer]),
            ]
            ready = replace(job, ring=ring, mailbox=mailbox, heartbeat=supervisor.next_heartbeat())
            workers.append(supervisor.start(f"worker {job.rank}", ready, pipes, parallel.threads))
        return workers
    finally:  # A pipe reports its peers' death only once the parent has let go of it.
        for descriptor in {end for box in (*of_workers, *of_updaters) for end in (box.incoming, *box.outgoing)}:
            os.close(descriptor)
