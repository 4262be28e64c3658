"""Graph encoders: an entity's vector is its own row plus what its neighbours send, layer after layer.

Edge type 2r runs from a tail to its head, and 2r + 1 from a head to its tail: it is the row of the query that the
receiving entity would ask. An encoder holds no values. Its weights are small tables, handed to it on each call.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor
from torch.nn.functional import leaky_relu

from kgtrain.config.schema import Config
from kgtrain.graph import Graph, edge_softmax, gsddmm, gspmm
from kgtrain.models.tables import Index, TableSpec, normal

_PREFIX = "encoder."
Weights = Mapping[str, Tensor]


class Block(NamedTuple):
    """The edges of one layer, from its input rows to its outputs."""

    sources: Tensor  # (edges,) positions among the inputs
    destinations: Tensor  # (edges,) positions among the outputs
    types: Tensor  # (edges,)
    own: Tensor  # (outputs,) each output entity's position among the inputs


class Parameter(NamedTuple):
    rows: int | None  # None for one row an edge type
    width: int
    deviation: float = 0.0  # of its normal initial values
    mean: float = 0.0


class Encoder:
    name: ClassVar[str]
    # It adds a transform of its own edge type rows to the model's relation rows.
    gives_relations: ClassVar[bool] = False

    def __init__(self, config: Config, relation_width: int) -> None:
        self.config, self.dim, self.kernels = config.encoder, config.model.dim, config.train.kernels
        self._lr_share = config.encoder.lr / config.train.lr
        self.reciprocal, self.relation_width = config.model.reciprocal, relation_width

    def layer_parameters(self) -> dict[str, Parameter]:
        raise NotImplementedError

    def messages(self, weights: Weights, block: Block, inputs: Tensor) -> Tensor:
        """What each output entity receives, (outputs, dim), from (inputs, dim)."""
        raise NotImplementedError

    def relations(self, weights: Weights, rows: Tensor, ids: Tensor) -> Tensor:
        """The vectors of (n,) relation rows."""
        return rows

    def parameters(self) -> dict[str, Parameter]:
        """By table name."""
        each = self.layer_parameters().items()
        return {
            f"{_PREFIX}{layer}.{name}": parameter for layer in range(self.config.layers) for name, parameter in each
        }

    def tables(self) -> dict[str, TableSpec]:
        """They are small and all their values matter, so each has an accumulator of its own."""
        return {
            name: TableSpec(
                name,
                Index.NOTHING if rows else Index.DIRECTED_RELATION,
                width,
                normal(deviation, mean),
                fixed_rows=rows or 0,
                lr_share=self._lr_share,
                is_per_coordinate=True,
            )
            for name, (rows, width, deviation, mean) in self.parameters().items()
        }

    def layer(self, number: int, weights: Weights, block: Block, inputs: Tensor, kept: Tensor | None = None) -> Tensor:
        """(outputs, dim). In training, (outputs, 1) `kept` is 0 for the entities that must do without their own row."""
        own_weights = {name: weights[f"{_PREFIX}{number}.{name}"] for name in self.layer_parameters()}
        received, own = self.messages(own_weights, block, inputs), inputs.index_select(0, block.own)
        is_last = number == self.config.layers - 1
        return (own if kept is None else own * kept) + (received if is_last else received.tanh())

    def entities(self, weights: Weights, blocks: Sequence[Block], rows: Tensor, kept: Tensor | None) -> Tensor:
        for number, block in enumerate(blocks):
            rows = self.layer(number, weights, block, rows, kept if block is blocks[-1] else None)
        return rows

    def _graph(self, sources: Tensor, destinations: Tensor, nodes: tuple[int, int]) -> Graph:
        return Graph(sources, destinations, nodes, kernels=self.kernels)


class RGCN(Encoder):
    """The mean of each neighbour times its edge type's matrix, a mix of shared bases. Schlichtkrull et al., 2018."""

    name = "rgcn"

    def layer_parameters(self) -> dict[str, Parameter]:
        bases = self.config.bases
        return {
            "bases": Parameter(bases * self.dim, self.dim, 0.5 / self.dim**0.5),
            "mixes": Parameter(None, bases, 0.5),
        }

    def messages(self, weights: Weights, block: Block, inputs: Tensor) -> Tensor:
        # Averaging once for each basis and multiplying afterwards takes one product an output, not one an edge.
        graph = self._graph(block.sources, block.destinations, (len(inputs), len(block.own)))
        means = gspmm(graph, "mul", "mean", inputs[:, None], weights["mixes"][..., None], edge_types=block.types)
        return means.flatten(1) @ weights["bases"]


class CompGCN(Encoder):
    """Each neighbour composed with its edge type's vector, and a matrix for each direction. Vashishth et al., 2020."""

    name = "compgcn"
    gives_relations = True

    def layer_parameters(self) -> dict[str, Parameter]:
        types = (
            Parameter(None, self.dim, 0.5, 1.0) if self.config.composition == "mul" else Parameter(None, self.dim, 0.02)
        )
        return {"types": types, "directions": Parameter(2 * self.dim, self.dim, 0.5 / self.dim**0.5)}

    def parameters(self) -> dict[str, Parameter]:
        return super().parameters() | {f"{_PREFIX}relations": Parameter(self.dim, self.relation_width)}

    def messages(self, weights: Weights, block: Block, inputs: Tensor) -> Tensor:
        outputs = len(block.own)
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

    def layer_parameters(self) -> dict[str, Parameter]:
        return {
            "projection": Parameter(self.dim, self.dim, 0.5 / self.dim**0.5),
            "attention": Parameter(2, self.dim, 0.1),  # for the source, and for the destination
            "types": Parameter(None, self.dim + self.config.heads),
        }

    def messages(self, weights: Weights, block: Block, inputs: Tensor) -> Tensor:
        heads, outputs = self.config.heads, len(block.own)
        vectors, terms = weights["types"].split_with_sizes([self.dim, heads], dim=1)
        projected = (inputs @ weights["projection"]).view(len(inputs), heads, -1)
        for_source, for_destination = weights["attention"].view(2, heads, -1)
        received, attention = attend(
            self._graph(block.sources, block.destinations, (len(inputs), outputs)),
            projected,
            (projected * for_source).sum(-1),
            (projected.index_select(0, block.own) * for_destination).sum(-1),
            terms.index_select(0, block.types) * _TYPE_TERM_SCALE,
        )
        from_types = self._graph(block.types, block.destinations, (len(vectors), outputs))
        return (
            received + gspmm(from_types, "mul", "sum", vectors.unflatten(1, (heads, -1)), attention[..., None])
        ).flatten(1)


# A logit must move by whole units to matter, and the encoder's rate is chosen for matrices with small entries.
_TYPE_TERM_SCALE = 10.0
ENCODERS = {kind.name: kind for kind in (RGCN, CompGCN, GAT)}
