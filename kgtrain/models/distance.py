"""Models that score a candidate by gamma less its distance from the query."""

from typing import Any

import torch
from torch import Tensor

from kgtrain.kernels.types import Comparator, MatrixForm, QueryForm
from kgtrain.models.base import Model, complex_product


class _Translation(Model):
    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        return head + relation

    def head_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        return tail - relation


class TransEL1(_Translation):
    """gamma - |h + r - t| in the L1 norm. Bordes et al., 2013."""

    name = "transe_l1"
    fused_query = QueryForm.SUM
    comparator = Comparator.L1

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        return tail - head


class TransEL2(TransEL1):
    """The same in the L2 norm, not squared."""

    name = "transe_l2"
    comparator = Comparator.L2


class TransR(_Translation):
    """gamma - |h M + r - t M| in the L1 norm, with a (dim, relation_dim) matrix M per relation. Lin et al., 2015."""

    name = "transr"
    fused_matrices = MatrixForm.PROJECTED_SUM
    comparator = Comparator.L1
    has_relation_dim = True

    @property
    def projection_width(self) -> int:
        return self.dim * self.relation_width

    def project(self, entities: Tensor, projection: Tensor) -> Tensor:
        return entities @ projection.view(-1, self.dim, self.relation_width)

    def initial_projection(self) -> Tensor:
        return torch.eye(self.dim, self.relation_width).flatten()


class _Rotations(torch.autograd.Function):
    """Scaled phases as [cosines, sines]. These are each other's slopes, which autograd would work out again."""

    @staticmethod
    def forward(context: Any, rows: Tensor, scale: float) -> Tensor:
        phases = rows * scale
        cosines, sines = phases.cos(), phases.sin_()
        context.save_for_backward(cosines, sines)
        context.scale = scale
        return torch.cat([cosines, sines], dim=-1)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        (cosines, sines), (of_cosines, of_sines) = context.saved_tensors, grad.chunk(2, dim=-1)
        return (of_sines * cosines).addcmul_(of_cosines, sines, value=-1).mul_(context.scale), None


class RotatE(Model):
    """gamma - sum(|h * exp(i * phase) - t|), over complex coordinates. Sun et al., 2019."""

    name = "rotate"
    comparator = Comparator.MODULUS
    fused_query = QueryForm.ROTATION
    has_halves = is_complex = has_phase_relations = True

    @property
    def relation_width(self) -> int:
        return self.dim // 2

    def relation_operand(self, rows: Tensor, *shared: Tensor) -> Tensor:
        return _Rotations.apply(rows, self.config.phase_scale)

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        return complex_product(head, relation)

    def head_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        return complex_product(tail, relation, conjugate_right=True)
