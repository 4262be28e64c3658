"""numba kernels that build (n, width) queries from entity and relation rows, and their backward passes."""

from numpy import float32, ndarray

from kgtrain.jit import helper, kernel
from kgtrain.kernels.types import QueryForm


@helper
def _sign(reverse: bool) -> float32:
    return float32(-1) if reverse else float32(1)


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


@kernel
def _sum(entities: ndarray, relations: ndarray, reverse: ndarray, out: ndarray) -> None:
    for i in range(len(out)):
        entity, relation, query, sign = entities[i], relations[i], out[i], _sign(reverse[i])
        for k in range(len(query)):
            query[k] = entity[k] + sign * relation[k]


@kernel
def _sum_backward(
    entities: ndarray, relations: ndarray, reverse: ndarray, grads: ndarray, d_entities: ndarray, d_relations: ndarray
) -> None:
    for i in range(len(grads)):
        grad, d_entity, d_relation, sign = grads[i], d_entities[i], d_relations[i], _sign(reverse[i])
        for k in range(len(grad)):
            d_entity[k] = grad[k]
            d_relation[k] = sign * grad[k]


@kernel
def _product(entities: ndarray, relations: ndarray, reverse: ndarray, out: ndarray) -> None:
    for i in range(len(out)):
        _multiply(entities[i], relations[i], float32(1), out[i])


@kernel
def _product_backward(
    entities: ndarray, relations: ndarray, reverse: ndarray, grads: ndarray, d_entities: ndarray, d_relations: ndarray
) -> None:
    for i in range(len(grads)):
        _multiply(grads[i], relations[i], float32(1), d_entities[i])
        _multiply(grads[i], entities[i], float32(1), d_relations[i])


@kernel
def _complex(entities: ndarray, relations: ndarray, reverse: ndarray, out: ndarray) -> None:
    for i in range(len(out)):
        _multiply_complex(entities[i], relations[i], _sign(reverse[i]), float32(1), out[i])


@kernel
def _complex_backward(
    entities: ndarray, relations: ndarray, reverse: ndarray, grads: ndarray, d_entities: ndarray, d_relations: ndarray
) -> None:
    for i in range(len(grads)):
        sign = _sign(reverse[i])
        _multiply_complex(grads[i], relations[i], -sign, float32(1), d_entities[i])
        _multiply_complex(grads[i], entities[i], float32(-1), sign, d_relations[i])


@helper
def _crossed_halves(width: int, part: int, reverse: bool) -> tuple[slice, slice, slice]:
    """Which half of the entity and of the relation make up one half of a crossed query, and that half."""
    half = width // 2
    own, other = slice(part * half, (part + 1) * half), slice((1 - part) * half, (2 - part) * half)
    return other, own if reverse else other, own


@kernel
def _crossed(entities: ndarray, relations: ndarray, reverse: ndarray, out: ndarray) -> None:
    for i in range(len(out)):
        for part in range(2):
            entity, relation, query = _crossed_halves(out.shape[1], part, reverse[i])
            _multiply(entities[i][entity], relations[i][relation], float32(0.5), out[i][query])


@kernel
def _crossed_backward(
    entities: ndarray, relations: ndarray, reverse: ndarray, grads: ndarray, d_entities: ndarray, d_relations: ndarray
) -> None:
    for i in range(len(grads)):
        for part in range(2):
            entity, relation, query = _crossed_halves(grads.shape[1], part, reverse[i])
            _multiply(grads[i][query], relations[i][relation], float32(0.5), d_entities[i][entity])
            _multiply(grads[i][query], entities[i][entity], float32(0.5), d_relations[i][relation])


FORWARD_AND_BACKWARD = {
    QueryForm.SUM: (_sum, _sum_backward),
    QueryForm.PRODUCT: (_product, _product_backward),
    QueryForm.COMPLEX_PRODUCT: (_complex, _complex_backward),
    QueryForm.CROSSED_PRODUCT: (_crossed, _crossed_backward),
}
