"""Keeping a pool of trainers busy, with the trials of a search or with the runs of several seeds."""

from abc import ABC, abstractmethod
from enum import Enum, auto

from kgtrain.tuning.trainers import FAILED, FINISHED, Task, Trainer, TrainerMessage, TrainerPool

_POLL_SECONDS = 0.2


class Action(Enum):
    """What to do with all the tasks that are running."""

    CONTINUE = auto()
    INTERRUPT = auto()  # Have each save a checkpoint, and wait for that.
    ABANDON = auto()  # Kill them. The workload is not told that they have ended.


class Workload(ABC):
    """Decides what is trained, and hears how it goes."""

    @abstractmethod
    def next_task(self) -> Task | None:
        """None if there is nothing to start now. It is asked again when a task has ended."""

    def should_prune(self, task: Task, event: TrainerMessage) -> bool:
        """Called for each event that a trial logs."""
        return False

    @abstractmethod
    def on_end(self, task: Task, outcome: TrainerMessage) -> None:
        """The outcome is FINISHED, with the run's results, or FAILED, with a `message` and an exit `status`."""

    @abstractmethod
    def poll(self) -> Action:
        """Called several times a second, even while no trainer has anything to say."""


def schedule(workload: Workload, pool: TrainerPool) -> None:
    """Returns when no task is running and there is none to start. The pool's processes have ended by then."""
    running: dict[Trainer, Task] = {}
    has_news = True
    with pool:
        while True:
            if has_news:
                for trainer in pool.trainers:
                    if trainer not in running and (task := workload.next_task()):
                        running[trainer] = task
                        trainer.train(task)
            if not running:
                return
            has_news = _pass_on_messages(workload, pool, running)
            action = workload.poll()
            if action is Action.ABANDON:
                return
            if action is Action.INTERRUPT:
                for trainer in running:
                    trainer.interrupt()


def _pass_on_messages(workload: Workload, pool: TrainerPool, running: dict[Trainer, Task]) -> bool:
    """Takes the tasks that have ended out of `running`, and gives whether there were any."""
    count = len(running)
    for trainer, message in pool.messages(_POLL_SECONDS):
        if trainer not in running:
            continue
        if message.kind in (FINISHED, FAILED):
            workload.on_end(running.pop(trainer), message)
        elif workload.should_prune(running[trainer], message):
            trainer.prune()
    return len(running) < count
