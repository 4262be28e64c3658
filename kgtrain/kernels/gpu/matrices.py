"""`MatrixKernels` on a GPU. Each pass is one launch, which reads and writes the lookups' own memory."""

from typing import Any

from torch import Tensor
from triton import cdiv

from kgtrain.kernels.gpu import bilinear, projections
from kgtrain.kernels.gpu.lookup import TritonLookup
from kgtrain.kernels.lookup import Lookup
from kgtrain.kernels.types import QueryVectors, ValueAndGrad

# The shapes of a product's tiles. Where a program has whole rows it takes few, so that there are enough programs.
_SQUARE = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 16}
_WHOLE_ROWS = {"ROWS": 16, "COLUMNS": 128, "DEPTH": 16}
_HALF_SQUARE = {"ROWS": 32, "COLUMNS": 64, "DEPTH": 16}


def _giving(entities: TritonLookup) -> tuple[Any, ...]:
    """The arguments with which a kernel gives tiles of uses their gradients."""
    penalties = entities.uses.penalties
    return penalties, 0 if penalties is None else len(penalties), entities.grads, entities.kernels.tally


def _constants(entities: TritonLookup, *names: str) -> dict[str, Any]:
    return {name: entities.giving(True)[name] for name in ("WIDTH", "DROPOUT", *names)}


def _projection_shape(entities: Lookup, matrices: Lookup, batch: int) -> tuple[dict[str, int], int]:
    """The kernels' constants, and the number of uses in a chunk."""
    chunks = len(matrices.uses.ids)
    size, places = batch // chunks, len(entities.uses.ids) // chunks
    return {"SIZE": size, "COUNT": places - 2 * size, "PROJECTED": matrices.width // entities.width}, places


class TritonMatrixKernels:
    """The protocol documents each method."""

    def matrix_queries(
        self,
        entities: Lookup,
        matrices: Tensor,
        head_side: Tensor,
        reciprocal: bool,
        examples: range,
        out: QueryVectors,
    ) -> None:
        assert isinstance(entities, TritonLookup)
        chunks, size = out.answer_scores.value.shape
        arguments = *entities.arguments, None if reciprocal else head_side, examples.start, len(head_side), matrices
        outputs = out.for_entities.value, out.answer_scores.value
        grid, constants = (chunks * cdiv(size, _WHOLE_ROWS["ROWS"]),), _constants(entities) | _WHOLE_ROWS
        entities.kernels.launch(bilinear.forward, grid, *arguments, *outputs, SIZE=size, **constants)

    def matrix_queries_backward(
        self,
        entities: Lookup,
        matrices: ValueAndGrad,
        head_side: Tensor,
        reciprocal: bool,
        examples: range,
        out: QueryVectors,
    ) -> None:
        assert isinstance(entities, TritonLookup)
        (chunks, size), rows, width = out.answer_scores.value.shape, _HALF_SQUARE["ROWS"], entities.width
        arguments = *entities.arguments, None if reciprocal else head_side, examples.start, len(head_side), *matrices
        gradients = *out.for_entities, out.answer_scores.grad, *_giving(entities)
        grid = chunks * (cdiv(size, rows) + cdiv(width, rows)), cdiv(width, _HALF_SQUARE["COLUMNS"])
        constants = _constants(entities, "POWER") | _HALF_SQUARE
        entities.kernels.launch(bilinear.backward, grid, *arguments, *gradients, SIZE=size, **constants)

    def project(self, entities: Lookup, matrices: Lookup, batch: int, chunks: range, out: Tensor) -> None:
        assert isinstance(entities, TritonLookup)
        shape, places = _projection_shape(entities, matrices, batch)
        arguments = *entities.arguments, *matrices.rows, chunks.start, batch, out
        grid = len(chunks) * cdiv(places, _SQUARE["ROWS"]), cdiv(shape["PROJECTED"], _SQUARE["COLUMNS"])
        entities.kernels.launch(projections.forward, grid, *arguments, **shape, **_constants(entities), **_SQUARE)

    def project_backward(self, entities: Lookup, matrices: Lookup, batch: int, chunks: range, grad: Tensor) -> None:
        assert isinstance(entities, TritonLookup)
        (shape, places), rows, width = _projection_shape(entities, matrices, batch), _SQUARE["ROWS"], entities.width
        arguments = *entities.arguments, *matrices.rows, chunks.start, batch, grad, matrices.grads, *_giving(entities)
        across = cdiv(max(width, shape["PROJECTED"]), _SQUARE["COLUMNS"])
        grid = len(chunks) * (cdiv(places, rows) + cdiv(width, rows)), across
        constants = shape | _constants(entities, "POWER") | _SQUARE
        entities.kernels.launch(projections.backward, grid, *arguments, **constants)
