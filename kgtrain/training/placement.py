"""Choosing devices, processes and the tables' place from the machine, and refusing a run that cannot fit."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kgtrain.config.schema import Config
from kgtrain.console import byte_size, counted, log
from kgtrain.data.graph import KnowledgeGraph
from kgtrain.errors import InputError
from kgtrain.kernels.devices import CPU, accelerator, usable_gpus
from kgtrain.machine import launch, usable_cores, usable_memory
from kgtrain.models import Model
from kgtrain.models.tables import TableSpec
from kgtrain.training import costs
from kgtrain.training.compatibility import is_built_in, is_importable

# Starting a process takes seconds, so each worker should have at least this much to do.
_SECONDS_PER_WORKER = 10
# Workers miss each other's latest updates. That is harmless while they hold a small share of an epoch between them.
_STEPS_PER_WORKER_AND_EPOCH = 16
# A lone updater needs over a millisecond a step, which would hold a card up.
_UPDATERS_PER_GPU = 4
SMALLER_TABLES = "Lower model.dim, or use train.optimizer=row_adagrad"
SMALLER_STEPS = "Lower train.batch_size or negatives.count, or raise negatives.chunk"


class Needs(NamedTuple):
    """Estimates in bytes."""

    memory: int
    gpu_memory: int  # on each GPU
    disk: int


class TablePlacement(NamedTuple):
    """Where one table lives, and so which stores stand between it and a worker."""

    rows: int
    width: int
    accumulator_width: int
    is_on_device: bool
    is_on_disk: bool
    is_pinned: bool
    is_partitioned: bool  # Each worker keeps its own relations' rows.

    @classmethod
    def of(cls, table: TableSpec, config: Config, model: Model, graph: KnowledgeGraph) -> "TablePlacement":
        (rows, width), parallel = table.shape(len(graph.entities), len(graph.relations)), config.parallel
        on_device, on_disk = parallel.table == "device", parallel.table == "disk"
        can_partition = table.is_of_relations and table.name in model.scoring_tables and not on_device
        partitioned, sums = parallel.partition_relations and can_partition, width if table.is_per_coordinate else 1
        return cls(rows, width, sums, on_device, on_disk, parallel.pin_table, partitioned)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Of its weights and of its accumulators."""
        return [(self.rows, self.width), (self.rows, self.accumulator_width)]


def gpus_of(config: Config) -> list[int]:
    """Those that a run may use."""
    devices = config.parallel.devices
    return list(devices if isinstance(devices, tuple) else usable_gpus() if devices == "auto" else ())


def worker_device(config: Config, rank: int) -> torch.device:
    """For resolved settings. Workers take the listed GPUs in turn."""
    devices = config.parallel.devices
    return accelerator().device(devices[rank % len(devices)]) if isinstance(devices, tuple) else CPU


