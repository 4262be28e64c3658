"""The memory and the disk space that a run needs, and refusing one that cannot fit."""

import shutil
from pathlib import Path
from typing import NamedTuple

from kgtrain.config.schema import Config
from kgtrain.console import byte_size
from kgtrain.devices.choosing import GPU_RANKING_BYTES, accelerator
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.machine import launch, usable_memory
from kgtrain.models import Model
from kgtrain.training import costs
from kgtrain.training.placement import gpus_of
from kgtrain.training.scaling import gradient_bytes, steps_per_slot

_NCCL_BYTES = 10**9
SMALLER_TABLES = "Lower model.dim, or use train.optimizer=row_adagrad"
SMALLER_STEPS = "Lower train.batch_size or negatives.count, or raise negatives.chunk"


class Needs(NamedTuple):
    """Estimates in bytes."""

    memory: int
    gpu_memory: int  # on each GPU
    disk: int


def gpu_memory(config: Config, model: Model, graph: KnowledgeGraph) -> int:
    """On each card, for resolved settings."""
    parallel, sizes = config.parallel, costs.sizes(config, model, graph)
    each = sizes.step
    if parallel.table in ("device", "sharded"):
        each += sizes.tables + sizes.encoded + sizes.graph
    elif parallel.pin_table:
        each += sizes.graph  # The card draws its own batches.
    if parallel.is_sharded or parallel.pin_table:
        # The rows of up to three steps are under way, and the gradients of three or of both slots.
        has_squares = config.train.repeats == "separate" and config.train.optimizer == "adagrad"
        steps = 2 * steps_per_slot(parallel.queue_depth) if parallel.peer_access else 3
        each += (3 + steps * (1 + has_squares)) * gradient_bytes(config, model, graph)
    if parallel.is_sharded and not parallel.peer_access:
        each += _NCCL_BYTES
    return -(-parallel.workers // len(set(gpus_of(config)))) * each + GPU_RANKING_BYTES


def needs(config: Config, model: Model, graph: KnowledgeGraph) -> Needs:
    """For resolved settings."""
    parallel, sizes = config.parallel, costs.sizes(config, model, graph)
    processes = parallel.workers + parallel.updaters
    memory = sizes.graph + costs.RANKING_BYTES + costs.PROCESS_BYTES * (processes + (processes > 1))
    memory += (sizes.tables + sizes.encoded) * (parallel.table == "host")
    memory += (memory - sizes.graph) * (launch().local_ranks - 1)
    on_gpu = isinstance(parallel.devices, tuple)
    memory += 0 if on_gpu else parallel.workers * launch().local_ranks * sizes.step
    # Two checkpoints, the best model, and its successor while that is written.
    is_validated = bool(config.eval.every or config.eval.every_steps)
    tables = (2 + (parallel.table == "disk")) * sizes.tables + (sizes.weights + sizes.encoded) * (1 + is_validated)
    tables += sizes.weights if config.init.run or config.init.vectors else 0  # The rows that it begins with.
    return Needs(memory, gpu_memory(config, model, graph) if on_gpu else 0, sizes.graph + parallel.shards * tables)


def check_fit(config: Config, model: Model, graph: KnowledgeGraph, out: Path) -> None:
    """Refuse a run that needs more than the machine has. Files already in `out` are its own, and count as room."""
    need, sizes, parallel = needs(config, model, graph), costs.sizes(config, model, graph), config.parallel
    smaller = SMALLER_STEPS if sizes.step > sizes.tables or parallel.table == "disk" else SMALLER_TABLES
    # The graph and the processes of this machine's ranks are in memory already.
    free = usable_memory() + sizes.graph + costs.PROCESS_BYTES * launch().local_ranks
    less_memory = f"{smaller}, or set parallel.table=disk" if smaller == SMALLER_TABLES else smaller
    limits = [("memory", need.memory, free, less_memory)]
    for number in gpus_of(config)[: launch().local_ranks if parallel.ranks > 1 else None]:
        options = f"Set parallel.table=host. {smaller}" if parallel.table in ("device", "sharded") else SMALLER_STEPS
        limits.append((f"memory on GPU {number}", need.gpu_memory, accelerator().card(number).free_bytes, options))
    existing = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    room = shutil.disk_usage(existing).free + sum(path.stat().st_size for path in out.glob("*/*/*.npy"))
    limits.append((f"disk space in {existing}", need.disk, room, f"Choose another --out. {SMALLER_TABLES}"))
    for what, needed, available, options in limits:
        if needed > available:
            raise InputError(
                f"this run needs about {byte_size(needed)} of {what}, and {byte_size(available)} is free. {options}."
            )
