"""Graph encoders: an entity's vector is its own row plus what its neighbours send, layer after layer.

Edge type 2r runs from a tail to its head, and 2r + 1 from a head to its tail: it is the row of the query that the
receiving entity would ask. An encoder holds no values. Its weights are small tables, handed to it on each call.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor
from torch.nn.functional import leaky_relu

from kgtrain.config.schema import EncoderConfig, ModelConfig
from kgtrain.graph import Graph, edge_softmax, gsddmm, gspmm
from kgtrain.models.tables import Index, TableSpec, normal

_PREFIX = "encoder."
Weights = Mapping[str, Tensor]
KernelChoice = Literal["auto", "reference"]


class Block(NamedTuple):
    """The edges of one layer, from its input rows to its outputs."""

    sources: Tensor  # (edges,) positions among the inputs
    destinations: Tensor  # (edges,) positions among the outputs
    types: Tensor  # (edges,)
    positions: Tensor  # (outputs,) each output entity's position among the inputs


class Encoder:
    name: ClassVar[str]
    # It adds a transform of its own edge type rows to the model's relation rows.
    gives_relations: ClassVar[bool] = False

    def __init__(
        self, config: EncoderConfig, model: ModelConfig, relation_width: int, lr_share: float, kernels: KernelChoice
    ) -> None:
        self.config, self.dim, self.reciprocal = config, model.dim, model.reciprocal
        self.relation_width, self._lr_share, self.kernels = relation_width, lr_share, kernels

    def layer_tables(self) -> list[TableSpec]:
        """The weights of one layer."""
        raise NotImplementedError

    def messages(self, weights: Weights, block: Block, inputs: Tensor) -> Tensor:
        """What each output entity receives, (outputs, dim), from (inputs, dim)."""
        raise NotImplementedError

    def relations(self, weights: Weights, rows: Tensor, ids: Tensor) -> Tensor:
        """The vectors of (n,) relation rows."""
        return rows

    def table(self, name: str, rows: int | None, width: int, deviation: float = 0.0, mean: float = 0.0) -> TableSpec:
        """With `rows=None`, it has a row for each edge type. It is small, so each value has its own accumulator."""
        index = Index.NOTHING if rows else Index.DIRECTED_RELATION
        return TableSpec(name, index, width, normal(deviation, mean), rows or 0, self._lr_share, is_per_coordinate=True)

    def tables(self) -> dict[str, TableSpec]:
        layers = range(self.config.layers)
        named = {f"{_PREFIX}{layer}.{table.name}": table for layer in layers for table in self.layer_tables()}
        return {name: table._replace(name=name) for name, table in named.items()}

    def layer(self, number: int, weights: Weights, block: Block, inputs: Tensor, kept: Tensor | None = None) -> Tensor:
        """(outputs, dim). In training, (outputs, 1) `kept` is 0 for the entities that must do without their own row."""
        own_weights = {table.name: weights[f"{_PREFIX}{number}.{table.name}"] for table in self.layer_tables()}
        received, rows = self.messages(own_weights, block, inputs), inputs.index_select(0, block.positions)
        is_last = number == self.config.layers - 1
        return (rows if kept is None else rows * kept) + (received if is_last else received.tanh())

    def entities(self, weights: Weights, blocks: Sequence[Block], rows: Tensor, kept: Tensor | None) -> Tensor:
        for number, block in enumerate(blocks):
            rows = self.layer(number, weights, block, rows, kept if block is blocks[-1] else None)
        return rows

    def _graph(self, sources: Tensor, destinations: Tensor, nodes: tuple[int, int]) -> Graph:
        return Graph(sources, destinations, nodes, kernels=self.kernels)


class RGCN(Encoder):
    """The mean of each neighbour times its edge type's matrix, a mix of shared bases. Schlichtkrull et al., 2018."""

    name = "rgcn"

    def layer_tables(self) -> list[TableSpec]:
        count, dim = self.config.bases, self.dim
        return [self.table("bases", count * dim, dim, 0.5 / dim**0.5), self.table("mixes", None, count, 0.5)]

    def messages(self, weights: Weights, block: Block, inputs: Tensor) -> Tensor:
        # Averaging once for each basis and multiplying afterwards takes one product an output, not one an edge.
        graph = self._graph(block.sources, block.destinations, (len(inputs), len(block.positions)))
        means = gspmm(graph, "mul", "mean", inputs[:, None], weights["mixes"][..., None], edge_types=block.types)
        return means.flatten(1) @ weights["bases"]


