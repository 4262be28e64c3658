"""`kgtrain train --seeds`: one recipe with several seeds on one split, and their ensemble."""

import shlex
import statistics
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kgtrain.api.ensembling import ensemble
from kgtrain.config.schema import Config
from kgtrain.console import log, progress, quietly
from kgtrain.errors import InputError, RunError, RunInterrupted
from kgtrain.files import PathLike
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.splitting import with_split_of
from kgtrain.machine import launch
from kgtrain.pipeline.finishing import first_device
from kgtrain.pipeline.planning import Data, TrainingRequest, new_graph, plan_run
from kgtrain.pipeline.reranking import FEATURES_UNUSED, NO_VALIDATION, with_reranker
from kgtrain.pipeline.training import check_machine, train_alone
from kgtrain.ranking.evaluation import metric_names
from kgtrain.report.text import describe_plan
from kgtrain.runs.claim import Claim
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.group import Group
from kgtrain.runs.recovery import finished_results
from kgtrain.runs.starting import remove_run
from kgtrain.training.compatibility import is_importable
from kgtrain.training.plan import make_plan, note_ignored_settings
from kgtrain.training.stopping import StopRequest
from kgtrain.training.warm_start import split_seed
from kgtrain.tuning.scheduler import Action, Workload, schedule
from kgtrain.tuning.trainers import FINISHED, Slot, Task, TrainerMessage, TrainerPool, slots_for

_ENSEMBLE, _MOST_SEEDS = "ensemble", 1000


def train_seeds(
    config: Config | None,
    seeds: int,
    out: PathLike | None = None,
    *,
    data: Data | None = None,
    resume: bool = False,
    overwrite: bool = False,
    rerank: bool = False,
) -> dict[str, Any]:
    """Train with this many seeds from `train.seed` on, and give what `kgtrain train --seeds --json` prints."""
    request, started = TrainingRequest.of(config or Config(), data), time.monotonic()
    config = request.config
    _check(config, seeds)
    with Claim(out, "train --seeds", resume=resume, overwrite=overwrite) as claim:
        previous = Group.existing(claim)
        if resume and previous:
            config = Config().updated(previous.fields["given"]).updated(config.flat(given_only=True))
        stop = StopRequest(config.train.time_limit_seconds, started)
        config, graph = _with_one_split(request._replace(config=config.updated({"train.time_limit_seconds": None})))
        rerank = rerank or (config.data.has_features and (graph is None or len(graph.valid) > 0))
        if config.data.has_features and not rerank:
            log.warning(FEATURES_UNUSED)
        if rerank and graph and not len(graph.valid):
            raise InputError(f"--rerank cannot work: {NO_VALIDATION}")
        outdated = _outdated(previous, overwrite=overwrite) if previous else {}
        if resume and previous:
            graph = _resumed_graph(request._replace(config=config, graph=graph), previous, outdated)
        slots = _slots(config, graph, seeds)
        group = Group.start(claim, given=config.flat(given_only=True), outdated=outdated)
        if overwrite:
            group.record(run=None)
        tasks = []
        for seed in range(config.train.seed, config.train.seed + seeds):
            is_replaced = (name := f"seed-{seed}") in outdated
            seeded = config.updated({"train.seed": seed})
            tasks.append(Task(seeded, group.path / name, resume=resume and not is_replaced, overwrite=is_replaced))
        if graph and len(slots) > 1:
            members = _SeedRunner(tasks, stop, group).run(TrainerPool(config, graph, slots))
        else:
            members = [_train_here(task, request._replace(graph=graph), stop, group) for task in tasks]
        joined = _ensemble_of(group, members, config)
        for name in outdated.keys() - {task.out.name for task in tasks}:
            remove_run(RunFolder(group.path / name))
        joined = with_reranker(joined, config) if rerank else joined
    return joined | {"runs": [member["run"] for member in members], "seeds": members, **_mean_and_spread(members)}


def _check(config: Config, seeds: int) -> None:
    check_machine(config)
    if not 2 <= seeds <= _MOST_SEEDS:
        raise InputError(f"--seeds cannot be {seeds}. It should be from 2 to {_MOST_SEEDS}. One run takes train.seed.")
    if launch().ranks > 1:
        raise InputError("--seeds trains its runs on one machine, so it cannot go with torchrun.")


def _started_seeds(group: Group) -> dict[str, RunFolder]:
    folders = map(RunFolder, sorted(group.path.glob("seed-*")))
    return {folder.path.name: folder for folder in folders if folder.is_run()}


def _outdated(group: Group, *, overwrite: bool) -> dict[str, str | None]:
    """The ids of the seeds' runs that an --overwrite, now or earlier, has not replaced yet."""
    ids = dict.fromkeys(folders := _started_seeds(group))
    for name, folder in folders.items():
        with suppress(InputError):
            ids[name] = folder.id
    return ids if overwrite else dict(ids.items() & group.fields.get("outdated", {}).items())


