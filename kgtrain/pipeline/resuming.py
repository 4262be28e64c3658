"""Deciding whether a command continues the run that is already in its folder."""

from collections.abc import Mapping
from dataclasses import replace

from kgtrain.config.files import with_absolute_paths
from kgtrain.config.schema import Config, tagged
from kgtrain.config.tags import Tag
from kgtrain.console import log
from kgtrain.data.additions import digest_of_details, read_additions
from kgtrain.data.formats.triples import Triples
from kgtrain.data.growing import holds_all
from kgtrain.data.loading import load_graph
from kgtrain.data.removals import Removal, Remover
from kgtrain.errors import InputError
from kgtrain.kg.editing import with_relations_first
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.removed import kept_out
from kgtrain.kg.splitting import with_split_of
from kgtrain.pipeline.describing import described
from kgtrain.runs.folder import RunFolder
from kgtrain.runs.recovery import ResumePoint, find_resume_point
from kgtrain.training.loop import Progress
from kgtrain.training.plan import Plan

_REMEDY = "Restore it, or start a new run with another --out."


def resumed_settings(given: Config, run: RunFolder) -> Config:
    """The run's saved settings under those given now. The machine's part is chosen afresh unless it was ever set."""
    run.check_trainable()
    if run.manifest.imported is not None:
        raise InputError(f"{run.path} was imported, and has no training to resume. Start from it with --init-from.")
    saved, now = run.config().flat(), given.flat(given_only=True)
    changed = [
        f"{key} was {saved[key]} and is now {value}"
        for key, value in now.items()
        if value != saved[key]
        and value != with_absolute_paths(run.manifest.given).get(key, saved[key])
        and key not in (*tagged(Tag.LENGTH), *tagged(Tag.FREE_ON_RESUME))
        and not key.startswith("data.")  # Judged by the triples that they give, so that files may move.
    ]
    if changed:
        raise InputError(f"cannot resume {run.path}: {'; '.join(changed)}. {_REMEDY}")
    kept = {key: value for key, value in saved.items() if key not in tagged(Tag.FREE_ON_RESUME)}
    earlier = {key: value for key, value in run.manifest.given.items() if key not in tagged(Tag.ONE_COMMAND)}
    free = {key: value for key, value in (earlier | now).items() if key in tagged(Tag.FREE_ON_RESUME)}
    length = {key: value for key, value in now.items() if key in tagged(Tag.LENGTH)}
    # A setting that is only repeated keeps its saved value. A path may mean another file from another directory.
    repeated = {key for key, value in now.items() if (key, value) in earlier.items() and key not in tagged(Tag.PATH)}
    data = {key: value for key, value in now.items() if key.startswith("data.") and key not in repeated}
    return Config().updated(kept | free).updated(length | data)


def resumed_graph(
    given: Config,
    triples: Mapping[str, Triples] | None,
    settings: Config,
    run: RunFolder,
    loaded: KnowledgeGraph | None,
    removal: Removal,
) -> KnowledgeGraph:
    """The data that the command names, if it is unchanged, or the run's own copy where it names none."""
    stored, data = run.graph(), settings.data
    remover = Remover(removal, stored, data) if removal.is_given else None
    if remover and not remover.is_done:
        raise InputError(f"cannot resume {run.path}: there is more to remove than it has removed. {_REMEDY}")
    if triples is None and not loaded and not any(key.startswith("data.") for key in given.flat(given_only=True)):
        return stored.in_memory()
    if settings.init.graph:
        _check_update(given, triples, settings, run, stored, remover)
        return stored.in_memory()
    graph = kept_out(loaded or load_graph(data, settings.train.seed, triples), stored.removed)[0]
    graph = with_relations_first(graph, stored.relations) if settings.init.is_transfer else graph
    saved, now = run.config().flat(), settings.flat()
    if all(saved[key] == now[key] for key in tagged(Tag.SPLIT)):
        graph = with_split_of(graph, stored)
    # A warm start may have taken the types and the labels from its source.
    types = stored.types if graph.types is None else graph.types
    has_new_labels = graph.labels is not None and data.nodes
    graph = replace(
        graph, types=types, labels=graph.labels if has_new_labels else stored.labels, shortlist=stored.shortlist
    )
    if stored.features and not loaded and stored.entities[: len(graph.entities)].equals(graph.entities):
        # The run's own vectors stand in for the texts that are unchanged.
        kept_fields = "entities", "types", "labels", "features", "texts"
        graph = replace(graph, **{name: getattr(stored, name) for name in kept_fields})
    graph = replace(graph, inherited=stored.inherited, removed=stored.removed, unknown_origin=stored.unknown_origin)
    graph = graph if loaded else described(graph, settings)
    if len(graph.features) != len(stored.features):
        raise InputError(f"cannot resume {run.path}: the data has changed, in its features. {_REMEDY}")
    if changed := [part for part, digest in run.manifest.digests.items() if graph.digests.get(part) != digest]:
        raise InputError(f"cannot resume {run.path}: the data has changed, in {', '.join(changed)}. {_REMEDY}")
    return graph


