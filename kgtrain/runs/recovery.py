"""Finding what is sound in a run that is to be resumed. Nothing is changed, so a refusal leaves it as it was."""

from typing import Any, NamedTuple

from kgtrain.console import log
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.models import Model
from kgtrain.runs.folder import BEST, CHECKPOINTS, RunFolder
from kgtrain.runs.integrity import DamagedRunError
from kgtrain.runs.snapshots import Snapshot, best_models, checkpoints


class ResumePoint(NamedTuple):
    checkpoint: Snapshot | None = None  # the newest that is sound
    lost_best: DamagedRunError | None = None  # what is wrong with the best model, if anything


def finished_results(run: RunFolder) -> dict[str, Any] | None:
    """None unless the run is finished, and both its results and its model are sound."""
    if run.manifest.status != "finished" or _problem_with_best(run, is_expected=True):
        return None
    try:
        return run.results()
    except DamagedRunError as error:
        log.warning("%s It is written again.", error.problem)
        return None


def find_resume_point(run: RunFolder, model: Model, graph: KnowledgeGraph) -> ResumePoint:
    is_finished, checkpoint = run.manifest.status == "finished", _newest_sound_checkpoint(run)
    if checkpoint:
        checkpoint.check_shapes(model, graph)
    elif is_finished or any(event["event"] == "checkpoint" for event in run.events()):
        raise InputError(
            f"cannot resume {run.path}: its checkpoints are missing from {run.path / CHECKPOINTS}. Restore them, "
            "start a new run from its best model with --init-from, or start again with --overwrite."
        )
    else:
        log.warning("%s has no checkpoint yet, so it starts again from step 0.", run.path)
    was_validated = checkpoint is not None and checkpoint.state["validated_step"] > 0
    return ResumePoint(checkpoint, _problem_with_best(run, is_expected=is_finished or was_validated))


def _problem_with_best(run: RunFolder, *, is_expected: bool) -> DamagedRunError | None:
    try:
        if best := best_models(run).newest():
            best.check_values()
    except DamagedRunError as error:
        return error
    return DamagedRunError(run.path / BEST, "there is no model in it") if is_expected and not best else None


def _newest_sound_checkpoint(run: RunFolder) -> Snapshot | None:
    problems: list[str] = []
    for path in checkpoints(run).paths():
        try:
            (snapshot := Snapshot(path, run.id)).check_values()
        except DamagedRunError as error:
            problems.append(error.problem)
            continue
        if problems:
            log.warning("%s Resuming from the checkpoint before it, at step %d.", problems[0], snapshot.state["step"])
        return snapshot
    if problems:
        raise InputError(f"{problems[0]} No earlier checkpoint is sound. Restore it, or start again with --overwrite.")
    return None
