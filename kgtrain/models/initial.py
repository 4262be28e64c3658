"""The values that tables start from. A row's depend on the seed and its id alone, wherever the table lives."""

import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from kgtrain.models.tables import TableSpec

_BLOCK_FLOATS = 2**18


def initial_blocks(table: TableSpec, rows: int, seed: int) -> Iterator[Tensor]:
    """Consecutive (n, width) blocks of a table's first values."""
    size = max(1, _BLOCK_FLOATS // table.width)
    # torch's generator keeps 32 bits of a seed, so the seed and the name are hashed down to that.
    stream = int(np.random.SeedSequence([seed, zlib.crc32(table.name.encode())]).generate_state(1)[0])
    generator = torch.Generator().manual_seed(stream)
    for start in range(0, rows, size):
        # Always a whole block, since torch draws the last values of a tensor in another way.
        block = torch.empty(size, table.width)
        table.initialise(block, generator)
        yield block[: rows - start]