def _check_update(
    given: Config,
    triples: Mapping[str, Triples] | None,
    settings: Config,
    run: RunFolder,
    stored: KnowledgeGraph,
    remover: Remover | None,
) -> None:
    """That the run's graph has all that the input would bring to it."""
    data, changed = settings.data, f"cannot resume {run.path}: the input has changed"
    additions = read_additions(
        stored, data, triples, run.manifest.given | given.flat(given_only=True), may_be_empty=True
    )
    is_same_in_details = run.manifest.input_digest in (None, digest_of_details(additions))
    additions = kept_out(remover.taken_from(additions) if remover else additions, stored.removed)[0]
    if not holds_all(stored, additions, data, needs_routes=settings.init.freeze == "all"):
        raise InputError(f"{changed}, and holds new triples. {_REMEDY}")
    if len(additions.train) and not is_same_in_details:
        raise InputError(f"{changed}, in its weights or times. {_REMEDY}")
    if data.has_features and described(stored, settings).digests != run.manifest.digests:
        raise InputError(f"{changed}, in its features or texts. {_REMEDY}")


def is_extended(plan: Plan, run: RunFolder) -> bool:
    """A shorter plan is refused. Epochs are compared where both have them, since their steps depend on the ranks."""
    now, before, unit = plan.config.train.epochs, run.config().train.epochs, "epochs"
    if not (now and before):
        now, before, unit = plan.total_steps, run.manifest.total_steps, "steps"
    if now < before:
        raise InputError(
            f"cannot resume {run.path}: train.epochs or train.steps now gives {now:,} {unit}, "
            f"fewer than its {before:,}. A run can only be extended. {_REMEDY}"
        )
    return now > before


def resume_point_of(plan: Plan, run: RunFolder) -> ResumePoint:
    """What the run continues from. It is refused if its best model is lost, and no more training can replace that."""
    checkpoint, lost_best = point = find_resume_point(run, plan.model, plan.graph)
    if checkpoint and plan.config.init.freeze != "none":
        run.frozen()
    if not (checkpoint and lost_best):
        return point
    saved = Progress(**checkpoint.state)
    state, patience = saved.continued(plan), plan.config.train.patience
    if not plan.steps_per_validation or (saved.validated_step == saved.step and not saved.validations_since_best):
        log.warning("%s It is saved again from the last checkpoint.", lost_best.problem)
    elif state.step < plan.total_steps and not (patience and state.validations_since_best >= patience):
        log.warning("%s The best model is now chosen from step %s on.", lost_best.problem, f"{state.step:,}")
    else:
        raise InputError(
            f"cannot resume {run.path}: {lost_best.problem} The last checkpoint is a worse model. "
            "Restore the best one, or continue from the checkpoint with more train.epochs or train.steps."
        )
    return point
