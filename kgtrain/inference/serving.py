"""Queries as vectors, for an index of the entities' rows to answer."""

import numpy as np
import torch

from kgtrain.errors import InputError
from kgtrain.inference.loaded_run import LoadedRun
from kgtrain.inference.predicting import Names
from kgtrain.kernels.types import Comparator
from kgtrain.kg.known import Queries
from kgtrain.models import Model
from kgtrain.models.ensemble import Ensemble, Member

_METRICS = {Comparator.DOT: "dot", Comparator.L2: "l2", Comparator.L1: "l1"}


def index_metric(model: Model) -> str:
    members = _members(model)
    if reason := next(filter(None, (_obstacle(member.model) for member in members)), None) or _mismatch(members):
        raise InputError(f"no vector index can serve this model: {reason}. Use predict, or train one such as complex.")
    return _METRICS[members[0].model.comparator]


def _members(model: Model) -> list[Member]:
    return model.members if isinstance(model, Ensemble) else [Member(model, 1.0)]


def _obstacle(model: Model) -> str | None:
    if model.projection_table:
        return f"{model.name} projects the entities anew for each relation, so no one table holds the candidates"
    if model.comparator not in _METRICS:
        return f"{model.name} adds up the moduli of complex differences, which is no dot product, L2 or L1 distance"
    if model.config.score_clamp:
        return "model.score_clamp makes the best scores tie, so their order is not that of the vectors"
    return None


def _mismatch(members: list[Member]) -> str | None:
    """A weight can go into the query of a dot product. L1 distances add up over rows that stand side by side."""
    comparators, weights = {member.model.comparator for member in members}, {member.weight for member in members}
    if len(members) == 1 or comparators == {Comparator.DOT} or (comparators == {Comparator.L1} and len(weights) == 1):
        return None
    return "this ensemble's weighted sum of its members' scores is not one dot product or one distance"


def query_vectors(run: LoadedRun, head: Names, relation: Names, tail: Names) -> np.ndarray:
    is_dot, members = index_metric(run.model) == "dot", _members(run.model)
    if (
        relation is None
        or (anchor := tail if head is None else head) is None
        or (head is not None and tail is not None)
    ):
        raise InputError("give a relation, and either a head or a tail. The index then finds the other end.")
    lookup = run.query_lookup()
    anchors, relations = (
        lookup.ids(kind, [names] if isinstance(names, str) else list(names))
        for kind, names in (("entity", anchor), ("relation", relation))
    )
    lookup.check("Correct the spelling.")
    count, scorer = len(anchors) * len(relations), run.vectors.scorer
    queries = Queries(anchors.repeat(len(relations)), np.tile(relations, len(anchors)), np.full(count, head is None))
    vectors = np.empty((count, run.model.dim), np.float32)
    for batch in scorer.batches(queries, np.arange(count), None):
        parts = zip(batch.members or [batch], members, strict=True)
        joined = torch.cat([part.vectors * (member.weight if is_dot else 1) for part, member in parts], dim=1)
        vectors[batch.queries] = joined.cpu().numpy()
    return vectors
