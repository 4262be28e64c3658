"""What ranks send each other, as JSON with arrays beside it. Reading it can build nothing but data."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kgtrain.config.schema import Config
from kgtrain.data.lookup import CandidateLists
from kgtrain.errors import RunError
from kgtrain.kg.known import KnownAnswers, Queries
from kgtrain.ranking.task import CandidateSet, ListedTask, RankingTask
from kgtrain.training.examples import Groups, InBatchCounts, Pools, Share, TrainingSet
from kgtrain.training.placement import Place, TablePlacement
from kgtrain.training.worker import Totals

_NUMBERS = {name: np.dtype(name) for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")}


class _Form(NamedTuple):
    """How the values of one type come apart, and are put together again."""

    parts: Callable[[Any], Sequence[Any]]
    build: Callable[..., Any]


_OF_TRAINING = Share, TrainingSet, Pools, Groups, InBatchCounts, TablePlacement
_OF_RANKING = RankingTask, Queries, CandidateSet, ListedTask, CandidateLists
# No other type can be sent, and so none can be built on receipt.
_FORMS: dict[type, _Form] = {
    list: _Form(tuple, lambda *items: list(items)),
    tuple: _Form(tuple, lambda *items: items),
    dict: _Form(lambda values: tuple(values.items()), lambda *items: dict(items)),
    range: _Form(lambda steps: (steps.start, steps.stop, steps.step), range),
    slice: _Form(lambda rows: (rows.start, rows.stop, rows.step), slice),
    type(Path()): _Form(lambda path: (str(path),), Path),
    torch.Tensor: _Form(lambda tensor: (tensor.numpy(),), torch.from_numpy),
    Config: _Form(lambda config: (config.model_dump(mode="json", exclude_unset=True),), Config.model_validate),
    Place: _Form(lambda place: (place.value,), Place),
    Totals: _Form(astuple, Totals),
    KnownAnswers: _Form(lambda known: tuple(vars(known).values()), KnownAnswers),
    RunError: _Form(lambda error: error.args, RunError),
    **{record: _Form(tuple, record) for record in (*_OF_TRAINING, *_OF_RANKING)},
}
_BUILDERS = {kind.__name__: form.build for kind, form in _FORMS.items()}


def encode(value: Any) -> list[np.ndarray]:
    """Flat arrays of bytes: the JSON, and then each array in the value. A contiguous one is not copied."""
    arrays = []

    def described(part: Any) -> Any:
        if isinstance(part, np.generic):
            return part.item()
        if part is None or isinstance(part, bool | int | float | str):
            return part
        if isinstance(part, np.ndarray) and part.dtype in _NUMBERS.values():
            arrays.append(np.ascontiguousarray(part).reshape(-1).view(np.uint8))
            return ["array", part.dtype.name, part.shape]
        if type(part) not in _FORMS:
            raise TypeError(f"ranks cannot send each other this {type(part).__name__}")
        return [type(part).__name__, *map(described, _FORMS[type(part)].parts(part))]

    text = json.dumps(described(value))
    return [np.frombuffer(bytearray(text.encode()), np.uint8), *arrays]


def decode(parts: Sequence[np.ndarray]) -> Any:
    """The reverse of `encode`. The value's arrays share their memory with the parts."""
    arrays: Iterator[np.ndarray] = iter(parts[1:])

    def built(description: Any) -> Any:
        if not isinstance(description, list):
            return description
        kind, *fields = description
        if kind == "array":
            return next(arrays).view(_NUMBERS[fields[0]]).reshape(fields[1])
        return _BUILDERS[kind](*[built(field) for field in fields])

    try:
        return built(json.loads(parts[0].tobytes()))
    except (LookupError, TypeError, ValueError, StopIteration, RecursionError) as error:
        raise RunError(
            f"another rank sent a message that cannot be read ({error!r:.100}). "
            "Start the same version of kgtrain on every machine."
        ) from None