def place(config: Config, model: Model, graph: KnowledgeGraph, total_steps: int) -> tuple[Config, str]:
    """The settings with the `parallel` section resolved, and the reason for the choice."""
    on_gpu = bool(gpus_of(config))
    sizes = costs.sizes(config if on_gpu else config.updated({"parallel.devices": "cpu"}), model, graph)
    if config.parallel.ranks > 1:
        choices, reason = _on_ranks(config, sizes, on_gpu)
    else:
        choices, reason = _on_gpus(config, model, sizes) if on_gpu else _on_cores(config, model, graph, total_steps)
    processes, cores = choices["workers"] + choices["updaters"], max(1, usable_cores() // launch().local_ranks)
    choices["threads"] = min(config.parallel.threads, max(1, (cores - choices["updaters"]) // choices["workers"]))
    if choices["threads"] < config.parallel.threads:
        log.warning("parallel.threads is lowered to %d, to fit %s.", choices["threads"], counted(cores, "core"))
    if processes > cores:
        log.warning("%d processes share %s, which slows them all.", processes, counted(cores, "core"))
    placed = config.updated({f"parallel.{name}": value for name, value in choices.items()})
    if on_gpu:
        _check_cards(placed)
    return _with_accelerations(placed, model, sizes), reason


def _check_cards(config: Config) -> None:
    devices = gpus_of(config)
    users = max(config.parallel.workers, launch().local_ranks)
    for position, number in enumerate(devices):
        card = accelerator().card(number)
        if config.train.precision == "bf16" and not card.has_bf16:
            raise InputError(
                f"train.precision=bf16 needs a newer card than GPU {number} ({card.name}). Set it to auto."
            )
        if card.is_exclusive and (position + len(devices) < users or devices.count(number) > 1):
            raise InputError(
                f"GPU {number} is in exclusive-process mode, so workers cannot share it. Give each a card of its own."
            )


def _with_accelerations(config: Config, model: Model, sizes: costs.Sizes) -> Config:
    """Pinning and graphs, where they can work. Unless they are asked for, the reference stays plain torch."""
    parallel, devices, given = config.parallel, gpus_of(config), config.parallel.model_fields_set
    # Under torchrun, and for an encoder, the host has to see each step's ids.
    runs_alone = bool(devices) and parallel.ranks == 1 and not model.encoder
    is_tuned = config.train.kernels != "reference"
    pins = runs_alone and parallel.table == "host" and not parallel.partition_relations
    if "pin_table" in given:
        pins = pins and parallel.pin_table
    elif pins:
        pins = is_tuned and _workers_on_gpu(config, sizes, is_pinned=True) <= accelerator().card(devices[0]).free_bytes
    # A replay skips Python, and a user's own model may count on running.
    wants_graphs = parallel.cuda_graph if "cuda_graph" in given else is_tuned and is_built_in(model)
    records = wants_graphs and runs_alone and (pins or parallel.table == "device")
    return config.updated({"parallel.pin_table": pins, "parallel.cuda_graph": records})


def _workers_on_gpu(config: Config, sizes: costs.Sizes, *, is_pinned: bool) -> int:
    """Bytes on each card, beside a host table. With a pinned one, a worker draws its batches and needs the triples."""
    each = sizes.step + (sizes.graph if is_pinned else 0)
    return -(-config.parallel.workers // len(gpus_of(config))) * each + costs.GPU_RANKING_BYTES


def _on_ranks(config: Config, sizes: costs.Sizes, on_gpu: bool) -> tuple[dict[str, Any], str]:
    """Each rank is one worker. All machines are taken to be like that of rank 0."""
    parallel = config.parallel
    choices = {"workers": parallel.workers, "updaters": parallel.updaters, "table": parallel.table}
    reason = f"a shard of {byte_size(sizes.tables)} on each rank"
    if not on_gpu:
        return choices | {"devices": "cpu", "table": "disk" if parallel.table == "disk" else "host"}, reason
    devices = gpus_of(config)
    shares_cards = launch().local_ranks > len(set(devices))  # Which NCCL refuses.
    if parallel.table == "device" and shares_cards:
        raise InputError(
            "parallel.table=device needs a GPU for each rank. Start fewer ranks, or set it to host. "
            "If the launcher shows each rank only its own GPU, set LOCAL_WORLD_SIZE=1."
        )
    if parallel.table == "auto":
        fits = _whole_run_on_gpu(sizes) <= accelerator().card(devices[0]).free_bytes
        choices["table"] = "device" if fits and not shares_cards else "host"
    return choices | {"devices": devices}, reason  # Another machine may have more ranks than this one.


def _on_cores(config: Config, model: Model, graph: KnowledgeGraph, total_steps: int) -> tuple[dict[str, Any], str]:
    parallel, cores, batch = config.parallel, usable_cores(), config.train.batch_size
    workers, reason = parallel.workers, "as set"
    if "workers" not in parallel.model_fields_set:
        seconds = total_steps * batch * costs.example_seconds(config, model, graph)
        useful = min(int(seconds / _SECONDS_PER_WORKER), 2 * len(graph.train) // (batch * _STEPS_PER_WORKER_AND_EPOCH))
        free = (cores - parallel.updaters) // parallel.threads
        workers = max(1, min(free, useful)) if is_importable(model) else 1
        reason = f"{counted(cores, 'usable core')}" + (", but too little work for more" if workers < free else "")
    table = "disk" if parallel.table == "disk" else "host"
    return {"devices": "cpu", "workers": workers, "updaters": parallel.updaters, "table": table}, reason


def _on_gpus(config: Config, model: Model, sizes: costs.Sizes) -> tuple[dict[str, Any], str]:
    parallel, given = config.parallel, config.parallel.model_fields_set
    listed = isinstance(parallel.devices, tuple)
    devices = gpus_of(config)
    card = accelerator().card(devices[0])
    need, free = _whole_run_on_gpu(sizes), card.free_bytes
    fit = f"{byte_size(need)} of the {byte_size(free)} free on GPU {devices[0]} ({card.name})"
    alone = (parallel.workers == 1 if "workers" in given else len(devices) == 1 or not listed) and not parallel.updaters
    if alone and (parallel.table == "device" or (parallel.table == "auto" and need <= free)):
        return {"devices": devices[:1], "workers": 1, "updaters": 0, "table": "device"}, f"the whole run takes {fit}"
    workers = parallel.workers if "workers" in given else len(devices) if listed or is_importable(model) else 1
    can_queue = config.negatives.count != "all" and is_importable(model)
    enough = min(_UPDATERS_PER_GPU * workers, usable_cores() - workers)
    updaters = parallel.updaters if "updaters" in given else max(workers, enough) * can_queue
    if len(set(devices[:workers])) > 1 and need <= free:
        log.warning(
            "several GPUs share a table in host memory, and this run would take only %s. "
            "That one card alone is likely faster. %s",
            *(fit, _on_one_card(config, devices[0])),
        )
    table = "host" if parallel.table == "auto" else parallel.table
    reason = "as set" if parallel.table != "auto" else f"the run would take {fit}" if alone else "processes share it"
    return {"devices": devices[:workers], "workers": workers, "updaters": updaters, "table": table}, reason


def _on_one_card(config: Config, number: int) -> str:
    """How to ask for that, as a whole command where this is one."""
    alone = {"workers": 1, "updaters": 0, "table": "device"}
    words = {f"parallel.{name}": value for name, value in alone.items() if name in config.parallel.model_fields_set}
    settings = [f"{key}={value}" for key, value in {"parallel.devices": number, **words}.items()]
    if sys.argv[1:2] != ["train"]:
        return f"Set {' '.join(settings)}."
    kept = [word for word in sys.argv[1:] if word.partition("=")[0] not in ("parallel.devices", *words)]
    return f"Run: {shlex.join(['kgtrain', *kept, *settings])}"


def _whole_run_on_gpu(sizes: costs.Sizes) -> int:
    return sizes.tables + sizes.encoded + sizes.graph + sizes.step + costs.GPU_RANKING_BYTES


def needs(config: Config, model: Model, graph: KnowledgeGraph) -> Needs:
    """For resolved settings."""
    parallel, sizes = config.parallel, costs.sizes(config, model, graph)
    processes = parallel.workers + parallel.updaters
    memory = sizes.graph + costs.RANKING_BYTES + costs.PROCESS_BYTES * (processes + (processes > 1))
    memory += (sizes.tables + sizes.encoded) * (parallel.table == "host")
    memory += (memory - sizes.graph) * (launch().local_ranks - 1)
    gpu_memory = 0
    if not isinstance(parallel.devices, tuple):
        memory += parallel.workers * launch().local_ranks * sizes.step
    elif parallel.table == "device":
        gpu_memory = _whole_run_on_gpu(sizes)
    else:
        gpu_memory = _workers_on_gpu(config, sizes, is_pinned=parallel.pin_table)
    # Two checkpoints, the best model, and its successor while that is written.
    is_validated = bool(config.eval.every or config.eval.every_steps)
    tables = (2 + (parallel.table == "disk")) * sizes.tables + (sizes.weights + sizes.encoded) * (1 + is_validated)
    tables += sizes.weights if config.init.run or config.init.vectors else 0  # The rows that it begins with.
    return Needs(memory, gpu_memory, sizes.graph + parallel.ranks * tables)


def check_fit(config: Config, model: Model, graph: KnowledgeGraph, out: Path) -> None:
    """Refuse a run that needs more than the machine has. Files already in `out` are its own, and count as room."""
    need, sizes, parallel = needs(config, model, graph), costs.sizes(config, model, graph), config.parallel
    smaller = SMALLER_STEPS if sizes.step > sizes.tables or parallel.table == "disk" else SMALLER_TABLES
    # The graph and the processes of this machine's ranks are in memory already.
    free = usable_memory() + sizes.graph + costs.PROCESS_BYTES * launch().local_ranks
    less_memory = f"{smaller}, or set parallel.table=disk" if smaller == SMALLER_TABLES else smaller
    limits = [("memory", need.memory, free, less_memory)]
    for number in gpus_of(config)[: launch().local_ranks if parallel.ranks > 1 else None]:
        options = f"Set parallel.table=host. {smaller}" if parallel.table == "device" else SMALLER_STEPS
        limits.append((f"memory on GPU {number}", need.gpu_memory, accelerator().card(number).free_bytes, options))
    existing = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    room = shutil.disk_usage(existing).free + sum(path.stat().st_size for path in out.glob("*/*/*.npy"))
    limits.append((f"disk space in {existing}", need.disk, room, f"Choose another --out. {SMALLER_TABLES}"))
    for what, needed, available, options in limits:
        if needed > available:
            raise InputError(
                f"this run needs about {byte_size(needed)} of {what}, and {byte_size(available)} is free. {options}."
            )
