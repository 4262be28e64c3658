"""Taking over, by name, the rows of an earlier run or of a file of vectors. Neither is ever changed."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kgtrain.config.schema import Config, tagged
from kgtrain.config.tags import Tag
from kgtrain.console import listed, log
from kgtrain.data.entity_details import describe_entities
from kgtrain.data.formats.triples import Triples
from kgtrain.data.formats.vectors import read_vectors
from kgtrain.data.loading import load_graph
from kgtrain.data.respelling import check_numbers_of
from kgtrain.errors import InputError
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.editing import with_relations_first
from kgtrain.kg.graph import EntityTypes, KnowledgeGraph, find_ids, names_array
from kgtrain.kg.kept_split import split_like
from kgtrain.kg.learned import hashed, inheriting, with_inherited
from kgtrain.kg.removed import check_some_are_left, kept_out
from kgtrain.runs.attachments import RERANKER
from kgtrain.runs.folder import RunFolder
from kgtrain.training.inheritance import Inheritance
from kgtrain.training.old_run import SHARE_OF_EPOCHS, OldRun
from kgtrain.training.plan import Plan


def split_seed(config: Config) -> int:
    return config.train.seed if config.data.seed is None else config.data.seed


def old_recipe(run: OldRun, given: Config) -> dict[str, Any]:
    """The settings of the old run that any run which starts from it takes over."""
    if run.is_imported:  # It says what its rows mean, but nothing of how to train them here.
        old = run.config.flat()
        return {key: value for key, value in old.items() if key.startswith("model.") or key == "encoder.name"}
    recipe = run.config.settings_tagged(Tag.RECIPE)
    del recipe["negatives.typed"]  # It is restored if the new graph gets the old types.
    if run.graph.times is None:
        del recipe["loss.recency"]  # The new graph may have times.
    gives_types = given.data.types or given.data.type_separator or given.data.nodes
    if (gives_types and run.graph.types is None) or given.negatives.typed:
        del recipe["negatives.anchors"]
    return recipe


class WarmStart:
    def __init__(self, given: Config, out: Path | None) -> None:
        init = given.init
        if init.run and init.vectors:
            raise InputError("--init-from and --init-vectors cannot go together. Keep one.")
        if init.run and out and out.resolve().is_relative_to(Path(init.run).resolve()):
            raise InputError(f"--out {out} would change the run that this one starts from. Choose another folder.")
        self._run = RunFolder.read(init.run, OldRun.of) if init.run else None
        if init.freeze == "relations" and not init.run:
            raise InputError("--freeze relations keeps the relations of an earlier run, so it needs --init-from.")
        self._vectors = read_vectors(Path(init.vectors)) if init.vectors else None
        self._vectors_file, self._is_removing = init.vectors, init.removes
        self._given_keys = set(given.flat(given_only=True))
        self._changes: dict[str, Any] = {}  # what was done to the graph, as its results say
        self.input_digest: str | None = None  # of an update

    @property
    def fresh_epochs(self) -> float | None:
        return self._run.fresh_epochs if self._run else None

    def inherit(self, given: Config) -> Config:
        """The given settings over the old run's recipe, or over the width of the vectors."""
        now, recipe = given.flat(given_only=True), {}
        if self._vectors:
            recipe["model.dim"] = self._vectors.values.shape[1]
        if self._run:
            recipe = self._recipe(self._run, given)
        for key in tagged(Tag.ROW_MEANING):
            if key in now and key in recipe and now[key] != recipe[key]:
                raise InputError(
                    f"{key} is {now[key]}, but the rows of {given.init.run or given.init.vectors} have {recipe[key]}. "
                    "Leave it unset, or start afresh."
                )
        return Config().updated(recipe).updated({key: value for key, value in now.items() if value is not None})

    def _recipe(self, run: OldRun, given: Config) -> dict[str, Any]:
        recipe, is_transfer = old_recipe(run, given), given.init.is_transfer
        # Scoring against all entities may cost too much on another graph or machine.
        if run.config.negatives.count == "all" or is_transfer:
            recipe = {key: value for key, value in recipe.items() if not key.startswith("negatives.")}
        if is_transfer:  # Its validation triples are not needed, and so can test it too.
            recipe |= {"eval.every": 0, "data.inference": True, "train.batch_size": None}
        elif run.config.train.steps is None and run.fresh_epochs:
            recipe["train.epochs"] = run.fresh_epochs * SHARE_OF_EPOCHS
        return recipe

    def loaded_graph(
        self, given: Config, settings: Config, triples: Mapping[str, Triples] | None
    ) -> tuple[Config, KnowledgeGraph]:
        """For a whole new input. One that has no split gets the old run's, unless the settings ask for another."""
        if (old := self._run) is None:
            return settings, load_graph(given.data, given.train.seed, triples)
        if given.init.is_transfer:
            return self._new_graph(given, settings, triples)
        for name in old.attachments:
            command = "rerank" if name == RERANKER.name else "calibrate"
            log.info("The old run's %s fits only its own model. For a new one, run `kgtrain %s`.", name, command)
        if old.graph.features and not given.data.has_features:
            log.warning(
                "the old run's features are part of its input, and this one has none. To keep them, set data.features "
                "or data.text again, or use `kgtrain update`."
            )
        rules, now = old.config.settings_tagged(Tag.SPLIT), given.flat(given_only=True)
        rules["data.seed"] = seed = split_seed(old.config)

        def old_split(whole: KnowledgeGraph) -> KnowledgeGraph | None:
            nonlocal settings
            asks_for_another = any(now.get(key) not in (None, value) for key, value in rules.items())
            if asks_for_another or not (graph := split_like(whole, old.graph, old.config.data)):
                return None
            log.info("The old run's valid and test triples are held out again, and new triples are trained on.")
            settings = settings.updated(rules)
            return replace(graph, split_seed=seed)

        data = given.data
        if old.graph.times is not None and (data.time_column or not (data.time or data.folds or data.split_type)):
            by_time = rules | {"data.time": old.config.data.time}
            by_time = {key: value for key, value in by_time.items() if key not in now}
            settings, data = settings.updated(by_time), given.updated(by_time).data
        graph = self._kept_out(load_graph(data, given.train.seed, triples, old_split))
        check_some_are_left(graph)
        check_numbers_of(graph, old.graph, data)
        return self._keep_question(given, *self._keep_descriptions(settings, graph))

    def _kept_out(self, graph: KnowledgeGraph) -> KnowledgeGraph:
        assert self._run is not None
        if (removed := self._run.graph.removed) is not None:
            graph, self._changes["kept_out"] = kept_out(graph, removed)
        return replace(graph, removed=removed)

    def _new_graph(
        self, given: Config, settings: Config, triples: Mapping[str, Triples] | None
    ) -> tuple[Config, KnowledgeGraph]:
        """For a transfer. The relations keep their ids, so that the old rules and combiner apply as they are."""
        assert self._run is not None
        old, graph = self._run, self._kept_out(load_graph(settings.data, given.train.seed, triples))
        check_some_are_left(graph)
        is_known = np.append(old.trained.relations, False)[find_ids(graph.relations, old.graph.relations)]
        if not is_known.any():
            raise InputError(
                f"no relation has a name in {given.init.run}. The graph has names such as "
                f"{graph.relations[0].as_py()!r}, and that has {old.graph.relations[0].as_py()!r}."
            )
        unseen = graph.relations.filter(~is_known & (graph.relation_counts > 0)).to_pylist()
        self._changes["new_relations"] = unseen
        if unseen:
            log.info("To be trained, as the old run never saw them: %s.", listed(unseen))
        question = {"eval.relations": old.config.eval.relations, "eval.side": old.config.eval.side}
        kept = {key: value for key, value in question.items() if key not in self._given_keys}
        return settings.updated(kept), with_relations_first(graph, old.graph.relations)

    def _keep_descriptions(self, settings: Config, graph: KnowledgeGraph) -> tuple[Config, KnowledgeGraph]:
        """With the old run's labels, its types and the ways in which it used them, unless the input has its own."""
        assert self._run is not None
        old, old_graph = self._run.config, self._run.graph
        rows = find_ids(graph.entities, old_graph.entities)
        if graph.labels is None and old_graph.labels is not None:
            graph = replace(graph, labels=old_graph.labels.take(pa.array(rows, mask=rows < 0)).fill_null(""))
        if old_graph.types is None or graph.types is not None:
            return settings, graph
        kept: dict[str, Any] = {}
        if (rows >= 0).all() and not old.data.type_separator:
            graph = replace(graph, types=EntityTypes.of(old_graph.types.of_each.take(rows)))
        else:
            kept = old.settings_tagged(Tag.ENTITY_DETAILS)
            try:
                types, labels = describe_entities(graph.entities, settings.updated(kept).data)
                if types is None:
                    raise InputError("it has none for the new entities. Set data.nodes or data.types.")
            except InputError as error:
                log.warning("the old run's types are not kept, so metrics are against all entities: %s", error)
                return settings, graph
            graph = replace(
                graph, types=types, labels=graph.labels if labels is None or settings.data.nodes else labels
            )
        if not (self._run.is_imported or settings.negatives.anchors):
            kept |= {"negatives.typed": old.negatives.typed}
        if not self._run.is_imported:
            kept["eval.typed"] = old.eval.typed
        given = settings.flat(given_only=True)
        return settings.updated({key: kept[key] for key in kept if key not in given}), graph

    def _keep_question(self, given: Config, settings: Config, graph: KnowledgeGraph) -> tuple[Config, KnowledgeGraph]:
        """With the relations, side and candidates that the old run was judged by, unless others are given."""
        assert self._run is not None
        old, old_graph, now = self._run.config.eval, self._run.graph, given.flat(given_only=True)
        # If none of the relations is left, all are kept, so that the user is asked to choose others.
        is_left = find_ids(names_array(old.relations), graph.relations) >= 0
        kept = {"eval.relations": list(compress(old.relations, is_left)) or old.relations, "eval.side": old.side}
        if old_graph.shortlist is not None and "eval.among" not in now:
            ids = find_ids(old_graph.entities.take(old_graph.shortlist), graph.entities)
            graph = replace(graph, shortlist=np.sort(ids[ids >= 0]))
        return settings.updated({key: value for key, value in kept.items() if key not in now}), graph

    def with_learned(self, graph: KnowledgeGraph) -> KnowledgeGraph:
        """The new run's graph, which then says what the rows that it takes over have learned."""
        if self._run is None:
            log.warning(
                "the vectors in %s are of unknown origin. If they were trained on held-out triples, no metric can "
                "leave those out. For a run of kgtrain's, use --init-from.",
                self._vectors_file,
            )
            return replace(graph, unknown_origin=self._vectors_file)
        old, validated = self._run.graph, self._run.graph.valid
        # What chose the old model must not test the new one, wherever the window lies, and if it is removed.
        if graph.times is not None or self._is_removing:
            now = Alignment.between(old, graph).translate(validated)
            is_safe = occur_in(now, graph.valid) | occur_in(now, graph.train)
            graph = with_inherited(graph, hashed(old, validated[~is_safe]))
        return inheriting(graph, [old])

    def match(self, plan: Plan) -> Inheritance:
        """Find the old row, if any, of each row of the planned run."""
        if self._run:
            return Inheritance.from_run(plan, self._run, self._changes)
        assert self._vectors is not None
        return Inheritance.from_vectors(plan, self._vectors)
