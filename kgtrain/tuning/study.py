"""The trials of a search, kept in Optuna's journal. Optuna also suggests points, and says which trials lag."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from kgtrain.ranking.evaluation import followed_metric, followed_value
from kgtrain.runs.integrity import reading
from kgtrain.tuning.space import Point, Scale

JOURNAL = "journal.log"
RUNNING, COMPLETE, PRUNED, FAILED, STOPPED = "running", "complete", "pruned", "failed", "stopped"
# Trials are compared at tenths of their length. A good one with a high rate or penalty often lags in the first few.
_STAGES, _WARM_UP_STAGES = 10, 4
_TRIALS_BEFORE_PRUNING = 4


@dataclass
class TrialRecord:
    """The journal stores all but the handle by name, so a search on disk depends on these names."""

    number: int
    settings: dict[str, Any]  # the values of those that vary
    point: Point
    size: list[float]  # a `Scale`
    work: float  # in nominal seconds
    started: float  # seconds into the search, over all its attempts
    probe: list[Any] | None = None  # the key and the value that it tries on the best point so far
    state: str = RUNNING
    seconds: float = 0.0
    valid: dict[str, Any] | None = None  # the metrics of its best validation
    problem: str | None = None
    handle: optuna.Trial | None = field(default=None, repr=False)

    @property
    def score(self) -> float:
        """Its `eval.metric`."""
        return followed_value(self.valid) if self.valid else -math.inf

    @property
    def scale(self) -> Scale:
        return Scale(*self.size)

    def as_json(self) -> dict[str, Any]:
        metrics = {name: self.valid[name] for name in ("mrr", followed_metric(self.valid))} if self.valid else {}
        names = "number", "state", "started", "seconds", "settings", "problem"
        return {name: getattr(self, name) for name in names} | {"mrr": None} | metrics


class _NoLock(JournalFileOpenLock):
    """The folder's lock keeps other searches out already. Optuna's lock is a file, which a kill would leave behind."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None: ...


class Study:
    def __init__(self, folder: Path, distributions: Mapping[str, BaseDistribution], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._distributions, path = dict(distributions), folder / JOURNAL
        with reading(path):
            content = path.read_bytes() if path.exists() else b""
            if content:
                os.truncate(path, content.rfind(b"\n") + 1)  # A kill may have cut the last line short.
            self._study = optuna.create_study(
                storage=JournalStorage(JournalFileBackend(str(path), _NoLock(str(path)))),
                # A resumed search must not draw the same numbers again.
                sampler=optuna.samplers.TPESampler(n_startup_trials=2, seed=(seed + len(content)) % 2**32),
                pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _WARM_UP_STAGES),
                study_name="kgtrain",
                direction="maximize",
                load_if_exists=True,
            )
            self.trials: list[TrialRecord] = []
            for stored in self._study.get_trials(deepcopy=False):
                if "trial" in stored.user_attrs:
                    self.trials.append(trial := TrialRecord(**stored.user_attrs["trial"]))
                    if trial.state == RUNNING or not stored.state.is_finished():
                        trial.state = STOPPED
                if stored.state == TrialState.RUNNING:
                    self._study.tell(stored.number, state=TrialState.FAIL)
                elif stored.state == TrialState.WAITING:
                    # The search was killed inside `ask`. The next call would get this point in place of its own.
                    self.drop(self._study.ask())

    @property
    def best(self) -> TrialRecord | None:
        """The complete trial with the highest score. Of equal ones, the first."""
        return max(
            (trial for trial in self.trials if trial.state == COMPLETE), key=lambda trial: trial.score, default=None
        )

    def ask(self, point: Point | None) -> optuna.Trial:
        """Open a trial at this point, or else at one that the sampler chooses."""
        if point is not None:
            self._study.enqueue_trial(point)
        return self._study.ask(self._distributions)

    def drop(self, handle: optuna.Trial) -> None:
        self._study.tell(handle, state=TrialState.FAIL)

    def begin(self, trial: TrialRecord) -> None:
        self.trials.append(trial)
        self._store(trial)

    def lags(self, trial: TrialRecord, score: float, share_done: float) -> bool:
        """Whether it lags behind half of the finished trials, as they were at this share of their length."""
        assert trial.handle is not None
        stage = round(_STAGES * share_done)
        if stage not in self._study.get_trials(deepcopy=False)[trial.handle.number].intermediate_values:
            trial.handle.report(score, stage)
        return stage < _STAGES and trial.handle.should_prune()

    def end(self, trial: TrialRecord, state: str) -> None:
        assert trial.handle is not None
        trial.state = state
        self._store(trial)
        if state == COMPLETE:
            self._study.tell(trial.handle, trial.score)
        else:  # A failure is told as pruned, because the sampler avoids pruned points and ignores failed ones.
            self._study.tell(trial.handle, state=TrialState.FAIL if state == STOPPED else TrialState.PRUNED)

    def _store(self, trial: TrialRecord) -> None:
        assert trial.handle is not None
        trial.handle.set_user_attr("trial", {name: value for name, value in vars(trial).items() if name != "handle"})


def importances(trials: list[TrialRecord]) -> dict[str, float]:
    """By setting, how far its values in the best quarter of the trials differ from those in all. They add up to 1."""
    trials = [trial for trial in trials if trial.valid and trial.state in (COMPLETE, PRUNED)]
    if len(trials) < 5:
        return {}
    columns = {key: [trial.settings[key] for trial in trials] for key in trials[0].settings}
    distributions = {key: _distribution_covering(values) for key, values in columns.items() if len(set(values)) > 1}
    scores = sorted(trial.score for trial in trials)
    if not distributions or scores[0] == scores[-max(2, math.ceil(len(trials) / 4))]:
        return {}
    study = optuna.create_study(direction="maximize")
    for trial in trials:
        params = {key: trial.settings[key] for key in distributions}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=trial.score))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=max(0.25, 2 / len(trials)))
    return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _distribution_covering(values: list[Any]) -> BaseDistribution:
    if all(type(value) in (int, float) for value in values):
        return FloatDistribution(min(values), max(values), log=min(values) > 0)
    return CategoricalDistribution(list(dict.fromkeys(values)))
