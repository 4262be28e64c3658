"""`kgtrain update`: a warm start that keeps the old run's graph too, and changes it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.schema import Config, tagged
from kgtrain.config.tags import Tag
from kgtrain.console import counted, listed, log
from kgtrain.data.additions import digest_of_details, has_input, read_additions
from kgtrain.data.formats.triples import Triples
from kgtrain.data.growing import grow, known_at_once, without_unreachable
from kgtrain.data.removals import Removal, Remover
from kgtrain.errors import InputError
from kgtrain.kernels.types import Comparator
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.graph import KnowledgeGraph, names_array
from kgtrain.kg.learned import forgetting
from kgtrain.kg.removed import check_some_are_left, kept_out
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.training.inheritance import Fading, Inheritance
from kgtrain.training.old_run import SHARE_OF_EPOCHS, OldRun
from kgtrain.training.plan import Plan
from kgtrain.training.warm_start import WarmStart, old_recipe

# An update's share of a fresh run's epochs is this multiple of the share of its triples that have changed.
_EPOCHS_PER_CHANGED_SHARE, _LEAST_SHARE_OF_EPOCHS = 3, 0.05
# Over many updates, Adagrad's sums settle near those of a fresh run divided by this.
_FORGETTING = 5
# Rows shrink too, at this rate and down to this scale. All three were chosen on validation triples.
_SHRINKING, _SMALLEST_SCALE = 3.5, 0.8


class Update(WarmStart):
    def __init__(self, given: Config, out: Path | None, removal: Removal) -> None:
        if not given.init.run:
            raise InputError("init.graph keeps the graph of an earlier run, so it needs --init-from.")
        super().__init__(given, out)
        self._removal, self._is_afresh = removal, given.init.afresh
        self._removed_names = names_array([])

    def _recipe(self, run: OldRun, given: Config) -> dict[str, Any]:
        return old_recipe(run, given) | self._kept_by_an_update(given.flat(given_only=True))

    def _kept_by_an_update(self, now: Mapping[str, Any]) -> dict[str, Any]:
        assert self._run is not None
        old, defaults = self._run.config.flat(), Config().flat()
        free = () if self._run.graph.pending is None else ("data.valid_share", "data.test_share")  # Its window moves.
        if changed := [key for key in tagged(Tag.SPLIT) if key not in free and now.get(key, old[key]) != old[key]]:
            raise InputError(f"an update keeps the run's held-out triples, so {changed[0]} cannot be set.")
        # The rest of `data` says how the run's files are read, and how they were split.
        inputs = (*tagged(Tag.INPUT), *tagged(Tag.FEATURES), "data.split")
        kept = {
            key: old[key] for key in old if key.startswith("data.") and key not in inputs and old[key] != defaults[key]
        }
        for group in (tagged(Tag.ENTITY_DETAILS), tagged(Tag.COLUMNS)):
            if any(map(now.get, group)):  # One that is given replaces the others of its group.
                kept = {key: value for key, value in kept.items() if key not in group}
        silent = {*tagged(Tag.SPLIT), *now}
        if announced := [f"{key}={value}" for key, value in kept.items() if key not in silent]:
            log.info("The new triples are read as the run's were, with %s.", " and ".join(announced))
        if self._run.is_imported:
            return kept
        return kept | self._run.config.settings_tagged(Tag.KEPT_BY_UPDATE)

    def loaded_graph(
        self, given: Config, settings: Config, triples: Mapping[str, Triples] | None
    ) -> tuple[Config, KnowledgeGraph]:
        """The old run's graph with the input added and the removal taken out, and as many epochs as that needs."""
        assert self._run is not None
        if settings.init.removes and not self._removal.is_given:
            raise InputError(
                "this update takes something out, and no run stores what. Repeat it with `kgtrain update`, and "
                "--remove or --remove-entities."
            )
        has_other_work = settings.data.has_features or settings.init.removes or self._is_afresh
        if not (has_other_work or has_input(settings.data, triples)):
            raise InputError(
                "there is nothing to update. Give new triples, features, --remove, --remove-entities or --afresh."
            )
        old, is_frozen = self._run.graph, settings.init.freeze == "all"
        additions = read_additions(old, settings.data, triples, self._given_keys, may_be_empty=has_other_work)
        self.input_digest, additions = digest_of_details(additions), self._kept_out(additions)
        if self._removal.is_given:
            old, additions = self._without_removal(additions, settings)
        graph, counts = grow(old, known_at_once(old, additions) if is_frozen else additions, settings.data)
        graph, self._changes["triples"] = replace(graph, removed=old.removed), counts
        if not settings.eval.among and old.shortlist is not None:
            graph = replace(graph, shortlist=np.array(old.shortlist))
        # The triples that frozen rows have not learned stay new, until an update trains those rows.
        settings = settings.updated({"init.old_triples": max(0, counts["kept"] - self._run.unlearned)})
        has_length = {"train.epochs", "train.steps"} & self._given_keys
        if is_frozen:
            trained = self._run.trained.taken_over(Alignment.between(old, self._run.graph))
            graph, self._changes["unreachable"] = without_unreachable(graph, trained.entities)
            counts["added"] = len(graph.train) - counts["kept"]
            is_trained = np.append(trained.relations, np.zeros(len(graph.relations), bool))
            if not has_length and is_trained[np.flatnonzero(graph.relation_counts)].all():
                return settings.updated({"train.epochs": 0}), graph  # Fold-in leaves nothing to train.
        return settings if has_length else self._with_length(settings, graph, counts), graph

    def _without_removal(self, additions: KnowledgeGraph, settings: Config) -> tuple[KnowledgeGraph, KnowledgeGraph]:
        """What is left of the old graph, and of the input."""
        assert self._run is not None
        remover = Remover(self._removal, self._run.graph, settings.data)
        check_some_are_left(rest := remover.taken_from(self._run.graph))
        self._changes["removed"], self._removed_names = remover.report(additions, rest), remover.names
        if rest.texts is not None and self._changes["removed"]["entities"]:
            log.warning("the other entities keep their descriptions, even one that mentions a removed entity.")
        additions, counts = kept_out(additions, rest.removed)
        earlier = self._changes.get("kept_out", {})
        self._changes["kept_out"] = {key: count + earlier.get(key, 0) for key, count in counts.items()}
        return rest, remover.taken_from(additions)

    def _with_length(self, settings: Config, graph: KnowledgeGraph, counts: Mapping[str, int]) -> Config:
        assert self._run is not None
        if not (fresh_epochs := self._run.fresh_epochs):
            return settings
        if self._is_afresh:
            return settings.updated({"train.epochs": fresh_epochs})
        changed = counts["added"] + self._run.unlearned + len(self._run.graph.train) - counts["kept"]
        share = min(1, max(_LEAST_SHARE_OF_EPOCHS, _EPOCHS_PER_CHANGED_SHARE * changed / len(graph.train)))
        epochs = float(f"{fresh_epochs * share:.2g}")
        # A part of an epoch would miss some of the new triples. So a short one takes fewer of the old triples.
        settings = settings.updated(
            {"train.epochs": max(1.0, epochs), "init.rehearsed": epochs if epochs < 0.5 else 1.0}
        )
        has_given_period = "every" in settings.eval.model_fields_set or settings.eval.every_steps
        if share < SHARE_OF_EPOCHS and len(graph.valid) and not (has_given_period or settings.train.patience):
            # So short a run is best at its end, where it is ranked anyway.
            return settings.updated({"eval.every": 0 if settings.eval.final else settings.train.epochs})
        return settings

    def with_learned(self, graph: KnowledgeGraph) -> KnowledgeGraph:
        return graph if self._is_afresh else forgetting(super().with_learned(graph), self._removed_names)

    def match(self, plan: Plan) -> Inheritance:
        assert self._run is not None
        if self._is_afresh:
            return Inheritance.of_nothing(plan, self._changes | {"afresh": True})
        run, ids = self._run, Alignment.between(plan.graph, self._run.graph)
        # A row whose triples are all gone would answer from nothing but those.
        had, has = TrainedRows.of(run.graph).taken_over(ids), TrainedRows.of(plan.graph)
        bare = TrainedRows(*(before & ~now & bool(len(run.graph.train)) for before, now in zip(had, has, strict=True)))
        if plan.config.init.removes:
            self._changes.setdefault("removed", {})["without_triples"] = int(bare.entities.sum())
        if names := plan.graph.entities.filter(bare.entities).to_pylist():
            log.warning(
                "%s no training triple left, and so no trained row: %s.",
                *(counted(len(names), "entity has", "entities have"), listed(names)),
            )
        return Inheritance.from_run(plan, run, self._changes, bare, _fading(plan, run))


def _fading(plan: Plan, run: OldRun) -> Fading:
    """Without it, each update would take smaller steps than the one before, from rows that fit the old triples best."""
    if not run.fresh_epochs or plan.config.init.freeze != "none":  # A frozen row would never make up for it.
        return Fading()
    model, epochs = plan.model, plan.config.rehearsed_share * plan.total_steps / plan.steps_per_epoch
    sums, rows = (1 / (1 + rate * epochs / run.fresh_epochs) for rate in (_FORGETTING, _SHRINKING))
    # Smaller factors leave the order of plain products as it is, and one epoch lets every row grow back.
    is_plain_product = model.comparator is Comparator.DOT and not (model.encoder or model.has_matrix_relations)
    return Fading(sums, max(rows, _SMALLEST_SCALE) if is_plain_product and epochs >= 1 else 1.0)
