"""Processes that train side by side, each on its own cores or GPU. They share one copy of the training triples."""

import logging
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgtrain.api.planning import Request
from kgtrain.api.training import train_alone
from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.errors import RunError, describe_failure
from kgtrain.kg.graph import KnowledgeGraph, no_triples
from kgtrain.machine import limit_cores, usable_cores, usable_memory
from kgtrain.models import Model, model_class
from kgtrain.parallel.memory import SharedMemory
from kgtrain.parallel.supervisor import Supervisor, receive
from kgtrain.training.needs import needs
from kgtrain.training.placement import gpus_of
from kgtrain.training.plan import make_plan

# The events that a trainer sends, besides those of its run's log.
READY, FINISHED, FAILED = "ready", "finished", "failed"
_DISMISS = "dismiss"


class Order(NamedTuple):
    config: Config
    out: Path
    is_trial: bool = False
    resume: bool = False
    overwrite: bool = False


class Event(NamedTuple):
    kind: str
    fields: Mapping[str, Any]


class Dismissed(RunError):
    """It has no message, which tells it from a failure."""


class Place(NamedTuple):
    """Where one trainer works."""

    cores: int
    settings: dict[str, Any]


def places_for(config: Config, graph: KnowledgeGraph, most: int) -> list[Place]:
    """One for each GPU, or else for each core, as far as the memory goes. A run with several workers needs more."""
    parallel, gpus = config.parallel, gpus_of(config)
    devices: list[Any] = [gpus[start : start + parallel.workers] for start in range(0, len(gpus), parallel.workers)]
    devices = devices or ["cpu"] * max(1, usable_cores() // (parallel.workers * parallel.threads + parallel.updaters))
    every = [{"parallel.devices": own, "parallel.workers": parallel.workers} for own in devices]
    plan = make_plan(config.updated(every[0]), graph)
    count = max(1, min(most, len(every), usable_memory() // needs(plan.config, plan.model, graph).memory))
    return [Place(max(1, usable_cores() // count), settings) for settings in every[:count]]


@dataclass
class _Job:
    graph: KnowledgeGraph  # without its training triples
    train: Tensor
    cores: int
    model: type[Model]  # Unpickling it imports a user's own.

    def serve(self, control: Connection) -> None:
        limit_cores(self.cores)
        log.setLevel(logging.ERROR)  # The parent has given the warnings on the graph and the settings.
        graph = self.graph.with_train(self.train.numpy())

        def referee(kind: str, fields: Mapping[str, Any]) -> None:
            control.send(Event(kind, fields))
            if control.poll() and control.recv() == _DISMISS:
                raise Dismissed

        control.send(Event(READY, {}))
        while True:
            if not isinstance(order := control.recv(), Order):
                continue  # It was meant for a run that had ended by then.
            request = Request(order.config, None, False, graph, referee if order.is_trial else None)
            try:
                result = train_alone(request, order.out, resume=order.resume, overwrite=order.overwrite)
                control.send(Event(FINISHED, result))
            except Exception as error:
                if (message := describe_failure(error)) is None:
                    raise
                control.send(Event(FAILED, {"message": message, "status": getattr(error, "exit_status", 1)}))


class Trainer:
    """Its death ends only the run that it has."""

    def __init__(self, job: _Job, place: Place, memory: SharedMemory) -> None:
        self._job, self.place, self._memory = job, place, memory
        self.has_gpu = place.settings["parallel.devices"] != "cpu"
        self.start()

    def start(self) -> None:
        self._supervisor = Supervisor(self._memory, 1, 0)
        self.child = self._supervisor.start("the training process", self._job, [], 1)

    def connect(self) -> None:
        """It waits for the process to start."""
        self._supervisor.wait_until_ready()

    def stop(self) -> None:
        self._supervisor.close()

    def train(self, order: Order) -> None:
        self._send(order._replace(config=order.config.updated(self.place.settings)))

    def dismiss(self) -> None:
        """End its trial at the next event."""
        self._send(_DISMISS)

    def interrupt(self) -> None:
        """Have it save a checkpoint and stop. It ignores this while it is not training, so call it again and again."""
        self.child.process.send_signal(signal.SIGTERM)

    def _send(self, message: object) -> None:
        with suppress(OSError):  # It is dead, which the next `events` reports.
            self.child.control.send(message)


class Trainers(ExitStack):
    def __init__(self, config: Config, graph: KnowledgeGraph, places: list[Place]) -> None:
        super().__init__()
        memory, self.all = self.enter_context(SharedMemory()), list[Trainer]()
        train, bare = memory.share(torch.from_numpy(graph.train)), graph.with_train(no_triples())
        for place in places:
            self.all.append(Trainer(_Job(bare, train, place.cores, model_class(config.model.name)), place, memory))
            self.callback(self.all[-1].stop)

    def __enter__(self) -> "Trainers":
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for trainer in self.all:
                trainer.connect()
            on_failure.pop_all()
        return self

    def events(self, timeout: float) -> Iterator[tuple[Trainer, Event]]:
        """Those that have come, or come within the time. A process that has died is replaced."""
        ready = wait([trainer.child.control for trainer in self.all], timeout)
        for trainer in [trainer for trainer in self.all if trainer.child.control in ready]:
            try:
                event, is_lost = receive(trainer.child), False
            except RunError as error:
                event, is_lost = Event(FAILED, {"message": str(error), "status": 1}), True
            # After a failure, a GPU's context may be spoilt or its memory still held.
            if is_lost or (event.kind == FAILED and event.fields["message"] and trainer.has_gpu):
                trainer.stop()
                trainer.start()
                trainer.connect()
            yield trainer, event
