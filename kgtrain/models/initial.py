"""The values that tables start from. A row's depend on the seed and its id alone, wherever the table lives."""

import math
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from kgtrain.models.base import Model

_BLOCK_FLOATS = 2**18


def initial_blocks(model: Model, table: str, shape: tuple[int, int], seed: int) -> Iterator[Tensor]:
    """Consecutive (n, width) blocks of a table's first values."""
    rows, width = shape
    size = max(1, _BLOCK_FLOATS // width)
    # torch's generator keeps 32 bits of a seed, so the seed and the name are hashed down to that.
    stream = int(np.random.SeedSequence([seed, zlib.crc32(table.encode())]).generate_state(1)[0])
    generator = torch.Generator().manual_seed(stream)
    config = model.config
    for start in range(0, rows, size):
        # Always a whole block, since torch draws the last values of a tensor in another way.
        block = torch.empty(size, width)
        if model.encoder and (parameter := model.encoder.parameters().get(table)):
            block.normal_(generator=generator).mul_(parameter.deviation).add_(parameter.mean)
        elif table == "projection":
            block[:] = model.initial_projection()
        elif table == "relation" and model.has_phase_relations:
            block.uniform_(-math.pi / config.phase_scale, math.pi / config.phase_scale, generator=generator)
        elif config.init_distribution == "uniform":
            block.uniform_(-1, 1, generator=generator).mul_(config.init)
        else:
            block.normal_(generator=generator).mul_(config.init)
        yield block[: rows - start]
