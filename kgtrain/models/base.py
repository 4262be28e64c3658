"""What a score function is: a query built from an entity and a relation, and a comparator for candidates."""

import math
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor

from kgtrain.config.schema import ModelConfig
from kgtrain.errors import InputError, suggestion
from kgtrain.kernels.types import Comparator, MatrixForm, QueryForm
from kgtrain.models.encoders import Encoder
from kgtrain.models.tables import ENTITY, Index, TableSpec

MODELS: dict[str, type["Model"]] = {}
_KNOWN_TO_KERNELS = {
    *("query", "tail_query", "head_query", "relation_query", "relation_operand", "project"),
    *("relation_width", "projection_width", "has_matrix_relations", "has_phase_relations", "shared_tables"),
}
# What each kind of fused kernel has built in.
_BUILT_IN = {"fused_query": _KNOWN_TO_KERNELS, "fused_matrices": _KNOWN_TO_KERNELS | {"comparator", "is_complex"}}


class Model:
    """A subclass that has a `name`, a `tail_query` and a `head_query` is registered, and trains and ranks at once.

    Rows arrive as (C, S, width), for C chunks of S examples. A model holds no rows and knows no device.
    """

    name: ClassVar[str]
    comparator: Comparator = Comparator.DOT
    # A kernel that computes the same as the query methods.
    fused_query: ClassVar[QueryForm | None] = None
    # The same for a model with a matrix for each chunk. Only a GPU has such kernels.
    fused_matrices: ClassVar[MatrixForm | None] = None
    # Rows are two halves, so their width is even. If complex, those are [real, imaginary] and N3 takes moduli.
    has_halves: ClassVar[bool] = False
    is_complex: ClassVar[bool] = False
    # A relation row is too wide to look up for each example. A chunk then has one relation, of shape (C, 1, width).
    has_matrix_relations: ClassVar[bool] = False
    # Relation rows are angles. They start evenly spread over the circle, and no penalty applies to them.
    has_phase_relations: ClassVar[bool] = False
    # `model.relation_dim` sets the width of a relation row.
    has_relation_dim: ClassVar[bool] = False
    # Settings that suit this model better than those that the general rules would choose.
    preferred_settings: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        for kind, built_in in _BUILT_IN.items():
            author = next(base for base in cls.__mro__ if kind in vars(base))
            if any(getattr(cls, name) is not getattr(author, name) for name in built_in):
                setattr(cls, kind, None)  # The parent's kernel no longer matches.
        if "name" in vars(cls):
            MODELS[cls.name.lower()] = cls

    def __init__(self, config: ModelConfig, matrix_lr_share: float = 1.0, is_per_coordinate: bool = False) -> None:
        self.config, self.dim = config, config.dim
        self.matrix_lr_share, self._is_per_coordinate = matrix_lr_share, is_per_coordinate
        self.encoder: Encoder | None = None

    @property
    def relation_width(self) -> int:
        return (self.has_relation_dim and self.config.relation_dim) or self.dim

    @property
    def projection_width(self) -> int:
        """Floats in a relation's projection, which is a table of its own; 0 for a model that does not project."""
        return 0

    @property
    def shared_tables(self) -> list[TableSpec]:
        """Tables that belong to no entity or relation. `relation_operand` receives each of them whole."""
        return []

    def tail_query(self, head: Tensor, relation: Tensor) -> Tensor:
        """The vector that meets candidate tails."""
        raise NotImplementedError

    def head_query(self, tail: Tensor, relation: Tensor) -> Tensor:
        """The vector that meets candidate heads, with the same score as the triple has on the tail side."""
        raise NotImplementedError

    def relation_query(self, head: Tensor, tail: Tensor) -> Tensor:
        """The vector that meets candidate relations. Optional: only `loss.relation_weight` needs it."""
        raise NotImplementedError

    def relation_operand(self, rows: Tensor, *shared: Tensor) -> Tensor:
        """What the query methods receive for these relation rows, given the (rows, width) shared tables."""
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

    def table(self, name: str, index: Index, width: int, **options: Any) -> TableSpec:
        """A table with the run's own initial values and optimiser, unless the options say otherwise."""
        usual: dict[str, Any] = {"initialise": self._initialise, "is_per_coordinate": self._is_per_coordinate}
        return TableSpec(name, index, width, **usual | options)

    def _initialise(self, block: Tensor, generator: Generator) -> None:
        if self.config.init_distribution == "uniform":
            block.uniform_(-1, 1, generator=generator)
        else:
            block.normal_(generator=generator)
        block.mul_(self.config.init)

    @property
    def _relation_index(self) -> Index:
        return Index.DIRECTED_RELATION if self.config.reciprocal else Index.RELATION

    @property
    def relation_table(self) -> TableSpec:
        """Its rows become the operands of the queries."""
        options: dict[str, Any] = {"exported_as": "relations", "is_penalised": not self.has_phase_relations}
        if self.has_matrix_relations:
            options |= {"is_per_chunk": True, "lr_share": self.matrix_lr_share}
        if self.has_phase_relations:
            bound = math.pi / self.config.phase_scale
            options["initialise"] = lambda block, generator: block.uniform_(-bound, bound, generator=generator)
            options["export_scale"] = self.config.phase_scale  # Which gives radians.
        return self.table("relation", self._relation_index, self.relation_width, **options)

    @property
    def projection_table(self) -> TableSpec | None:
        """Its rows go to `project`."""
        if not self.projection_width:
            return None
        return self.table(
            "projection",
            self._relation_index,
            self.projection_width,
            initialise=lambda block, _: block.copy_(self.initial_projection()),
            lr_share=self.matrix_lr_share,
            is_per_chunk=True,
            exported_as="projections",
        )

    @property
    def scoring_tables(self) -> dict[str, TableSpec]:
        """Those that scoring reads, by name."""
        entities = self.table(ENTITY, Index.ENTITY, self.dim, is_penalised=True, exported_as="entities")
        every = entities, self.relation_table, self.projection_table, *self.shared_tables
        return {table.name: table for table in every if table}

    @property
    def tables(self) -> dict[str, TableSpec]:
        """All that are trained, and so those of the encoder too."""
        return self.scoring_tables | (self.encoder.tables() if self.encoder else {})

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


def complex_product(left: Tensor, right: Tensor, *, conjugate_right: bool = False) -> Tensor:
    """Element by element, for rows laid out as [real half, imaginary half]."""
    (a, b), (c, d) = left.chunk(2, dim=-1), right.chunk(2, dim=-1)
    d = -d if conjugate_right else d
    return torch.cat([a * c - b * d, a * d + b * c], dim=-1)
