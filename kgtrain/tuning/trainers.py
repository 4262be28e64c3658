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

from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.errors import RunError, describe_failure
from kgtrain.kg.graph import KnowledgeGraph, no_triples
from kgtrain.machine import limit_cores, usable_cores, usable_memory
from kgtrain.models import Model, model_class
from kgtrain.parallel.memory import SharedMemory
from kgtrain.parallel.supervisor import Supervisor, receive
from kgtrain.pipeline.planning import TrainingRequest
from kgtrain.pipeline.training import train_alone
from kgtrain.training.needs import needs
from kgtrain.training.placement import gpus_of
from kgtrain.training.plan import make_plan

# The kinds of message that a trainer sends. During a trial, it also sends each event of the run's log.
READY, FINISHED, FAILED = "ready", "finished", "failed"
_PRUNE = "prune"


class Task(NamedTuple):
    """One run to train. A trial reports its events, can be pruned, and is not ranked at the end."""

    config: Config
    out: Path
    is_trial: bool = False
    resume: bool = False
    overwrite: bool = False


class TrainerMessage(NamedTuple):
    kind: str
    fields: Mapping[str, Any]


class Pruned(RunError):
    """Ends a trial early. It has no message, which tells it from a failure."""


class Slot(NamedTuple):
    """Where one trainer works."""

    cores: int
    settings: dict[str, Any]  # its `parallel.devices` and `parallel.workers`


def slots_for(config: Config, graph: KnowledgeGraph, most: int) -> list[Slot]:
    """One for each GPU, or else for each core, as far as the memory goes. A run with several workers needs more."""
    parallel, gpus = config.parallel, gpus_of(config)
    choices: list[Any]
    if gpus:
        choices = [gpus[start : start + parallel.workers] for start in range(0, len(gpus), parallel.workers)]
    else:
        choices = ["cpu"] * max(1, usable_cores() // (parallel.workers * parallel.threads + parallel.updaters))
    every = [{"parallel.devices": devices, "parallel.workers": parallel.workers} for devices in choices]
    plan = make_plan(config.updated(every[0]), graph)
    count = max(1, min(most, len(every), usable_memory() // needs(plan.config, plan.model, graph).memory))
    return [Slot(max(1, usable_cores() // count), settings) for settings in every[:count]]


@dataclass
class _TrainerJob:
    graph: KnowledgeGraph  # without its training triples
    train: Tensor
    cores: int
    model: type[Model]  # Unpickling it imports the module of a user's model.

    def serve(self, control: Connection) -> None:
        limit_cores(self.cores)
        log.setLevel(logging.ERROR)  # The parent has given the warnings on the graph and the settings.
        graph = self.graph.with_train(self.train.numpy())

        def report(kind: str, fields: Mapping[str, Any]) -> None:
            control.send(TrainerMessage(kind, fields))
            if control.poll() and control.recv() == _PRUNE:
                raise Pruned

        control.send(TrainerMessage(READY, {}))
        while True:
            if not isinstance(task := control.recv(), Task):
                continue  # A request to prune a trial that had ended by then.
            request = TrainingRequest(task.config, None, False, graph, report if task.is_trial else None)
            try:
                result = train_alone(request, task.out, resume=task.resume, overwrite=task.overwrite)
                control.send(TrainerMessage(FINISHED, result))
            except Exception as error:
                if (message := describe_failure(error)) is None:
                    raise
                control.send(TrainerMessage(FAILED, {"message": message, "status": getattr(error, "exit_status", 1)}))


class Trainer:
    """A process that trains one task after another. If it dies, only its current task fails."""

    def __init__(self, job: _TrainerJob, slot: Slot, memory: SharedMemory) -> None:
        self._job, self.slot, self._memory = job, slot, memory
        self.has_gpu = slot.settings["parallel.devices"] != "cpu"
        self.start()

    def start(self) -> None:
        self._supervisor = Supervisor(self._memory, 1, 0)
        self.child = self._supervisor.start("the training process", self._job, [], 1)

    def connect(self) -> None:
        """Wait for the process to start."""
        self._supervisor.wait_until_ready()

    def stop(self) -> None:
        self._supervisor.close()

    def train(self, task: Task) -> None:
        self._send(task._replace(config=task.config.updated(self.slot.settings)))

    def prune(self) -> None:
        """End its trial at the next event."""
        self._send(_PRUNE)

    def interrupt(self) -> None:
        """Have it save a checkpoint and stop. It ignores this while it is not training, so call it again and again."""
        self.child.process.send_signal(signal.SIGTERM)

    def _send(self, message: object) -> None:
        with suppress(OSError):  # It is dead, which the next `messages` reports.
            self.child.control.send(message)


class TrainerPool(ExitStack):
    """A trainer for each slot. Leaving the block kills them all."""

    def __init__(self, config: Config, graph: KnowledgeGraph, slots: list[Slot]) -> None:
        super().__init__()
        memory, self.trainers = self.enter_context(SharedMemory()), list[Trainer]()
        train, without_train = memory.share(torch.from_numpy(graph.train)), graph.with_train(no_triples())
        for slot in slots:
            self.trainers.append(
                Trainer(_TrainerJob(without_train, train, slot.cores, model_class(config.model.name)), slot, memory)
            )
            self.callback(self.trainers[-1].stop)

    def __enter__(self) -> "TrainerPool":
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for trainer in self.trainers:
                trainer.connect()
            on_failure.pop_all()
        return self

    def messages(self, timeout: float) -> Iterator[tuple[Trainer, TrainerMessage]]:
        """Those that have come, or come within `timeout` seconds. A process that has died is replaced."""
        ready = wait([trainer.child.control for trainer in self.trainers], timeout)
        for trainer in [trainer for trainer in self.trainers if trainer.child.control in ready]:
            try:
                message, is_lost = receive(trainer.child), False
            except RunError as error:
                message, is_lost = TrainerMessage(FAILED, {"message": str(error), "status": 1}), True
            # After a failure, a GPU's context may be spoilt or its memory still held.
            if is_lost or (message.kind == FAILED and message.fields["message"] and trainer.has_gpu):
                trainer.stop()
                trainer.start()
                trainer.connect()
            yield trainer, message
