"""The similarity of vectors, through the scoring routine."""

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.schema import ModelConfig
from kgtrain.errors import check_choice
from kgtrain.kernels import Kernels
from kgtrain.kernels.types import Comparator
from kgtrain.models import Model
from kgtrain.ranking.scorer import QueryBatch, Scorer

METRICS = {"cosine": "DOT", "dot": "DOT", "l1": "L1", "l2": "L2", "ext_jaccard": "DOT"}


class _Itself(Model):
    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        return head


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

    @property
    def reads_in_place(self) -> bool:
        return False

    def _compare(self, queries: Tensor, candidates: Tensor, out: Tensor) -> None:
        super()._compare(queries, candidates, out)
        if self._metric == "ext_jaccard":
            left, right = (torch.linalg.vector_norm(rows, dim=-1).square() for rows in (queries, candidates))
            out.div_((left[:, :, None] + right[:, None]).sub_(out).clamp_(min=1e-30))

    def _compare_pairs(self, queries: Tensor, candidates: Tensor) -> Tensor:
        out = super()._compare_pairs(queries, candidates)
        if self._metric == "ext_jaccard":
            return out / (queries.square().sum(1) + candidates.square().sum(1) - out).clamp(min=1e-30)
        return out

    def rounding(self, batch: QueryBatch, outputs: Tensor) -> tuple[Tensor, Tensor]:
        fixed, slopes = super().rounding(batch, outputs)
        if self._metric == "ext_jaccard":  # Its values are at most 1, whatever the rows' norms.
            return 4 * slopes / batch.vectors.norm(dim=1).clamp(min=1e-30), fixed
        return fixed, slopes
