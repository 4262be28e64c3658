"""The graph to train on: what the input holds, with triples held out where it has no valid or test split."""

from collections.abc import Mapping

import numpy as np

from kgtrain.config.schema import DataConfig, tagged
from kgtrain.config.tags import Tag
from kgtrain.console import counted, log
from kgtrain.data.formats.triples import Triples
from kgtrain.data.reading import read_graph
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.splitting import hold_out, pooled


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
