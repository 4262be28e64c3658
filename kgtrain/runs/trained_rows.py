"""Which rows of a stored run are trained."""

import numpy as np

from kgtrain.config.schema import Config
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.runs.manifest import Manifest


def trained_rows(manifest: Manifest, config: Config, graph: KnowledgeGraph) -> TrainedRows:
    if manifest.untrained is not None:
        return TrainedRows.all_but(graph, manifest.untrained)
    if not (config.init.run or config.init.vectors):
        return TrainedRows.of(graph)
    # An older warm start did not record what it took over. A name that is in no triple can only have come that way.
    held_out = np.concatenate([graph.valid, graph.test])
    names = {"entities": held_out[:, [HEAD, TAIL]].ravel().tolist(), "relations": held_out[:, RELATION].tolist()}
    return TrainedRows.of(graph).union(TrainedRows.all_but(graph, names))
