"""Choosing the devices, the processes and the tables' place, from the settings and the machine."""

import math
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any, NamedTuple

from kgtrain.config.schema import Config
from kgtrain.console import byte_size, counted, log
from kgtrain.devices.choosing import accelerator
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.machine import launch, usable_cores
from kgtrain.models import Model
from kgtrain.training import costs, scaling
from kgtrain.training.compatibility import is_built_in, is_importable
from kgtrain.training.needs import gpu_memory
from kgtrain.training.placement import gpus_of

# Starting a process takes seconds, so each worker should have at least this much to do.
_SECONDS_PER_WORKER = 10
# A lone updater needs over a millisecond a step, which would hold a card up.
_UPDATERS_PER_GPU = 4
# With this depth, one step's gradients travel while the next is computed and the rows of a third are fetched.
_OVERLAPPING_DEPTH = 2


class Mode(NamedTuple):
    config: Config  # with the `parallel` section resolved
    reason: str = ""
    seconds: float = 0.0  # estimated, where there was a choice
    rival: "Mode | None" = None  # the best of the other kind: one card against shards

    @property
    def title(self) -> str:
        workers = self.config.parallel.workers
        return f"with shards on {workers} GPUs" if self.config.parallel.is_sharded else "on one GPU"

    def against(self, rival: "Mode", how: str) -> "Mode":
        reason = f"{how} {math.ceil(self.seconds):,} s, against {math.ceil(rival.seconds):,} s {rival.title}"
        return self._replace(reason=reason, rival=rival)


def choose_mode(config: Config, model: Model, graph: KnowledgeGraph, total_steps: int) -> Mode:
    chooser = _Chooser(config, model, graph, total_steps)
    if config.parallel.ranks > 1:
        mode = chooser.on_ranks()
    else:
        mode = chooser.on_gpus() if chooser.gpus else chooser.on_cores()
    parallel, cores = mode.config.parallel, chooser.cores
    if parallel.threads < config.parallel.threads:
        log.warning("parallel.threads is lowered to %d, to fit %s.", parallel.threads, counted(cores, "core"))
    if (processes := parallel.workers + parallel.updaters) > cores:
        log.warning("%d processes share %s, which slows them all.", processes, counted(cores, "core"))
    _check_cards(mode.config)
    return mode


def _is_held(number: int) -> bool:
    """Whether this process keeps any other from the card."""
    return accelerator().card(number).is_exclusive and accelerator().is_in_use(number)


def _check_cards(config: Config) -> None:
    devices, parallel = gpus_of(config), config.parallel
    users = max(parallel.workers, launch().local_ranks)
    for position, number in enumerate(devices):
        card, is_shared = accelerator().card(number), position + len(devices) < users or devices.count(number) > 1
        if config.train.precision == "bf16" and not card.has_bf16:
            raise InputError(
                f"train.precision=bf16 needs a newer card than GPU {number} ({card.name}). Set it to auto."
            )
        if is_shared and card.is_exclusive:
            raise InputError(
                f"GPU {number} is in exclusive-process mode, so workers cannot share it. Give each a card of its own."
            )
        if (parallel.table == "sharded" or parallel.workers + parallel.updaters > 1) and _is_held(number):
            raise InputError(
                f"GPU {number} is in exclusive-process mode, and this process has used it, so it refuses a worker. "
                "Train in a new process."
            )
        if is_shared and parallel.table == "sharded" and not parallel.peer_access:
            raise InputError(f"without peer access, two shards cannot share GPU {number}. Give each a card of its own.")


