"""The graph to train on: what the input holds, with triples held out where it has none of its own."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kgtrain.config.schema import DataConfig, tagged
from kgtrain.config.tags import Tag
from kgtrain.console import counted, log
from kgtrain.data.formats.triples import Triples
from kgtrain.data.reading import read_graph
from kgtrain.errors import InputError
from kgtrain.kg.duplicates import find_repeats, merge_repeats, occur_in
from kgtrain.kg.graph import HEAD, TAIL, KnowledgeGraph, no_triples
from kgtrain.kg.leaks import held_out_leaks, leak_warnings
from kgtrain.kg.splitting import split_graph


def load_graph(config: DataConfig, seed: int, given: Mapping[str, Triples] | None = None) -> KnowledgeGraph:
    """`seed` is for a split without `data.seed`. `given` has triples by split, in place of the files."""
    reading = read_graph(config, given)
    graph = reading.graph
    if config.split or (config.split is None and (reading.is_unsplit or config.folds or config.split_type)):
        return hold_out(pooled(graph, config), config, seed)[0]
    split_settings = (key.removeprefix("data.") for key in tagged(Tag.SPLIT))
    if changed := [key for key in split_settings if getattr(config, key) != DataConfig.model_fields[key].default]:
        log.warning("data.%s has no effect, because kgtrain does not split this input.", changed[0])
    held_out = np.concatenate([graph.valid, graph.test])
    if len(held_out) and (copies := int(occur_in(held_out, graph.train).sum())):
        log.warning("%s are also in train, so the metrics are too high.", counted(copies, "held-out triple"))
    return graph


def pooled(graph: KnowledgeGraph, config: DataConfig) -> KnowledgeGraph:
    """With all triples in training, ready to be split. The input's own splits give way only to a new kind of split."""
    if not (len(graph.valid) or len(graph.test)):
        return graph
    if not (config.folds or config.split_type):
        raise InputError("data.split is on, but the input has valid or test triples of its own. Unset data.split.")
    if graph.weights is not None:
        raise InputError(
            "the input's valid and test triples have no weights, so it cannot be split anew. Pass one file."
        )
    log.info("The input's own train, valid and test triples are put together, and split anew.")
    triples = np.concatenate(list(graph.splits.values()))
    if config.duplicates == "merge":
        triples = merge_repeats(triples, None, find_repeats(triples))[0]
    return replace(graph, train=triples, valid=no_triples(), test=no_triples())


def hold_out(whole: KnowledgeGraph, config: DataConfig, seed: int) -> tuple[KnowledgeGraph, dict[str, dict[str, int]]]:
    """The split graph, and the leaks of each held-out split."""
    seed = seed if config.seed is None else config.seed
    graph = replace(split_graph(whole, config, seed), split_seed=seed)
    log.info(
        "Held out %s valid and %s test triples. data.split=false trains on all.",
        f"{len(graph.valid):,}",
        f"{len(graph.test):,}",
    )
    leaks = held_out_leaks(graph)
    for split, counts in leaks.items():
        for warning in leak_warnings(split, len(graph.splits[split]), counts):
            log.warning("%s", warning)
    if config.split_type:
        ends = np.unique(np.concatenate([graph.valid, graph.test])[:, [HEAD, TAIL]])
        if unseen := int((graph.degrees[ends] == 0).sum()):
            remedy = "" if config.split_relations else " If you name a relation to hold out, their other triples stay."
            log.warning(
                "%s in the held-out triples will have no training triple, and can only be ranked by chance.%s",
                *(counted(unseen, "entity", "entities"), remedy),
            )
    return graph, leaks
