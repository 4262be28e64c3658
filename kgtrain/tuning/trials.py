"""Running a search's trials side by side. Only the best trial's folder is kept."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kgtrain.console import log, progress
from kgtrain.errors import InputError
from kgtrain.ranking.evaluation import followed_metric, followed_value, metric_title
from kgtrain.report.text import setting_text
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.group import Group
from kgtrain.runs.starting import remove_run
from kgtrain.training.stopping import StopRequest
from kgtrain.tuning.scheduler import Action, Workload, schedule
from kgtrain.tuning.space import SearchSpace
from kgtrain.tuning.strategy import Budget, Strategy
from kgtrain.tuning.study import COMPLETE, FAILED, PRUNED, STOPPED, Study, TrialRecord
from kgtrain.tuning.trainers import FINISHED, Task, TrainerMessage, TrainerPool

# A trial's speed is too noisy to act on until it has taken this share of its steps.
_SHARE_BEFORE_TIMING = 0.1
# If this many trials have failed and none has worked, the fault is in the fixed settings.
_MOST_FAILURES = 12
_NOT_METRICS = ("step", "epoch", "train_seconds", "best")


@dataclass
class _RunningTrial:
    trial: TrialRecord
    final_work: float  # nominal seconds for the final ranking, should it win
    assigned_at: float  # a `time.monotonic()`
    first_step_at: float = math.inf
    total_steps: int = 1
    verdict: str | None = None  # the state that it ends in, once it has been told to stop


class TrialRunner(Workload):
    def __init__(self, group: Group, space: SearchSpace, study: Study, budget: Budget, stop: StopRequest) -> None:
        self._group, self._space, self._study, self._budget = group, space, study, budget
        self._strategy, self._stop = Strategy(space, study, budget), stop
        self._running: dict[Path, _RunningTrial] = {}  # by folder
        self.busy_seconds = 0.0
        self._keep_only_the_best(study.trials)

    def folder_of(self, trial: TrialRecord) -> Path:
        return self._group.path / f"trial-{trial.number}"

    def run(self, pool: TrainerPool) -> None:
        seconds = self._budget.seconds
        try:
            with progress("searching", round(seconds) if seconds < math.inf else None, "s") as self._bar:
                schedule(self, pool)
        finally:
            for running in list(self._running.values()):
                self._end(running, STOPPED)

    def next_task(self) -> Task | None:
        states = [trial.state for trial in self._study.trials]
        if self._stop.signal or (states.count(FAILED) >= _MOST_FAILURES and COMPLETE not in states):
            return None
        if (chosen := self._strategy.next_trial()) is None:
            return None
        trial, config = chosen
        self._running[self.folder_of(trial)] = _RunningTrial(trial, self._space.work(config).final, time.monotonic())
        return Task(config, self.folder_of(trial), is_trial=True)

    def should_prune(self, task: Task, event: TrainerMessage) -> bool:
        running = self._running[task.out]
        if running.verdict:
            return False  # It has been told already.
        running.verdict = self._judge(running, event)
        return running.verdict is not None

    def on_end(self, task: Task, outcome: TrainerMessage) -> None:
        running = self._running[task.out]
        if outcome.kind == FINISHED and running.trial.valid:
            self._end(running, COMPLETE)
        elif running.verdict:
            self._end(running, running.verdict)
        else:
            running.trial.problem = outcome.fields.get("message")
            was_signalled = outcome.fields.get("status", 0) > 128
            self._end(running, STOPPED if was_signalled else FAILED)

    def poll(self) -> Action:
        self._bar.update(int(self._budget.spent) - self._bar.n)
        # A trial that hangs, or is in a long step, sends no event and so cannot be pruned.
        is_overdue = self._study.best and self._budget.left_at_most < 0
        return Action.ABANDON if self._stop.signal or is_overdue else Action.CONTINUE

    def _judge(self, running: _RunningTrial, event: TrainerMessage) -> str | None:
        """The state to end a trial with, if it should not go on."""
        (kind, fields), trial, now = event, running.trial, time.monotonic()
        if kind == "start":
            running.first_step_at, running.total_steps = now, fields["total_steps"]
        if kind == "validation":
            if followed_value(fields) > trial.score:
                trial.valid = {name: value for name, value in fields.items() if name not in _NOT_METRICS}
            lags = self._study.lags(trial, followed_value(fields), fields["step"] / running.total_steps)
            return PRUNED if lags and trial.point != self._space.centre else None
        if kind != "progress" or (share := fields["step"] / running.total_steps) < _SHARE_BEFORE_TIMING:
            return None
        pace = (now - running.first_step_at) / (share * trial.work)
        self._strategy.pace = self._strategy.pace or pace
        if pace * ((1 - share) * trial.work + running.final_work) < self._budget.left_at_most:
            return None
        if not self._study.best and (trial.scale.length < 1 or not self._space.can_lengthen):
            return None  # The search must end with some model.
        self._strategy.pace, self._strategy.have_defaults_overrun = pace, True
        return STOPPED

    def _end(self, running: _RunningTrial, state: str) -> None:
        trial, best_before = running.trial, self._study.best
        del self._running[self.folder_of(trial)]
        trial.seconds = time.monotonic() - running.assigned_at
        self.busy_seconds += trial.seconds
        if state == COMPLETE:
            self._strategy.pace = (time.monotonic() - running.first_step_at) / trial.work
        self._study.end(trial, state)
        self._keep_only_the_best([trial, best_before] if best_before else [trial])
        log.info("%s", _describe(trial, is_best=trial is self._study.best))

    def _keep_only_the_best(self, trials: list[TrialRecord]) -> None:
        best = self._study.best
        records = [trial.as_json() for trial in self._study.trials]
        self._group.record(run=best and self.folder_of(best).name, trials=records)
        for trial in trials:
            if trial is best:
                continue
            if _has_later_work(folder := RunFolder(self.folder_of(trial))):
                log.info("%s is not the best, but is kept for what you have added to it.", folder.path)
            else:
                remove_run(folder)


def _has_later_work(folder: RunFolder) -> bool:
    """Whether an earlier winner has been re-ranked, calibrated or trained further."""
    with suppress(InputError):
        is_resumed = folder.manifest.status == "finished" and folder.results()["resumed_from_step"]
        return bool(is_resumed) or bool(folder.manifest.attachments)
    return False


def _describe(trial: TrialRecord, *, is_best: bool) -> str:
    metric = trial.valid and metric_title(followed_metric(trial.valid))
    outcome = trial.problem or (f"valid {metric} {trial.score:.4f}" if metric else "not validated")
    settings = " ".join(f"{key}={setting_text(value)}" for key, value in trial.settings.items())
    outcome += ", best" if is_best else ""
    return f"trial {trial.number}, {trial.state} in {trial.seconds:.0f} s: {outcome}\n  {settings}"
