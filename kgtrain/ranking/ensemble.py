"""The scoring routine for an ensemble. Each member computes its own part, and their scores are added up."""

from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kgtrain.kernels import Kernels
from kgtrain.kernels.types import Comparator
from kgtrain.kg.known import Queries
from kgtrain.models import Model
from kgtrain.models.ensemble import Ensemble
from kgtrain.ranking.scorer import BlockSizes, QueryBatch, Scorer


class EnsembleScorer(Scorer):
    model: Ensemble

    def __init__(
        self, model: Ensemble, tables: Mapping[str, Tensor], kernels: Kernels, sizes: BlockSizes | None = None
    ) -> None:
        super().__init__(model, tables, kernels, sizes)
        self.members = [
            Scorer(member.model, model.tables_of(number, tables), kernels, sizes)
            for number, member in enumerate(model.members)
        ]

    def extended(self, rows: Tensor) -> Self:
        extended, parts = super().extended(rows), zip(self.members, self.model.columns, strict=True)
        extended.members = [member.extended(rows[:, columns]) for member, columns in parts]
        return extended

    def _parts(self, batch: QueryBatch) -> Iterator[tuple[Scorer, float, QueryBatch, slice]]:
        weights = (member.weight for member in self.model.members)
        return zip(self.members, weights, batch.members, self.model.columns, strict=True)

    @property
    def reads_in_place(self) -> bool:
        return False

    @property
    def projects(self) -> bool:
        return any(member.projects for member in self.members)

    def batch(self, queries: Queries, chosen: np.ndarray) -> QueryBatch:
        members = tuple(member.batch(queries, chosen) for member in self.members)
        return QueryBatch(chosen, members[0].vectors[:, :0], 0, None, members)

    def compare_block(self, batch: QueryBatch, rows: Tensor, out: Tensor) -> None:
        part = torch.empty_like(out.zero_())
        for member, weight, queries, columns in self._parts(batch):
            member.compare_block(queries, rows[:, columns], part)
            member.model.finish(part)
            out.add_(part, alpha=weight)

    def exact(self, batch: QueryBatch, which: Tensor, rows: Tensor, chosen: Tensor | None = None) -> Tensor:
        total = batch.vectors.new_zeros(len(which))
        for member, weight, queries, columns in self._parts(batch):
            member.model.finish(part := member.exact(queries, which, rows[:, columns], chosen))
            total += weight * part
        return total

    def rounding(self, batch: QueryBatch, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The sum does not tell how large a member's distance is, so its bound covers both 0 and the largest."""
        fixed, slopes = torch.zeros_like(outputs), torch.zeros_like(outputs)
        for member, weight, queries, _ in self._parts(batch):
            least, slope = member.rounding(queries, torch.zeros_like(outputs))
            fixed, slopes = fixed + weight * least, slopes + 2 * weight * slope
            if member.model.comparator is not Comparator.DOT:
                width, stretch = queries.vectors.shape[1], member.stretch(queries)
                fixed += weight * member.rounding(queries, queries.vectors.abs().sum(1) + abs(member.model.offset))[0]
                error = (32 + width / 2) * torch.finfo(torch.float32).eps
                slopes += weight * error * width**0.5 * (1 if stretch is None else stretch)
        return fixed, slopes


def scorer_for(model: Model, tables: Mapping[str, Tensor], kernels: Kernels) -> Scorer:
    return EnsembleScorer(model, tables, kernels) if isinstance(model, Ensemble) else Scorer(model, tables, kernels)
