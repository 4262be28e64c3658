"""Models whose query meets a candidate in a dot product."""

import torch
from torch import Tensor

from kgtrain.kernels.types import QueryForm
from kgtrain.models.base import Model, complex_product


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
