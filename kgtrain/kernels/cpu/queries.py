"""numba kernels that go from table rows to queries, and from the queries' gradients back to the tables.

Each visits one example at a time, so all that lies between stays in the first-level cache. The backward pass builds
the example's query again, which is cheaper than fetching it.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, int32, ndarray

from kgtrain.jit import helper, kernel, viewer
from kgtrain.kernels.cpu.comparators import pair, pair_backward
from kgtrain.kernels.cpu.rows import add_row
from kgtrain.kernels.cpu.uses import Trace, give_use, row_of_use
from kgtrain.kernels.types import QueryForm, QueryRule

_SUM, _PRODUCT, _CROSSED = QueryForm.SUM.value, QueryForm.PRODUCT.value, QueryForm.CROSSED_PRODUCT.value
_ROTATION = QueryForm.ROTATION.value
_ONE = float32(1)
_YES = np.True_  # For a literal True, numba would compile the kernel that takes it a second time.
# The rows of `scratch`.
SCRATCH_ROWS = 10
_ANCHOR, _ANSWER, _RELATION, _PHASES, _QUERY, _D_ANCHOR, _D_ANSWER, _D_RELATION, _D_HEAD, _D_TAIL = range(SCRATCH_ROWS)


class Rule(NamedTuple):
    """A `QueryRule` as the kernels see it."""

    form: int
    comparator: int
    reciprocal: bool
    phase_scale: float

    @classmethod
    def of(cls, rule: QueryRule) -> "Rule":
        return cls(rule.form.value, rule.comparator.value, rule.reciprocal, float(rule.phase_scale))


@helper
def _multiply(left: ndarray, right: ndarray, scale: float32, out: ndarray) -> None:
    for k in range(len(out)):
        out[k] = scale * left[k] * right[k]


@helper
def _multiply_complex(left: ndarray, right: ndarray, right_sign: float32, out_sign: float32, out: ndarray) -> None:
    """A sign of -1 conjugates the right factor or the result."""
    half = len(out) // 2
    left_imaginary, right_imaginary, out_imaginary = left[half:], right[half:], out[half:]
    for k in range(half):
        a, b, c, d = left[k], left_imaginary[k], right[k], right_sign * right_imaginary[k]
        out[k] = a * c - b * d
        out_imaginary[k] = out_sign * (a * d + b * c)


@helper
def _crossed_halves(width: int, part: int, reverse: bool) -> tuple[slice, slice, slice]:
    """Which half of the entity and of the relation make up one half of a crossed query, and that half."""
    half = width // 2
    same, other = slice(part * half, (part + 1) * half), slice((1 - part) * half, (2 - part) * half)
    return other, same if reverse else other, same


@kernel
def _combine(form: int, entity: ndarray, relation: ndarray, reverse: bool, out: ndarray) -> None:
    """The query for a tail, or for a head if `reverse`."""
    sign = -_ONE if reverse else _ONE
    if form == _SUM:
        for k in range(len(out)):
            out[k] = entity[k] + sign * relation[k]
    elif form == _PRODUCT:
        _multiply(entity, relation, _ONE, out)
    elif form == _CROSSED:
        for part in range(2):
            of_entity, of_relation, of_query = _crossed_halves(len(out), part, reverse)
            _multiply(entity[of_entity], relation[of_relation], float32(0.5), out[of_query])
    else:
        _multiply_complex(entity, relation, sign, _ONE, out)


@kernel
def _combine_backward(
    form: int, entity: ndarray, relation: ndarray, reverse: bool, grad: ndarray, d_entity: ndarray, d_relation: ndarray
) -> None:
    sign = -_ONE if reverse else _ONE
    if form == _SUM:
        for k in range(len(grad)):
            d_entity[k], d_relation[k] = grad[k], sign * grad[k]
    elif form == _PRODUCT:
        _multiply(grad, relation, _ONE, d_entity)
        _multiply(grad, entity, _ONE, d_relation)
    elif form == _CROSSED:
        for part in range(2):
            of_entity, of_relation, of_query = _crossed_halves(len(grad), part, reverse)
            _multiply(grad[of_query], relation[of_relation], float32(0.5), d_entity[of_entity])
            _multiply(grad[of_query], entity[of_entity], float32(0.5), d_relation[of_relation])
    else:
        _multiply_complex(grad, relation, -sign, _ONE, d_entity)
        _multiply_complex(grad, entity, -_ONE, sign, d_relation)


@helper
def _cosine_and_sine(angle: float32) -> tuple[float32, float32]:
    """To rounding. The C library's are calls, which stop a loop from vectorising."""
    quarters = np.floor(angle * float32(2 / np.pi) + float32(0.5))
    x = float32(np.float64(angle) - np.float64(quarters) * (np.pi / 2))
    s = x * x
    sine = x + x * s * (float32(-1 / 6) + s * (float32(1 / 120) + s * (float32(-1 / 5040) + s * float32(1 / 362880))))
    cosine = _ONE + s * (float32(-1 / 2) + s * (float32(1 / 24) + s * (float32(-1 / 720) + s * float32(1 / 40320))))
    if int32(quarters) & int32(1):
        cosine, sine = -sine, cosine
    return (-cosine, -sine) if int32(quarters) & int32(2) else (cosine, sine)


