"""What a score function is: a query built from an entity and a relation, and a comparator for candidates."""

from typing import ClassVar

import torch
from torch import Tensor

from kgtrain.config import Config
from kgtrain.errors import InputError, suggestion
from kgtrain.kernels.types import Comparator, QueryForm
from kgtrain.models.encoders import ENCODERS

MODELS: dict[str, type["Model"]] = {}
# What a fused kernel has built in.
_KNOWN_TO_KERNELS = {
    *("query", "tail_query", "head_query", "relation_query", "relation_operand", "project"),
    *("relation_width", "projection_width", "has_matrix_relations", "has_phase_relations"),
}


class Model:
    """A subclass that has a `name`, a `tail_query` and a `head_query` is registered, and trains and ranks at once.

    Rows arrive as (C, S, width), for C chunks of S examples. A model holds no rows and knows no device.
    """

    name: ClassVar[str]
    comparator: ClassVar[Comparator] = Comparator.DOT
    # A kernel that computes the same as the query methods.
    fused_query: ClassVar[QueryForm | None] = None
    # Rows are two halves, so their width is even. If complex, those are [real, imaginary] and N3 takes moduli.
    has_halves: ClassVar[bool] = False
    is_complex: ClassVar[bool] = False
    # A relation row is too wide to look up for each example. A chunk then has one relation, of shape (C, 1, width).
    has_matrix_relations: ClassVar[bool] = False
    # Relation rows are angles. They start evenly spread over the circle, and no penalty applies to them.
    has_phase_relations: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        own = vars(cls)
        if "fused_query" not in own and own.keys() & _KNOWN_TO_KERNELS:
            cls.fused_query = None  # The parent's kernel no longer matches.
        if "name" in own:
            MODELS[cls.name.lower()] = cls

    def __init__(self, config: Config) -> None:
        self.config = config.model
        self.dim = config.model.dim
        kind = ENCODERS.get(config.encoder.name)
        self.encoder = kind(config, self.relation_width) if kind else None

    @property
    def relation_width(self) -> int:
        return self.dim

    @property
    def projection_width(self) -> int:
        """Floats in a relation's projection, which is a table of its own; 0 for a model that does not project."""
        return 0

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        """The vector that meets candidate tails."""
        raise NotImplementedError

    def head_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        """The vector that meets candidate heads, with the same score as the triple has on the tail side."""
        raise NotImplementedError

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        """The vector that meets candidate relations. Optional: only `loss.relation_weight` needs it."""
        raise NotImplementedError

    def relation_operand(self, rows: Tensor) -> Tensor:
        """What the query methods receive for these relation rows."""
        return rows

    def project(self, entities: Tensor, projection: Tensor) -> Tensor:
        """Map (C, n, dim) entities into the space of their chunk's relation, given (C, projection_width)."""
        raise NotImplementedError

    def initial_projection(self) -> Tensor:
        """(projection_width,)"""
        raise NotImplementedError

    # The rest follows from the above.

    @classmethod
    def overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Model, method)

    @property
    def one_relation_per_chunk(self) -> bool:
        return self.has_matrix_relations or self.projection_width > 0

    @property
    def offset(self) -> float:
        return 0.0 if self.comparator is Comparator.DOT else self.config.gamma

    def table_shapes(self, entities: int, relations: int) -> dict[str, tuple[int, int]]:
        """The rows and width of each table that scoring reads, by name."""
        rows = relations * (2 if self.config.reciprocal else 1)
        shapes = {"entity": (entities, self.dim), "relation": (rows, self.relation_width)}
        return shapes | ({"projection": (rows, self.projection_width)} if self.projection_width else {})

    def trained_shapes(self, entities: int, relations: int) -> dict[str, tuple[int, int]]:
        """The same with the encoder's tables."""
        parameters = self.encoder.parameters() if self.encoder else {}
        own = {name: (parameter.rows or 2 * relations, parameter.width) for name, parameter in parameters.items()}
        return self.table_shapes(entities, relations) | own

    def relation_rows(self, relations: Tensor, head_side: Tensor) -> Tensor:
        """The table row of each query's relation. With reciprocals, relation r has rows 2r and 2r + 1."""
        return 2 * relations + head_side if self.config.reciprocal else relations

    def query(self, entities: Tensor, operands: Tensor, head_side: Tensor) -> Tensor:
        """Queries for either side, as (C, S) `head_side` says. With reciprocal rows, all are tail queries."""
        tail_queries = self.tail_query(entities, operands)
        if self.config.reciprocal:
            return tail_queries
        return torch.where(head_side[..., None], self.head_query(entities, operands), tail_queries)

    def finish(self, scores: Tensor) -> None:
        """Turn a comparator's output into scores, in place."""
        if self.offset:
            scores.add_(self.offset)
        if bound := self.config.score_clamp:
            scores.clamp_(-bound, bound)


def model_class(name: str) -> type[Model]:
    if name not in MODELS:
        raise InputError(f"model.name cannot be {name!r}.{suggestion(name, MODELS)} The models: {', '.join(MODELS)}.")
    return MODELS[name]


def build_model(config: Config) -> Model:
    return model_class(config.model.name)(config)


def complex_product(left: Tensor, right: Tensor, *, conjugate_right: bool = False) -> Tensor:
    """Element by element, for rows laid out as [real half, imaginary half]."""
    (a, b), (c, d) = left.chunk(2, dim=-1), right.chunk(2, dim=-1)
    d = -d if conjugate_right else d
    return torch.cat([a * c - b * d, a * d + b * c], dim=-1)