def _resumed_graph(request: TrainingRequest, group: Group, outdated: Collection[str]) -> KnowledgeGraph | None:
    """Seeds that have yet to start get the split of those that have, and no change that one of those would refuse."""
    for name, folder in _started_seeds(group).items():
        if name not in outdated and folder.manifest.status != "starting":
            seeded = request.config.updated({"train.seed": folder.config().train.seed})
            with quietly():
                plan_run(request._replace(config=seeded), folder, folder.path, 1)
            return request.graph and with_split_of(request.graph, folder.graph())
    return request.graph


def _with_one_split(request: TrainingRequest) -> tuple[Config, KnowledgeGraph | None]:
    """A warm start builds its own graph, so none is loaded for it."""
    config = request.config
    if config.init.run or config.init.vectors:
        # Any other seed than the old run's would ask for a new split.
        source = config
        if config.init.run and config.data.seed is None:
            source = RunFolder.read(config.init.run, RunFolder.config)
        return config.updated({"data.seed": split_seed(source)}), None
    graph = new_graph(request)[1]
    return config.updated({} if graph.split_seed is None else {"data.seed": graph.split_seed}), graph


def _slots(config: Config, graph: KnowledgeGraph | None, seeds: int) -> list[Slot]:
    """None at all where the seeds have to train one after the other, in this process."""
    if not graph or len(slots := slots_for(config, graph, seeds)) == 1:
        return []
    if not is_importable((plan := make_plan(config.updated(slots[0].settings), graph)).model):
        return []
    log.info("%s\n%d seeds, of which %d train at a time.", describe_plan(plan), seeds, len(slots))
    note_ignored_settings(config, plan)
    return slots


def _interruption(group: Group, cause: str, status: int) -> RunInterrupted:
    again = f"repeat the command with --resume --out {shlex.quote(str(group.path))}, and no --overwrite"
    return RunInterrupted(f"stopped by {cause}. The checkpoints are saved: {again}", status, {})


def _train_here(task: Task, request: TrainingRequest, stop: StopRequest, group: Group) -> dict[str, Any]:
    config = task.config.updated({"train.time_limit_seconds": stop.seconds_left})
    try:
        return train_alone(request._replace(config=config), task.out, resume=task.resume, overwrite=task.overwrite)
    except RunInterrupted as error:
        raise _interruption(group, "the time limit" if stop.is_set else "a signal", error.exit_status) from None


class _SeedRunner(Workload):
    """Trains the seeds side by side. When one fails or a stop is requested, the others save checkpoints and stop."""

    def __init__(self, tasks: Sequence[Task], stop: StopRequest, group: Group) -> None:
        self._tasks, self._waiting, self._stop, self._group = tasks, iter(tasks), stop, group
        self._results: dict[Path, dict[str, Any]] = {}
        self._failure: Exception | None = None

    def run(self, pool: TrainerPool) -> list[dict[str, Any]]:
        with self._stop, progress("training", len(self._tasks), " seeds") as self._bar:
            schedule(self, pool)
        if len(self._results) < len(self._tasks):
            raise self._failure or _interruption(self._group, self._stop.cause, self._stop.exit_status)
        return [self._results[task.out] for task in self._tasks]

    @property
    def _is_stopping(self) -> bool:
        return self._failure is not None or self._stop.is_set

    def next_task(self) -> Task | None:
        return None if self._is_stopping else next(self._waiting, None)

    def on_end(self, task: Task, outcome: TrainerMessage) -> None:
        if outcome.kind == FINISHED:
            self._results[task.out] = dict(outcome.fields)
            log.info("%s is finished.", task.out)
            self._bar.update()
        elif (status := outcome.fields["status"]) < 128:
            error = InputError if status == InputError.exit_status else RunError
            self._failure = self._failure or error(f"{task.out}: {outcome.fields['message']}")
        elif not self._is_stopping:  # A signal to the whole job, as from Slurm, can reach a trainer first.
            self._stop.signal = status - 128

    def poll(self) -> Action:
        return Action.INTERRUPT if self._is_stopping else Action.CONTINUE


def _ensemble_of(group: Group, members: list[dict[str, Any]], config: Config) -> dict[str, Any]:
    """An ensemble of these very models is kept, with whatever was fitted to it."""
    path, steps = group.path / _ENSEMBLE, [[Path(member["run"]).name, member["steps"]] for member in members]
    is_current = group.fields["run"] and group.fields["steps"] == steps and RunFolder(path).is_run()
    if is_current and (old := finished_results(RunFolder.open(path))):
        return old | {"run": str(path)}
    results = ensemble([member["run"] for member in members], path, overwrite=True, device=first_device(config))
    group.record(run=None)  # That also removes the old one's report.
    group.record(run=_ENSEMBLE, steps=steps)
    return results


def _mean_and_spread(members: list[dict[str, Any]]) -> dict[str, Any]:
    """By split and metric. The spread is the sample's standard deviation."""
    splits = [split for split in ("valid", "test") if members[0][split]]
    return {
        name: {
            split: {key: statistic(member[split][key] for member in members) for key in metric_names(members[0][split])}
            for split in splits
        }
        for name, statistic in (("mean", statistics.fmean), ("spread", statistics.stdev))
    }
