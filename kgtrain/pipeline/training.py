"""From settings and a folder to a planned run, alone or as one of torchrun's ranks."""

import shlex
import signal
import sys
import time
from pathlib import Path
from typing import Any

from kgtrain.checking.first_run import checked, problem_of_rank
from kgtrain.checking.timing import timed
from kgtrain.checking.trial import Trial
from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.devices.choosing import check_gpus
from kgtrain.devices.processor import threads
from kgtrain.errors import InputError, RunInterrupted, describe_failure
from kgtrain.machine import launch
from kgtrain.models import model_class
from kgtrain.parallel.cluster.agreement import agree, check_shared
from kgtrain.parallel.cluster.owners import follow
from kgtrain.parallel.cluster.ranks import END, Ranks
from kgtrain.pipeline import resuming
from kgtrain.pipeline.planning import TrainingRequest, plan_run
from kgtrain.pipeline.refitting import kept_attachments, with_attachments
from kgtrain.pipeline.reranking import FEATURES_UNUSED, NO_VALIDATION
from kgtrain.pipeline.running import TrainingRun
from kgtrain.report.text import describe_plan
from kgtrain.runs.attachments import RERANKER
from kgtrain.runs.claim import DEFAULT_PARENT, Claim, run_of_launch
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.recovery import ResumePoint, finished_results
from kgtrain.runs.starting import resume_run, start_run
from kgtrain.training.needs import check_fit, needs
from kgtrain.training.placement import gpus_of
from kgtrain.training.plan import note_ignored_settings
from kgtrain.training.stopping import StopRequest


def train_request(request: TrainingRequest, out: Path | None, **options: bool) -> dict[str, Any]:
    """`options` are `resume`, `overwrite` and `dry_run`."""
    if launch().ranks > 1:
        result = _train_as_rank(request, out, options)
    else:
        check_machine(request.config, may_imagine_ranks=options["dry_run"])
        result = _train(request, out, None, [], **options)
    return result if options["dry_run"] or launch().rank else with_attachments(result, request)


def train_alone(
    request: TrainingRequest, out: Path, *, resume: bool = False, overwrite: bool = False
) -> dict[str, Any]:
    """One of a group of runs."""
    return _train(request, out, None, [], dry_run=False, resume=resume, overwrite=overwrite)


def check_machine(config: Config, *, may_imagine_ranks: bool = False) -> None:
    if isinstance(config.parallel.devices, tuple):
        check_gpus(config.parallel.devices, "parallel.devices")
    gpus_of(config)  # This raises where the machine's cards cannot be used.
    model_class(config.model.name)
    if config.parallel.ranks not in (1, launch().ranks) and not may_imagine_ranks:
        raise InputError(
            f"parallel.ranks is {config.parallel.ranks}, but this run has {launch().ranks}. "
            "Unset it, and start ranks with torchrun."
        )


def _train_as_rank(request: TrainingRequest, out: Path | None, options: dict[str, Any]) -> dict[str, Any]:
    """Every rank gives rank 0's result, or raises if that does."""
    config, problem = request.config, None
    try:
        check_machine(config)
    except InputError as error:
        problem = str(error)
    ranks = Ranks(launch(), config.parallel.stall_seconds)
    try:
        with ranks.in_step():
            agents, problem = agree(ranks, config, {"--out": out and str(out), **options}, problem)
        if ranks.rank:
            with threads(config.parallel.threads):
                return follow(ranks, lambda *trial: problem_of_rank(Trial(*trial)))
        return _lead(request, out, ranks, agents, options, problem)
    finally:
        ranks.close()


