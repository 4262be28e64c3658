"""Choosing the next trial.

The first has the defaults. The next are *probes*, which each change one setting of the best point so far, and then
Optuna's sampler takes over. Late in the budget come the *large* trials: the best points with a model as large as the
time allows, and then probes from those.
"""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from kgtrain.config.schema import Config
from kgtrain.tuning.space import Point, Scale, SearchSpace
from kgtrain.tuning.study import COMPLETE, FAILED, RUNNING, STOPPED, Study, TrialRecord

# Large trials begin at these shares of the time and of the trials, and each takes about this share of the time.
_LARGE_FROM_TIME, _LARGE_FROM_TRIALS, _TIME_OF_A_LARGE_TRIAL = 0.38, 0.75, 0.2
# Without a time limit, a large trial may cost this many ordinary ones.
_WORK_OF_AN_UNTIMED_LARGE_TRIAL = 3
# A model that is less than this much larger gains too little to be worth a second trial of its point.
_LEAST_GROWTH = 1.7
_POINTS_TRIED_LARGE = 2
# If the sampler draws this many points in a row that were all tried before, there are taken to be no others.
_MOST_REPEATS = 30
# Trials are planned to end by the first share of the budget, and are stopped if they would pass the second.
_PLANNED_SHARE, _ALLOWED_SHARE = 0.99, 1.05
_CLOSING_SECONDS = 1.5  # for ending the trainers and writing the results


class Budget(NamedTuple):
    started: float  # a `time.monotonic()`
    seconds: float  # infinite where only the trials are counted
    trials: float  # infinite where only the time is

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left_to_plan(self) -> float:
        return _PLANNED_SHARE * self.seconds - self.spent - _CLOSING_SECONDS

    @property
    def left_at_most(self) -> float:
        return _ALLOWED_SHARE * self.seconds - self.spent - _CLOSING_SECONDS


class Proposal(NamedTuple):
    point: Point | None  # None to let the sampler choose
    probe: list[Any] | None = None  # a key and its value


class Strategy:
    def __init__(self, space: SearchSpace, study: Study, budget: Budget) -> None:
        self._space, self._study, self._budget = space, study, budget
        self._earlier_seconds = max((trial.started + trial.seconds for trial in study.trials), default=0.0)
        finished = [trial.seconds / trial.work for trial in study.trials if trial.state == COMPLETE]
        # Seconds on this machine for one nominal second. It is 0, so that any trial fits, until one has been timed.
        self.pace = finished[-1] if finished else 0.0
        self.have_defaults_overrun = False

    @property
    def _counted(self) -> list[TrialRecord]:
        return [trial for trial in self._study.trials if trial.state != STOPPED]

    def next_trial(self) -> tuple[TrialRecord, Config] | None:
        """None if no new trial fits what is left."""
        budget, done = self._budget, self._counted
        if len(done) >= budget.trials or (self._study.best and budget.left_to_plan <= 0):
            return None
        is_late = budget.spent > _LARGE_FROM_TIME * budget.seconds or len(done) >= _LARGE_FROM_TRIALS * budget.trials
        is_large = is_late and self._study.best is not None
        for point, probe in self._proposals(is_large):
            handle = self._study.ask(point)
            scale = self._scale(handle.params, is_large) if done or self.have_defaults_overrun else Scale()
            if scale is not None:
                config = self._space.config(handle.params, scale)
                if (settings := self._space.varied(config)) not in [trial.settings for trial in done]:
                    started, work = self._earlier_seconds + budget.spent, self._space.work(config).trial
                    number = len(self._study.trials) + 1
                    self._study.begin(
                        TrialRecord(number, settings, handle.params, list(scale), work, started, probe, handle=handle)
                    )
                    return self._study.trials[-1], config
            self._study.drop(handle)
            if scale is None and point is None:
                break
        return None

    def _proposals(self, is_large: bool) -> Iterator[Proposal]:
        done, centre, best = self._counted, self._space.centre, self._study.best
        if not any(trial.point == centre for trial in done):
            yield Proposal(centre)
        if is_large and best:
            ranked = sorted((trial for trial in done if trial.state == COMPLETE), key=lambda trial: -trial.score)
            large = [trial for trial in done if trial.scale.factor > 1]
            points = [trial.point for trial in ranked if trial.scale.factor <= 1][:_POINTS_TRIED_LARGE]
            yield from (Proposal(point) for point in points if point not in [trial.point for trial in large])
            if large:
                for key, value in self._space.probes_when_large(best.point):
                    if key not in [trial.probe[0] for trial in large if trial.probe]:
                        yield Proposal(best.point | {key: value}, [key, value])
        probes = self._space.probes
        if best and best.probe and best.scale.factor <= 1:
            probes = self._space.probe_beyond(*best.probe) + probes
        for key, value in probes:
            if [key, value] not in [trial.probe for trial in done]:
                yield Proposal(self._best_point() | {key: value}, [key, value])
        yield from [Proposal(None)] * _MOST_REPEATS

    def _best_point(self) -> Point:
        """The best trial's, joined with the probes that ran beside it and also beat all trials before them."""
        point, finished = dict(self._space.centre), [trial for trial in self._counted if trial.state == COMPLETE]
        for trial in sorted(finished, key=lambda trial: trial.score):
            before = [
                other.score
                for other in finished
                if other.started + other.seconds <= trial.started or other.probe is None
            ]
            if trial.probe and trial.score > max(before, default=math.inf):
                point[trial.probe[0]] = trial.probe[1]
        if best := self._study.best:
            point |= {key: value for key, value in best.point.items() if value != self._space.centre[key]}
        return point

    def _scale(self, point: Point, is_large: bool) -> Scale | None:
        """None if the point does not fit the time. Only a search that has no model yet cuts a trial's epochs."""
        space, left = self._space, self._budget.left_to_plan
        work, final = space.work(space.config(point, Scale()))
        if self.pace * (work + final) > left and self.pace:
            if self._study.best or (not space.can_lengthen and any(trial.state == RUNNING for trial in self._counted)):
                return None
            return Scale(1, max(0.01, 0.8 * (left / self.pace - final) / work)) if space.can_lengthen else Scale()
        if not is_large:
            return Scale()
        if left == math.inf:
            affordable = _WORK_OF_AN_UNTIMED_LARGE_TRIAL * (work + final)
        else:
            affordable = left / max(1, round(left / (_TIME_OF_A_LARGE_TRIAL * self._budget.seconds))) / self.pace
        # A wide model that failed has most likely run out of memory, so later ones stay well below its width.
        failed = [trial.scale.width for trial in self._counted if trial.state == FAILED and trial.scale.width > 1]
        widest, largest = min(failed, default=math.inf) / 1.5, Scale()
        for scale in space.larger_scales():
            if scale.width > widest or sum(space.work(space.config(point, scale))) > affordable:
                break
            largest = scale
        return largest if largest.factor >= _LEAST_GROWTH else Scale()