class CompGCN(Encoder):
    """Each neighbour composed with its edge type's vector, and a matrix for each direction. Vashishth et al., 2020."""

    name = "compgcn"
    gives_relations = True

    def layer_tables(self) -> list[TableSpec]:
        deviation, mean = (0.5, 1.0) if self.config.composition == "mul" else (0.02, 0.0)
        directions = self.table("directions", 2 * self.dim, self.dim, 0.5 / self.dim**0.5)
        return [self.table("types", None, self.dim, deviation, mean), directions]

    def tables(self) -> dict[str, TableSpec]:
        shifts = self.table(f"{_PREFIX}relations", self.dim, self.relation_width)
        return super().tables() | {shifts.name: shifts}

    def messages(self, weights: Weights, block: Block, inputs: Tensor) -> Tensor:
        outputs = len(block.positions)
        graph = self._graph(block.sources, 2 * block.destinations + block.types % 2, (len(inputs), 2 * outputs))
        sums = gspmm(graph, self.config.composition, "sum", inputs, weights["types"], edge_types=block.types)
        degrees = graph.in_degrees.view(outputs, 2).sum(1, keepdim=True).clamp(min=1)
        return sums.view(outputs, 2 * self.dim) @ weights["directions"] / degrees

    def relations(self, weights: Weights, rows: Tensor, ids: Tensor) -> Tensor:
        types = weights[f"{_PREFIX}{self.config.layers - 1}.types"]
        # Scaled down, since every coordinate of a type's vector pushes the same way in Adagrad's first steps.
        shifts = types @ weights[f"{_PREFIX}relations"] / self.dim
        return rows + shifts.index_select(0, ids if self.reciprocal else 2 * ids)


def attend(
    graph: Graph, projected: Tensor, source_terms: Tensor, own_terms: Tensor, edge_terms: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Graph attention over (sources, heads, width). Gives (destinations, heads, width) and (edges, heads) weights."""
    scores = gsddmm(graph, "add", source_terms, own_terms)
    attention = edge_softmax(graph, leaky_relu(scores if edge_terms is None else scores + edge_terms, 0.2))
    return gspmm(graph, "mul", "sum", projected, attention[..., None]), attention


class GAT(Encoder):
    """Multi-head attention, where an edge's type adds to its score and to its message. Veličković et al., 2018."""

    name = "gat"

    def layer_tables(self) -> list[TableSpec]:
        return [
            self.table("projection", self.dim, self.dim, 0.5 / self.dim**0.5),
            self.table("attention", 2, self.dim, 0.1),  # for the source, and for the destination
            self.table("types", None, self.dim + self.config.heads),
        ]

    def messages(self, weights: Weights, block: Block, inputs: Tensor) -> Tensor:
        heads, outputs = self.config.heads, len(block.positions)
        vectors, terms = weights["types"].split_with_sizes([self.dim, heads], dim=1)
        projected = (inputs @ weights["projection"]).view(len(inputs), heads, -1)
        for_source, for_destination = weights["attention"].view(2, heads, -1)
        received, attention = attend(
            self._graph(block.sources, block.destinations, (len(inputs), outputs)),
            projected,
            (projected * for_source).sum(-1),
            (projected.index_select(0, block.positions) * for_destination).sum(-1),
            terms.index_select(0, block.types) * _TYPE_TERM_SCALE,
        )
        from_types = self._graph(block.types, block.destinations, (len(vectors), outputs))
        return (
            received + gspmm(from_types, "mul", "sum", vectors.unflatten(1, (heads, -1)), attention[..., None])
        ).flatten(1)


# A logit must move by whole units to matter, and the encoder's rate is chosen for matrices with small entries.
_TYPE_TERM_SCALE = 10.0
ENCODERS = {kind.name: kind for kind in (RGCN, CompGCN, GAT)}
