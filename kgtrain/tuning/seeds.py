"""`kgtrain train --seeds`: one recipe with several seeds on one split, and their ensemble."""

import shlex
import statistics
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kgtrain.api.descriptions import describe_plan
from kgtrain.api.ensembling import ensemble
from kgtrain.api.model_parts import first_device
from kgtrain.api.planning import Data, Request, new_graph, plan_run
from kgtrain.api.reranking import NO_VALIDATION, with_reranker
from kgtrain.api.training import check_machine, train_alone
from kgtrain.config.schema import Config
from kgtrain.console import log, progress, quietly
from kgtrain.errors import InputError, RunError, RunInterrupted
from kgtrain.files import PathLike
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.machine import launch
from kgtrain.ranking.evaluation import METRICS
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.group import Group, GroupClaim
from kgtrain.runs.recovery import finished_results
from kgtrain.runs.starting import remove_run
from kgtrain.training.compatibility import is_importable
from kgtrain.training.plan import make_plan, note_ignored_settings
from kgtrain.training.stopping import StopRequest
from kgtrain.tuning.trainers import FAILED, FINISHED, Order, Place, Trainer, Trainers, places_for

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
    request, started = Request.of(config or Config(), data), time.monotonic()
    config = request.config
    _check(config, seeds, resume and (overwrite or out is None))
    remedy = "Add --resume to continue it or --overwrite to replace it"
    with GroupClaim(out, "train --seeds", may_exist=resume or overwrite, remedy=remedy) as claim:
        if resume and claim.previous:
            config = Config().updated(claim.previous["given"]).updated(config.flat(given_only=True))
        stop = StopRequest(config.train.time_limit_seconds, started)
        config, graph = _with_one_split(request._replace(config=config.updated({"train.time_limit_seconds": None})))
        if rerank and graph and not len(graph.valid):
            raise InputError(f"--rerank cannot work: {NO_VALIDATION}")
        places = _places(config, graph, seeds)
        outdated = _outdated(claim, overwrite=overwrite)
        if resume:
            _check_resumable(request._replace(config=config, graph=graph), claim, outdated)
        group = claim.take(given=config.flat(given_only=True), outdated=outdated)
        if overwrite:
            group.record(run=None)
        orders = []
        for seed in range(config.train.seed, config.train.seed + seeds):
            is_replaced = (name := f"seed-{seed}") in outdated
            own = config.updated({"train.seed": seed})
            orders.append(Order(own, group.path / name, resume=resume and not is_replaced, overwrite=is_replaced))
        if graph and len(places) > 1:
            members = _side_by_side(orders, Trainers(config, graph, places), stop, group)
        else:
            members = [_train_here(order, request._replace(graph=graph), stop, group) for order in orders]
        joined = _joined(group, members, config)
        for name in outdated.keys() - {order.out.name for order in orders}:
            remove_run(RunFolder(group.path / name))
        joined = with_reranker(joined, config) if rerank else joined
    return joined | {"runs": [own["run"] for own in members], "seeds": members, **_mean_and_spread(members)}


def _check(config: Config, seeds: int, has_bad_resume: bool) -> None:
    check_machine(config)
    if not 2 <= seeds <= _MOST_SEEDS:
        raise InputError(f"--seeds cannot be {seeds}. It should be from 2 to {_MOST_SEEDS}. One run takes train.seed.")
    if launch().ranks > 1:
        raise InputError("--seeds trains its runs on one machine, so it cannot go with torchrun.")
    if has_bad_resume:
        raise InputError("--resume needs --out, and cannot go with --overwrite.")


def _started_seeds(claim: GroupClaim) -> dict[str, RunFolder]:
    folders = map(RunFolder, sorted(claim.path.glob("seed-*")) if claim.path and claim.previous else ())
    return {folder.path.name: folder for folder in folders if folder.is_run()}


def _outdated(claim: GroupClaim, *, overwrite: bool) -> dict[str, str | None]:
    """The ids of the seeds' runs that an --overwrite, now or earlier, has not replaced yet."""
    ids = dict.fromkeys(folders := _started_seeds(claim))
    for name, folder in folders.items():
        with suppress(InputError):
            ids[name] = folder.id
    return ids if overwrite else dict(ids.items() & (claim.previous or {}).get("outdated", {}).items())