def _lead(
    request: TrainingRequest,
    out: Path | None,
    ranks: Ranks,
    agents: list[str],
    options: dict[str, Any],
    problem: str | None,
) -> dict[str, Any]:
    result, failure = {}, None
    try:
        if problem:
            raise InputError(problem)
        if earlier := run_of_launch(out, agents):
            log.info("torchrun has restarted the ranks of %s.", earlier)
            out, options = earlier, options | {"resume": True, "overwrite": False}
        result = _train(request, out, ranks, agents, **options)
        return result
    except BaseException as error:
        failure = f"rank 0: {describe_failure(error) or repr(error)}", getattr(error, "exit_status", 1)
        raise
    finally:
        if ranks.can_talk:
            with ranks.in_step():
                ranks.order(END, result, failure)


def _train(
    request: TrainingRequest,
    out: Path | None,
    ranks: Ranks | None,
    agents: list[str],
    *,
    dry_run: bool,
    **claiming: bool,
) -> dict[str, Any]:
    config, launched = request.config, time.time()
    with Claim(out, **claiming) as claim:
        if (previous := claim.previous) and {*agents} & {*previous.manifest.agents}:
            launched = _first_launch(previous, config)
        stop = StopRequest(config.train.time_limit_seconds, time.monotonic() - (time.time() - launched))
        plan, inheritance, fresh_epochs, input_digest = plan_run(
            request._replace(is_dry=dry_run), previous, out, ranks.size if ranks else config.parallel.ranks
        )
        kept = kept_attachments(plan.config, plan.graph) if inheritance and not dry_run else {}
        has_combiner = (
            RERANKER in kept or (dry_run and plan.config.init.run) or (previous and previous.manifest.reranker)
        )
        if not has_combiner and (request.reranks or plan.graph.features) and not plan.has_validation_triples:
            if request.reranks:
                raise InputError(f"--rerank cannot work: {NO_VALIDATION}")
            log.warning(FEATURES_UNUSED)
        is_extended = previous is not None and resuming.is_extended(plan, previous)
        if previous and not (is_extended or dry_run) and (results := finished_results(previous)):
            log.info("%s is finished already.", previous.path)
            return results | {"run": str(previous.path), "resumed_from_step": results["steps"]}
        resume_point = resuming.resume_point_of(plan, previous) if previous else ResumePoint()
        plan = plan if dry_run else timed(plan)
        log.info("%s", describe_plan(plan))
        note_ignored_settings(config, plan)
        if ranks or plan.config.parallel.ranks == 1:
            check_fit(plan.config, plan.model, plan.graph, out or DEFAULT_PARENT)
        if dry_run:
            need = needs(plan.config, plan.model, plan.graph)._asdict()
            sizes = {f"{name}_bytes": size for name, size in need.items()}
            return {"settings": plan.config.model_dump(mode="json"), "steps": plan.total_steps, **sizes}

        plan = checked(plan, ranks)
        folder = claim.take()
        if ranks:
            check_shared(ranks, folder.path)
        given = (previous.manifest.given if previous else {}) | config.flat(given_only=True)
        command = [] if plan.config.init.removes else sys.argv  # Its words may name what is removed.
        fields = {"command": command, "given": given, "total_steps": plan.total_steps, "agents": agents}
        if previous:
            resume_run(folder, plan.config, **fields, launched=launched)
        else:
            ancestry = {"fresh_epochs": fresh_epochs, "untrained": inheritance and inheritance.trained.untrained}
            start_run(
                folder, plan.config, plan.graph, **fields, launched=launched, input_digest=input_digest, **ancestry
            )
        for attachment, arrays in kept.items():
            attachment.save(folder, None, arrays)
        log.info("Run folder: %s", folder.path)
        return TrainingRun(plan, folder, stop, inheritance, ranks, resume_point, request.on_event).complete()


def _first_launch(run: RunFolder, config: Config) -> float:
    """For ranks that torchrun has restarted. It does so after any stop, and the time limit is for all attempts."""
    launched, limit = run.manifest.launched or time.time(), config.train.time_limit_seconds
    if limit and time.time() - launched >= limit and run.manifest.status != "finished":
        raise RunInterrupted(
            f"train.time_limit_seconds is used up. Continue with --resume --out {shlex.quote(str(run.path))}",
            128 + signal.SIGTERM,
            {},
        )
    return launched
