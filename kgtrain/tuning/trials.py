"""Running a search's trials side by side. Only the leader's folder is kept."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kgtrain.api.descriptions import setting_text
from kgtrain.console import log, progress
from kgtrain.errors import InputError
from kgtrain.runs.attachments import ATTACHMENTS
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.group import Group
from kgtrain.runs.starting import remove_run
from kgtrain.training.stopping import StopRequest
from kgtrain.tuning import trainers
from kgtrain.tuning.space import Space
from kgtrain.tuning.strategy import Budget, Strategy
from kgtrain.tuning.study import COMPLETE, FAILED, PRUNED, STOPPED, Study, Trial
from kgtrain.tuning.trainers import Event, Order, Trainer, Trainers

# A trial's speed counts from this share of its steps on.
_TELLING_SHARE = 0.1
# If this many trials have failed and none has worked, the fault is in the fixed settings.
_MOST_FAILURES = 12
_NOT_METRICS = ("step", "epoch", "train_seconds", "best")


@dataclass
class _Running:
    trial: Trial
    final_work: float
    ordered: float
    first_step: float = math.inf
    steps: int = 1
    verdict: str | None = None  # Once it has been told to stop.


class TrialRunner:
    def __init__(self, group: Group, space: Space, study: Study, budget: Budget) -> None:
        self._group, self._space, self._study, self._budget = group, space, study, budget
        self._strategy, self._running = Strategy(space, study, budget), dict[Trainer, _Running]()
        self.busy_seconds = 0.0
        self._keep_only_the_leader(study.trials)

    def folder_of(self, trial: Trial) -> Path:
        return self._group.path / f"trial-{trial.number}"

    def run(self, pool: Trainers, stop: StopRequest) -> None:
        total, idle = self._budget.seconds, list(pool.all)
        try:
            with pool, progress("searching", round(total) if total < math.inf else None, "s") as bar:
                while not stop.signal:
                    idle = [trainer for trainer in idle if not self._start(trainer)]
                    if not self._running:
                        break
                    # A trainer that found no work asks again only when a trial has ended.
                    while (freed := self._follow(pool)) is None and not stop.signal:
                        bar.update(int(self._budget.spent) - bar.n)
                    idle += freed or []
        finally:
            for trainer in list(self._running):
                self._end(trainer, STOPPED)

    def _start(self, trainer: Trainer) -> bool:
        states = [trial.state for trial in self._study.trials]
        if states.count(FAILED) >= _MOST_FAILURES and COMPLETE not in states:
            return False
        if (chosen := self._strategy.next_trial()) is None:
            return False
        trial, config = chosen
        self._running[trainer] = _Running(trial, self._space.work(config)[1], time.monotonic())
        trainer.train(Order(config, self.folder_of(trial), is_trial=True))
        return True

    def _follow(self, pool: Trainers) -> list[Trainer] | None:
        """Take in the events of a moment, and give the trainers that have become free."""
        freed = []
        for trainer, event in pool.events(0.2):
            if (running := self._running.get(trainer)) is None:
                continue
            if event.kind == trainers.FINISHED and running.trial.valid:
                self._end(trainer, COMPLETE)
            elif event.kind in (trainers.FINISHED, trainers.FAILED):
                running.trial.problem = None if running.verdict else event.fields.get("message")
                self._end(trainer, running.verdict or (STOPPED if event.fields.get("status", 0) > 128 else FAILED))
            elif not running.verdict and (verdict := self._judge(running, event)):
                running.verdict = verdict
                trainer.dismiss()
            freed += [] if trainer in self._running else [trainer]
        # One that hangs, or is in a long step, sends no event.
        if self._study.leader and self._budget.left_at_most < 0:
            for trainer in list(self._running):
                trainer.stop()
                self._end(trainer, STOPPED)
            return []
        return freed or None

    def _judge(self, running: _Running, event: Event) -> str | None:
        """The state to end a trial with, if it should not go on."""
        (kind, fields), trial, now = event, running.trial, time.monotonic()
        if kind == "start":
            running.first_step, running.steps = now, fields["total_steps"]
        if kind == "validation":
            if fields["mrr"] > trial.mrr:
                trial.valid = {name: value for name, value in fields.items() if name not in _NOT_METRICS}
            is_weak = self._study.is_weak(trial, fields["mrr"], fields["step"] / running.steps)
            return PRUNED if is_weak and trial.point != self._space.centre else None
        if kind != "progress" or (share := fields["step"] / running.steps) < _TELLING_SHARE:
            return None
        pace = (now - running.first_step) / (share * trial.work)
        self._strategy.pace = self._strategy.pace or pace
        if pace * ((1 - share) * trial.work + running.final_work) < self._budget.left_at_most:
            return None
        if not self._study.leader and (trial.size[1] < 1 or not self._space.can_lengthen):
            return None  # The search must end with some model.
        self._strategy.pace, self._strategy.have_defaults_overrun = pace, True
        return STOPPED

    def _end(self, trainer: Trainer, state: str) -> None:
        running, before = self._running.pop(trainer), self._study.leader
        trial = running.trial
        trial.seconds = time.monotonic() - running.ordered
        self.busy_seconds += trial.seconds
        if state == COMPLETE:
            self._strategy.pace = (time.monotonic() - running.first_step) / trial.work
        self._study.end(trial, state)
        self._keep_only_the_leader([trial, before] if before else [trial])
        log.info("%s", _describe(trial, is_best=trial is self._study.leader))

    def _keep_only_the_leader(self, trials: list[Trial]) -> None:
        leader = self._study.leader
        records = [trial.as_json() for trial in self._study.trials]
        self._group.record(run=leader and self.folder_of(leader).name, trials=records)
        for trial in (trial for trial in trials if trial is not leader):
            if _has_later_work(folder := RunFolder(self.folder_of(trial))):
                log.info("%s is not the best, but is kept for what you have added to it.", folder.path)
            else:
                remove_run(folder)


def _has_later_work(folder: RunFolder) -> bool:
    """Whether an earlier winner has been re-ranked, calibrated or trained further."""
    with suppress(InputError):
        is_resumed = folder.manifest["status"] == "finished" and folder.results()["resumed_from_step"]
        return bool(is_resumed) or any(each.name in folder.manifest for each in ATTACHMENTS)
    return False


def _describe(trial: Trial, *, is_best: bool) -> str:
    outcome = trial.problem or (f"valid MRR {trial.mrr:.4f}" if trial.valid else "not validated")
    settings = " ".join(f"{key}={setting_text(value)}" for key, value in trial.settings.items())
    outcome += ", best" if is_best else ""
    return f"trial {trial.number}, {trial.state} in {trial.seconds:.0f} s: {outcome}\n  {settings}"