def _check_resumable(request: Request, claim: GroupClaim, outdated: Collection[str]) -> None:
    """A change that one seed would refuse must not reach those that have yet to start."""
    for name, folder in _started_seeds(claim).items():
        if name not in outdated and folder.manifest["status"] != "starting":
            own = request.config.updated({"train.seed": folder.config().train.seed})
            with quietly():
                plan_run(request._replace(config=own), folder, folder.path, 1)
            return


def _with_one_split(request: Request) -> tuple[Config, KnowledgeGraph | None]:
    """A warm start builds its own graph, so none is loaded for it."""
    config = request.config
    if config.init.run or config.init.vectors:
        seed = config.train.seed if config.data.seed is None else config.data.seed
        return config.updated({"data.seed": seed}), None
    graph = new_graph(request)[1]
    return config.updated({} if graph.split_seed is None else {"data.seed": graph.split_seed}), graph


def _places(config: Config, graph: KnowledgeGraph | None, seeds: int) -> list[Place]:
    if not graph or len(places := places_for(config, graph, seeds)) == 1:
        return []
    if not is_importable((plan := make_plan(config.updated(places[0].settings), graph)).model):
        return []
    log.info("%s\n%d seeds, of which %d train at a time.", describe_plan(plan), seeds, len(places))
    note_ignored_settings(config, plan)
    return places


def _interruption(group: Group, cause: str, status: int) -> RunInterrupted:
    again = f"repeat the command with --resume --out {shlex.quote(str(group.path))}, and no --overwrite"
    return RunInterrupted(f"stopped by {cause}. The checkpoints are saved: {again}", status, {})


def _train_here(order: Order, request: Request, stop: StopRequest, group: Group) -> dict[str, Any]:
    config = order.config.updated({"train.time_limit_seconds": stop.seconds_left})
    try:
        return train_alone(request._replace(config=config), order.out, resume=order.resume, overwrite=order.overwrite)
    except RunInterrupted as error:
        raise _interruption(group, "the time limit" if stop.is_set else "a signal", error.exit_status) from None


def _side_by_side(orders: Sequence[Order], trainers: Trainers, stop: StopRequest, group: Group) -> list[dict[str, Any]]:
    waiting, results, busy = list(reversed(orders)), {}, dict[Trainer, Order]()
    failure: Exception | None = None
    with trainers, stop, progress("training", len(orders), " seeds") as bar:
        while busy or (waiting and not (failure or stop.is_set)):
            for trainer in trainers.all:
                if trainer in busy and (failure or stop.is_set):
                    trainer.interrupt()
                elif trainer not in busy and waiting and not (failure or stop.is_set):
                    busy[trainer] = waiting.pop()
                    trainer.train(busy[trainer])
            for trainer, (kind, fields) in trainers.events(0.2):
                if (order := busy.pop(trainer, None)) and kind == FINISHED:
                    results[order.out] = dict(fields)
                    log.info("%s is finished.", order.out)
                    bar.update()
                elif order and kind == FAILED and fields["status"] < 128:
                    problem = InputError if fields["status"] == InputError.exit_status else RunError
                    failure = failure or problem(f"{order.out}: {fields['message']}")
                elif order:  # A scheduler's signal can reach a trainer first.
                    stop.signal = stop.signal or (None if failure or stop.is_set else fields["status"] - 128)
    if len(results) < len(orders):
        raise failure or _interruption(group, stop.cause, stop.exit_status)
    return [results[order.out] for order in orders]


def _joined(group: Group, members: list[dict[str, Any]], config: Config) -> dict[str, Any]:
    """An ensemble of these very models is kept, with whatever was fitted to it."""
    path, steps = group.path / _ENSEMBLE, [[Path(own["run"]).name, own["steps"]] for own in members]
    is_current = group.fields["run"] and group.fields["steps"] == steps and RunFolder(path).is_run()
    if is_current and (old := finished_results(RunFolder.open(path))):
        return old | {"run": str(path)}
    results = ensemble([own["run"] for own in members], path, overwrite=True, device=first_device(config))
    group.record(run=None)  # That also removes the old one's report.
    group.record(run=_ENSEMBLE, steps=steps)
    return results


def _mean_and_spread(members: list[dict[str, Any]]) -> dict[str, Any]:
    """By split and metric. The spread is the sample's standard deviation."""
    splits = [split for split in ("valid", "test") if members[0][split]]
    return {
        name: {split: {key: of(own[split][key] for own in members) for key in METRICS} for split in splits}
        for name, of in (("mean", statistics.fmean), ("spread", statistics.stdev))
    }
