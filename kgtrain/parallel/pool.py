"""Setting up a run's tables and its workers: one worker in this process, or supervised workers and updaters."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kgtrain.kernels.devices import CPU
from kgtrain.parallel.dealing import Dealer
from kgtrain.parallel.jobs import UpdaterJob, WorkerJob
from kgtrain.parallel.memory import SharedMemory
from kgtrain.parallel.partition import CROSS, partition_relations
from kgtrain.parallel.queue import Ring, RowFormat, make_ring
from kgtrain.parallel.supervisor import Child, Supervisor
from kgtrain.tables.store import TableData
from kgtrain.training.examples import example_groups, training_set
from kgtrain.training.placement import worker_device
from kgtrain.training.plan import Plan
from kgtrain.training.sampler import Sampler
from kgtrain.training.worker import Totals, WorkerGroup


class ProcessPool:
    """A `WorkerGroup` of child processes. The end of each `run` is a barrier with an empty queue."""

    def __init__(self, supervisor: Supervisor, workers: list[Child], dealer: Dealer | None) -> None:
        self.supervisor, self.workers, self.dealer, self.size = supervisor, workers, dealer, len(workers)

    def run(self, steps: range) -> list[Totals]:
        if self.dealer:
            self.dealer.deal(steps, self.size)
        return self.supervisor.ask(self.workers, steps)

    def check(self) -> None:
        self.supervisor.check()


def has_children(plan: Plan) -> bool:
    return plan.config.parallel.workers + plan.config.parallel.updaters > 1


def allocate_tables(plan: Plan, memory: SharedMemory, folder: Path) -> dict[str, TableData]:
    """Zeroed tables, in the place that the plan has for them."""
    config, tables = plan.config, {}
    disk = folder if config.parallel.table == "disk" else None
    device = worker_device(config, 0) if config.parallel.table == "device" else CPU
    for name, (rows, width) in plan.table_shapes.items():
        per_coordinate = plan.model.tables[name].is_per_coordinate
        if disk or has_children(plan) or config.parallel.pin_table:
            shapes = (rows, width), (rows, width if per_coordinate else 1)
            tables[name] = TableData(*(memory.zeros(shape, disk=disk) for shape in shapes))
        else:
            tables[name] = TableData.zeros(rows, width, per_coordinate, device)
    return tables


@contextmanager
def start_workers(
    plan: Plan, tables: dict[str, TableData], memory: SharedMemory, frozen: Mapping[str, Tensor]
) -> Iterator[tuple[WorkerGroup, dict[str, int]]]:
    """Workers that are ready for their first step, and the process id of each child by name."""
    config = plan.config
    if has_children(plan):
        # The parent swaps its triples for the shared ones, so that there is one copy in all.
        plan.graph = plan.graph.with_train(memory.share(torch.from_numpy(plan.graph.train)).numpy())
    job = WorkerJob(
        config, plan.model, training_set(plan.graph, config), plan.groups, tables, plan.total_steps, {**frozen}
    )
    if not has_children(plan):
        with _worker_jobs(plan, job)[0].started(worker_device(config, 0)) as (worker, _):
            yield worker, {}
        return
    parallel, on_cpu = config.parallel, worker_device(config, 0) == CPU
    if on_cpu:
        with job.started(CPU):  # numba's cache takes no lock, so the kernels are compiled before any child needs them.
            pass
    # A GPU's host runs ahead of it and would claim every step. With partitions, a worker has only its own examples.
    is_dealt = on_cpu and parallel.workers > 1 and not parallel.partition_relations
    with Supervisor(memory, parallel.workers + parallel.updaters, parallel.stall_seconds) as boss, Dealer() as dealer:
        workers = _start_children(
            boss, _worker_jobs(plan, replace(job, shares=dealer.descriptor if is_dealt else None))
        )
        boss.wait_until_ready()
        pool = ProcessPool(boss, workers, dealer if is_dealt else None)
        yield pool, {child.name: child.process.pid for child in boss.children}


def _worker_jobs(plan: Plan, job: WorkerJob) -> list[WorkerJob]:
    config, workers = plan.config, plan.config.parallel.workers
    if not config.parallel.partition_relations or config.parallel.table == "device":
        return [replace(job, rank=rank) for rank in range(workers)]
    owners, shares = partition_relations(plan.graph, workers, config.train.seed)
    if config.loss.relation_weight:
        owners[:] = CROSS  # Every example then has a gradient for every relation.
    row_owners = torch.from_numpy(np.repeat(owners, 2 if config.model.reciprocal else 1))
    groups = (example_groups(plan.graph, config, plan.model, share) for share in shares)
    return [replace(job, rank=rank, groups=own, row_owners=row_owners) for rank, own in enumerate(groups)]


def _start_children(supervisor: Supervisor, jobs: list[WorkerJob]) -> list[Child]:
    """Start workers and updaters, and give the workers."""
    first, parallel = jobs[0], jobs[0].config.parallel
    batch = next(Sampler(first.data, first.groups, first.config, first.model).batches(range(1)))
    separate = first.config.train.repeats == "separate"
    formats = [  # An encoder's steps vary in size, and one that is larger than the first takes several slots.
        RowFormat(weights.shape[1], accumulators.shape[1] * separate, min(len(batch.ids(name)), len(weights)))
        for name, (weights, accumulators) in first.tables.items()
    ]
    with ExitStack() as spare_ends:  # A pipe reports its peer's death only once the parent has let go of it.

        def start(name: str, job: WorkerJob | UpdaterJob, rings: list[Ring], threads: int, *more: int) -> Child:
            descriptors = [descriptor for ring in rings for pipes in ring.pipes for descriptor in pipes]
            for descriptor in descriptors:
                spare_ends.callback(os.close, descriptor)
            return supervisor.start(name, job, [*descriptors, *more], threads)

        rings = [
            make_ring(supervisor.memory, formats, parallel.updaters, parallel.queue_depth)
            for _ in jobs
            if parallel.updaters
        ]
        for number in range(parallel.updaters):
            ends = [of_updaters[number] for _, of_updaters in rings]
            updater = UpdaterJob(first.config, first.tables, number, ends, supervisor.next_heartbeat())
            start(f"updater {number}", updater, ends, 1)
        workers = []
        for job in jobs:
            ring, shares = rings[job.rank][0] if rings else None, [] if job.shares is None else [job.shares]
            ready = replace(job, ring=ring, heartbeat=supervisor.next_heartbeat())
            workers.append(start(f"worker {job.rank}", ready, [ring] if ring else [], parallel.threads, *shares))
        return workers
