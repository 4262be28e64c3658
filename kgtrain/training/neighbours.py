"""The training edges that carry an encoder's messages: a sample of them for a step, or all for the final vectors."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgtrain.kernels.hashing import random_bits
from kgtrain.kg.edges import EdgeLists
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph
from kgtrain.models import Model
from kgtrain.models.encoders import Block

# Bounds the rows that one block of the final pass gathers, unless a single entity has more edges.
_FLOATS_PER_BLOCK = 2**25


class Neighbourhood(NamedTuple):
    """What an encoder needs to give vectors to the entities of a batch."""

    ids: dict[str, Tensor]  # the rows to look up in the entity table and in the encoder's
    blocks: list[Block]  # first layer first
    positions: Tensor  # of each of the batch's entities among the last layer's outputs


def triple_keys(anchors: Tensor, relations: Tensor, others: Tensor, head_side: Tensor) -> Tensor:
    """One number for a triple, from whichever side it is seen."""
    heads, tails = torch.where(head_side, others, anchors), torch.where(head_side, anchors, others)
    return random_bits(heads << 32 | tails, relations)


class IncomingEdges(NamedTuple):
    """Each training triple as an edge in both directions, grouped by the entity that receives it."""

    starts: Tensor  # (entities + 1,)
    senders: Tensor  # (2n,) int32
    types: Tensor  # (2n,) int32
    type_count: int

    @classmethod
    def of(cls, graph: KnowledgeGraph) -> "IncomingEdges":
        # Shuffled first, so that evenly spaced edges are a fair sample however the file was sorted.
        shuffled = np.random.default_rng(0).permutation(2 * len(graph.train))
        starts, edges = EdgeLists.of(graph.train, len(graph.entities), order=shuffled)
        del shuffled
        types = 2 * graph.train[edges >> 1, RELATION] + (edges & 1).astype(np.int32)
        senders = graph.train[:, [TAIL, HEAD]].ravel()[edges]
        return cls(
            torch.from_numpy(starts), torch.from_numpy(senders), torch.from_numpy(types), 2 * len(graph.relations)
        )

    def sample(self, entities: Tensor, most: int, key: Tensor, hidden: Tensor) -> tuple[Tensor, Block]:
        """Up to `most` distinct edges into each of (n,) distinct entities, less the triples with keys in `hidden`.

        Gives the layer's input entities and its block.
        """
        first = self.starts[entities]
        degrees, slots = (self.starts[entities + 1] - first)[:, None], torch.arange(most, device=entities.device)
        spaced = random_bits(key, entities)[:, None] % degrees.clamp(min=1) + slots * degrees.clamp(min=most) // most
        destinations, chosen = (slots < degrees).nonzero().unbind(1)
        edges = first[destinations] + spaced[destinations, chosen] % degrees[destinations, 0]
        senders, types = self.senders[edges].long(), self.types[edges].long()
        keys = triple_keys(entities[destinations], types >> 1, senders, (types & 1).bool())
        visible = (hidden[torch.searchsorted(hidden, keys).clamp(max=len(hidden) - 1)] != keys).nonzero()[:, 0]
        return _block(entities, senders[visible], destinations[visible], types[visible])

    def whole(self, start: int, stop: int) -> tuple[Tensor, Block]:
        """Every edge into a range of entities."""
        edges = slice(int(self.starts[start]), int(self.starts[stop]))
        destinations = torch.repeat_interleave(self.starts[start : stop + 1].diff())
        return _block(torch.arange(start, stop), self.senders[edges].long(), destinations, self.types[edges].long())


def _block(entities: Tensor, senders: Tensor, destinations: Tensor, types: Tensor) -> tuple[Tensor, Block]:
    inputs, positions = torch.cat([entities, senders]).unique(return_inverse=True)
    return inputs, Block(positions[len(entities) :], destinations, types, positions[: len(entities)])


def _empty_like(table: Tensor, disk: Path | None) -> Tensor:
    if disk is None:
        return torch.empty_like(table)
    with tempfile.TemporaryFile(dir=disk) as stream:
        return torch.from_numpy(np.memmap(stream, np.float32, "w+", shape=tuple(table.shape)))


def encode_all(
    model: Model, graph: KnowledgeGraph, tables: Mapping[str, Tensor], device: torch.device, disk: Path | None = None
) -> dict[str, Tensor]:
    """The entity and relation vectors, layer by layer from all edges. With `disk`, in files of that folder."""
    adjacency, encoder, relation_table = IncomingEdges.of(graph), model.encoder, model.relation_table.name
    assert encoder is not None
    weights = {name: tables[name].to(device) for name in encoder.tables()}
    inputs, ends = tables["entity"], adjacency.starts.numpy() + np.arange(len(adjacency.starts))
    for layer in range(encoder.config.layers):
        out, start = _empty_like(inputs, disk), 0
        while start < len(out):
            stop = max(start + 1, int(np.searchsorted(ends, ends[start] + _FLOATS_PER_BLOCK // encoder.dim)) - 1)
            ids, block = adjacency.whole(start, stop)
            rows = inputs.index_select(0, ids.to(inputs.device)).to(device)
            out[start:stop] = encoder.layer(layer, weights, Block(*(p.to(device) for p in block)), rows).to(out.device)
            start = stop
        inputs = out
    relations = tables[relation_table].to(device)
    return {
        "entity": inputs,
        relation_table: encoder.relations(weights, relations, torch.arange(len(relations), device=device)),
    }