@viewer
def _take_example(
    rule: Rule, entities: Trace, relations: Trace, example: int, batch: int, scratch: ndarray
) -> tuple[ndarray, ndarray, ndarray]:
    """The rows of the anchor, the answer and the relation. Phases become [cosines, sines]."""
    anchor = row_of_use(entities, example, scratch[_ANCHOR])
    answer = row_of_use(entities, batch + example, scratch[_ANSWER])
    if rule.form != _ROTATION:
        return anchor, answer, row_of_use(relations, example, scratch[_RELATION])
    width, scale = relations.source.shape[1], float32(rule.phase_scale)
    phases = row_of_use(relations, example, scratch[_PHASES, :width])
    cosines, sines = scratch[_RELATION, :width], scratch[_RELATION, width:]
    for k in range(width):
        cosines[k], sines[k] = _cosine_and_sine(phases[k] * scale)
    return anchor, answer, scratch[_RELATION]


@kernel
def forward(
    rule: Rule,
    entities: Trace,
    relations: Trace,
    head_side: ndarray,
    scratch: ndarray,
    first: int,
    queries: ndarray,
    answer_scores: ndarray,
    relation_queries: ndarray,
) -> None:
    """The last three are the values of `Queries`. `relation_queries` has no rows without relation prediction."""
    (form, comparator, reciprocal, _), batch = rule, len(head_side)
    for row, (chunk, i) in enumerate(np.ndindex(answer_scores.shape)):
        reverse = head_side[first + row] and not reciprocal
        anchor, answer, relation = _take_example(rule, entities, relations, first + row, batch, scratch)
        _combine(form, anchor, relation, reverse, queries[chunk, i])
        answer_scores[chunk, i] = pair(comparator, queries[chunk, i], answer)
        if relation_queries.size:
            # In each form, a relation query is the head query with the head in the relation's place.
            head, tail = (answer, anchor) if reverse else (anchor, answer)
            _combine(form, tail, head, _YES, relation_queries[chunk, i])


@kernel
def backward(
    rule: Rule,
    entities: Trace,
    relations: Trace,
    head_side: ndarray,
    scratch: ndarray,
    first: int,
    d_queries: ndarray,
    d_answer_scores: ndarray,
    d_relation_queries: ndarray,
) -> float:
    """Gives the penalty."""
    (form, comparator, reciprocal, phase_scale), query = rule, scratch[_QUERY]
    d_anchor, d_answer, d_relation = scratch[_D_ANCHOR], scratch[_D_ANSWER], scratch[_D_RELATION]
    penalty, batch, width = 0.0, len(head_side), relations.source.shape[1]
    for row, (chunk, i) in enumerate(np.ndindex(d_answer_scores.shape)):
        example, d_query = first + row, d_queries[chunk, i]
        reverse = head_side[example] and not reciprocal
        anchor, answer, relation = _take_example(rule, entities, relations, example, batch, scratch)
        _combine(form, anchor, relation, reverse, query)
        pair_backward(comparator, query, answer, d_answer_scores[chunk, i], d_query, d_answer)
        _combine_backward(form, anchor, relation, reverse, d_query, d_anchor, d_relation)
        if d_relation_queries.size:
            head, tail = (answer, anchor) if reverse else (anchor, answer)
            grad, d_head, d_tail = d_relation_queries[chunk, i], scratch[_D_HEAD], scratch[_D_TAIL]
            _combine_backward(form, tail, head, _YES, grad, d_tail, d_head)
            add_row(d_tail if reverse else d_head, d_anchor)
            add_row(d_head if reverse else d_tail, d_answer)
        if form == _ROTATION:
            sines, d_sines = relation[width:], d_relation[width:]
            for k in range(width):
                d_relation[k] = float32(phase_scale) * (d_sines[k] * relation[k] - d_relation[k] * sines[k])
        penalty += give_use(entities, example, d_anchor, _YES)
        penalty += give_use(entities, batch + example, d_answer, _YES)
        penalty += give_use(relations, example, d_relation[:width], _YES)
    return penalty
