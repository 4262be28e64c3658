"""Models whose query meets a candidate in a dot product."""

from typing import Any, ClassVar

import torch
from torch import Generator, Tensor

from kgtrain.kernels.types import MatrixForm, QueryForm
from kgtrain.models.base import Model, complex_product
from kgtrain.models.tables import Index, TableSpec


class DistMult(Model):
    """sum(h * r * t). Yang et al., 2015."""

    name = "distmult"
    fused_query = QueryForm.PRODUCT

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        return head * relation

    def head_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        return tail * relation

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        return head * tail


class ComplEx(Model):
    """Re sum(h * r * conj(t)). Trouillon et al., 2016."""

    name = "complex"
    fused_query = QueryForm.COMPLEX_PRODUCT
    has_halves = is_complex = True

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        return complex_product(head, relation)

    def head_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        return complex_product(tail, relation, conjugate_right=True)

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        return complex_product(tail, head, conjugate_right=True)


def _swap_halves(rows: Tensor) -> Tensor:
    first, second = rows.chunk(2, dim=-1)
    return torch.cat([second, first], dim=-1)


class SimplE(Model):
    """sum(h1 * r1 * t2 + t1 * r2 * h2) / 2. Kazemi and Poole, 2018.

    An entity is [as a head, as a tail], and a relation [forward, inverse].
    """

    name = "simple"
    fused_query = QueryForm.CROSSED_PRODUCT
    has_halves = True

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        return _swap_halves(head * relation) / 2

    def head_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        return _swap_halves(tail) * relation / 2

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        return head * _swap_halves(tail) / 2


class RESCAL(Model):
    """h M t, where the relation row is the matrix M in row-major order. Nickel et al., 2011."""

    name = "rescal"
    fused_matrices = MatrixForm.PRODUCT
    has_matrix_relations = True

    @property
    def relation_width(self) -> int:
        return self.dim**2

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        return head @ relation.view(-1, self.dim, self.dim)

    def head_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        return tail @ relation.view(-1, self.dim, self.dim).mT

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        return (head[..., :, None] * tail[..., None, :]).flatten(-2)


class TuckER(Model):
    """h M t, where M is a mix of the core's matrices, with the relation row as the weights. Balažević et al., 2019."""

    name = "tucker"
    fused_matrices = MatrixForm.MIXED_PRODUCT
    has_matrix_relations = has_relation_dim = True
    preferred_settings: ClassVar[dict[str, Any]] = {
        "model.dim": 200,
        "model.relation_dim": 16,
        "train.matrix_lr_share": 1,
    }

    @property
    def shared_tables(self) -> list[TableSpec]:
        """Every example moves the whole core, so it learns slowly."""
        options = {"fixed_rows": self.relation_width, "lr_share": 0.008, "exported_as": "core"}
        return [self.table("core", Index.NOTHING, self.dim**2, initialise=self._diagonals, **options)]

    def _diagonals(self, block: Tensor, generator: Generator) -> None:
        """The model then starts as a DistMult. From full random matrices it ends with a lower MRR."""
        block.zero_()[:, :: self.dim + 1].normal_(generator=generator)

    def relation_operand(self, rows: Tensor, *shared: Tensor) -> Tensor:
        return (rows @ shared[0]).view(-1, self.dim, self.dim)

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        return head @ relation

    def head_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        return tail @ relation.mT