class _Chooser:
    def __init__(self, config: Config, model: Model, graph: KnowledgeGraph, total_steps: int) -> None:
        self.config, self.model, self.graph, self.total_steps = config, model, graph, total_steps
        self.parallel, self.given = config.parallel, config.parallel.model_fields_set
        self.gpus, self.cores = gpus_of(config), max(1, usable_cores() // launch().local_ranks)
        self.cards = {number: accelerator().card(number) for number in self.gpus}
        idle = {number: card for number, card in self.cards.items() if not card.is_busy}
        if (
            idle and self.parallel.devices == "auto" and self.parallel.ranks == 1
        ):  # A busy card would hold all others up.
            self.gpus, self.cards = list(idle), idle

    def on_ranks(self) -> Mode:
        """Each rank is one worker. All machines are taken to be like that of rank 0."""
        parallel, devices = self.parallel, self.gpus  # Another machine may have more ranks than this one.
        table = parallel.table.replace("sharded", "device")
        shares_cards = launch().local_ranks > len(set(devices))  # Which NCCL refuses.
        if not devices:
            table = "disk" if table == "disk" else "host"
        elif table == "device" and shares_cards:
            raise InputError(
                f"parallel.table={parallel.table} needs a GPU for each rank. Start fewer ranks, or set it to host. "
                "If the launcher shows each rank only its own GPU, set LOCAL_WORLD_SIZE=1."
            )
        elif table == "auto":
            fits = self._need(self._resolved(devices, "device")) <= self.cards[devices[0]].free_bytes
            table = "device" if fits and not shares_cards else "host"
        config = self._resolved(devices, table, parallel.workers, parallel.updaters)
        return Mode(config, f"a shard of {byte_size(costs.sizes(config, self.model, self.graph).tables)} on each rank")

    def on_cores(self) -> Mode:
        parallel, workers, reason = self.parallel, self.parallel.workers, "as set"
        if parallel.table == "sharded" and parallel.devices != "cpu":
            raise InputError("parallel.table=sharded divides the rows among GPUs, and there is none. Set it to auto.")
        if "workers" not in self.given:
            examples = self.total_steps * self.config.train.batch_size
            seconds = examples * costs.example_seconds(self.config, self.model, self.graph)
            useful = min(int(seconds / _SECONDS_PER_WORKER), scaling.most_workers(self.config, self.graph))
            free = (self.cores - parallel.updaters) // parallel.threads
            workers = max(1, min(free, useful)) if is_importable(self.model) else 1
            reason = counted(self.cores, "usable core") + (", but too little work for more" if workers < free else "")
        return Mode(
            self._resolved([], "disk" if parallel.table == "disk" else "host", workers, parallel.updaters), reason
        )

    def on_gpus(self) -> Mode:
        parallel, gpus = self.parallel, self.gpus
        workers = parallel.workers if "workers" in self.given else len(gpus)
        if parallel.table == "sharded":
            config = self._resolved(gpus[:workers], "sharded", workers, parallel.updaters)
            return Mode(config, "as set" + self._note_on_peers(config))
        if parallel.table == "device" and self._may_be_alone:
            return Mode(self._resolved(gpus[:1], "device"), "as set")
        if parallel.table != "auto":
            return Mode(self._shared_table(parallel.table), "as set")
        alone, sharded = next(self._on_one_card(), None), min(self._with_shards(), key=_seconds, default=None)
        if alone and sharded:
            best, rival = sorted((alone, sharded), key=_seconds)
            mode = best.against(rival, "estimated")
        elif sharded and self._may_be_alone:
            mode = sharded._replace(reason=f"on one card the run would take {self._fit(gpus[0])}")
        else:
            reason = f"the run would take {self._fit(gpus[0])}" if self._may_be_alone else "processes share it"
            mode = alone or sharded or Mode(self._shared_table("host"), reason)
        return mode._replace(reason=mode.reason + self._note_on_peers(mode.config))

    @property
    def _may_be_alone(self) -> bool:
        """Relation partitions and a pinned table are for several cards only where those are listed."""
        parallel, is_listed = self.parallel, isinstance(self.parallel.devices, tuple)
        needs_all = is_listed and (parallel.table == "device" or parallel.partition_relations or parallel.pin_table)
        workers = parallel.workers if "workers" in self.given else len(self.gpus) if needs_all else 1
        return workers == 1 and not parallel.updaters

    def _on_one_card(self) -> Iterator[Mode]:
        if not self._may_be_alone:
            return
        for number in self.gpus:
            config = self._resolved([number], "device")
            if self._need(config) <= self.cards[number].free_bytes:
                yield self._estimated(config, f"the whole run takes {self._fit(number)}")

    def _with_shards(self) -> Iterator[Mode]:
        """On each number of cards that have room. More than accuracy allows are taken only if fewer are too small."""
        parallel = self.parallel
        wants_host = parallel.updaters or parallel.partition_relations or parallel.pin_table
        if wants_host or self.model.encoder or not is_importable(self.model):
            return
        roomiest = sorted(filterfalse(_is_held, self.cards), key=lambda number: -self.cards[number].free_bytes)
        most = scaling.most_workers(self.config, self.graph) if next(self._on_one_card(), None) else None
        for workers in range(2, len(roomiest) + 1):
            if workers != parallel.workers if "workers" in self.given else most is not None and workers > most:
                continue
            config = self._resolved(sorted(roomiest[:workers]), "sharded", workers)
            if self._need(config) <= self.cards[roomiest[workers - 1]].free_bytes:
                most = scaling.most_workers(self.config, self.graph)
                yield self._estimated(config, "each worker has a card")

    def _shared_table(self, table: str) -> Config:
        parallel, can_start = self.parallel, is_importable(self.model)
        workers = len(self.gpus) if can_start or isinstance(parallel.devices, tuple) else 1
        workers = parallel.workers if "workers" in self.given else workers
        enough = max(workers, min(_UPDATERS_PER_GPU * workers, self.cores - workers))
        updaters = enough if can_start and self.config.negatives.count != "all" else 0
        return self._resolved(
            self.gpus[:workers], table, workers, parallel.updaters if "updaters" in self.given else updaters
        )

    def _estimated(self, config: Config, reason: str) -> Mode:
        return Mode(config, reason, scaling.training_seconds(config, self.model, self.graph, self.total_steps))

    def _need(self, config: Config) -> int:
        return gpu_memory(config, self.model, self.graph)

    def _fit(self, number: int) -> str:
        need, card = self._need(self._resolved([number], "device")), self.cards[number]
        return f"{byte_size(need)} of the {byte_size(card.free_bytes)} free on GPU {number} ({card.name})"

    def _note_on_peers(self, config: Config) -> str:
        lack = config.parallel.table == "sharded" and accelerator().lack_of_peer_access(gpus_of(config))
        return f"; rows travel by NCCL, since {lack}" if lack else ""

    def _resolved(self, devices: list[int], table: str, workers: int = 1, updaters: int = 0) -> Config:
        """With pinning, peer access and graphs where they can work. The reference stays plain unless told."""
        parallel, model, is_tuned = self.parallel, self.model, self.config.train.kernels != "reference"

        def wants(name: str, by_default: bool) -> bool:
            return getattr(parallel, name) if name in self.given else by_default

        def changed(config: Config, **choices: Any) -> Config:
            return config.updated({f"parallel.{name}": value for name, value in choices.items()})

        has_peers = table == "sharded" and wants("peer_access", True) and not accelerator().lack_of_peer_access(devices)
        table = "device" if table == "sharded" and workers == 1 and not has_peers else table
        threads = min(parallel.threads, max(1, (self.cores - updaters) // workers))
        config = changed(self.config, devices=devices or "cpu", table=table, workers=workers, updaters=updaters)
        config = changed(config, threads=threads, peer_access=has_peers)
        # The host has to see each step's ids for an encoder, for partitions, and for shards in its own memory.
        draws_on_card = bool(devices) and not model.encoder
        pins = draws_on_card and table == "host" and parallel.ranks == 1 and not parallel.partition_relations
        pins = pins and wants(
            "pin_table", is_tuned and self._need(changed(config, pin_table=True)) <= self.cards[devices[0]].free_bytes
        )
        # A replay skips Python, and a user's own model may count on running.
        records = (
            draws_on_card
            and (pins or table in ("device", "sharded"))
            and wants("cuda_graph", is_tuned and is_built_in(model))
        )
        config = changed(config, pin_table=pins, cuda_graph=records)
        if "queue_depth" in self.given:
            return config
        if has_peers:
            return changed(config, queue_depth=scaling.peer_queue_depth(config, model, self.graph))
        return changed(
            config, queue_depth=_OVERLAPPING_DEPTH if config.parallel.is_sharded or (pins and updaters) else 1
        )


def _seconds(mode: Mode) -> float:
    return mode.seconds
