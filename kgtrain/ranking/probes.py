"""Two uses of the scoring routine without a trained model: the similarity of vectors, and ranking by popularity."""

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.schema import ModelConfig
from kgtrain.errors import check_choice
from kgtrain.kernels import Kernels
from kgtrain.kernels.types import Comparator
from kgtrain.models import Model
from kgtrain.ranking.scorer import Scorer

METRICS = {"cosine": "DOT", "dot": "DOT", "l1": "L1", "l2": "L2", "ext_jaccard": "DOT"}


class _Itself(Model):
    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        return head


class _Constant(Model):
    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        return torch.ones_like(head)


class SimilarityScorer(Scorer):
    """Queries have relation 0. Distances are negated, and a zero vector is similar to nothing."""

    def __init__(self, vectors: Tensor, metric: str, kernels: Kernels) -> None:
        check_choice("the metric", metric, METRICS)
        model = _Itself(ModelConfig(dim=vectors.shape[1]))
        model.comparator = Comparator[METRICS[metric]]
        super().__init__(model, {"entity": vectors, model.relation_table.name: torch.zeros(2, 1)}, kernels)
        self._metric = metric

    def rows(self, table: str, ids: np.ndarray | slice) -> Tensor:
        rows = super().rows(table, ids)
        return torch.nn.functional.normalize(rows, eps=1e-30) if self._metric == "cosine" else rows

    def _compare(self, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        super()._compare(queries, candidates, out)
        if self._metric == "ext_jaccard":
            left, right = (torch.linalg.vector_norm(rows, dim=-1).square() for rows in (queries, candidates))
            out.div_((left[:, :, None] + right[:, None]).sub_(out).clamp_(min=1e-30))


def degree_scorer(degrees: np.ndarray, relations: int, kernels: Kernels) -> Scorer:
    """Whatever the query, an entity's score is its number of training triples."""
    model, counts = _Constant(ModelConfig(dim=1)), torch.tensor(degrees, dtype=torch.float32)[:, None]
    return Scorer(model, {"entity": counts, model.relation_table.name: torch.zeros(2 * relations, 1)}, kernels)
