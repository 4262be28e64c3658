"""The graph to train on: what the files hold, with triples held out where the input has none of its own."""

import numpy as np

from kgtrain.config.schema import DataConfig
from kgtrain.console import counted, log
from kgtrain.data.duplicates import occur_in
from kgtrain.data.graph import KnowledgeGraph
from kgtrain.data.leaks import count_leaks, leak_warnings
from kgtrain.data.reading import read_graph
from kgtrain.data.splitting import split_graph
from kgtrain.errors import InputError

SPLIT_SETTINGS = ("valid_share", "test_share", "split_relations", "split_pairs")


def load_graph(config: DataConfig, seed: int) -> KnowledgeGraph:
    """The graph to train on."""
    graph, _, _, is_unsplit = read_graph(config)
    if not (is_unsplit if config.split is None else config.split):
        if changed := [key for key in SPLIT_SETTINGS if getattr(config, key) != DataConfig.model_fields[key].default]:
            log.warning("data.%s has no effect, because kgtrain does not split this input.", changed[0])
        held_out = np.concatenate([graph.valid, graph.test])
        if len(held_out) and (copies := int(occur_in(held_out, graph.train).sum())):
            log.warning("%s are also in train, so the metrics are too high.", counted(copies, "held-out triple"))
        return graph
    if len(graph.valid) or len(graph.test):
        raise InputError("data.split is on, but the input has valid or test triples of its own. Unset data.split.")
    graph = split_graph(graph, config, seed)
    log.info(
        "Held out %s valid and %s test triples. data.split=false trains on all.",
        f"{len(graph.valid):,}",
        f"{len(graph.test):,}",
    )
    for split, triples in (("valid", graph.valid), ("test", graph.test)):
        for warning in leak_warnings(split, len(triples), count_leaks(triples, graph.train)) if len(triples) else ():
            log.warning("%s", warning)
    return graph
