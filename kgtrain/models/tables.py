"""What a model says about each of its tables. Training, saving and exporting loop over these, and know none by name."""

import zlib
from collections.abc import Callable, Iterator
from enum import Enum
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

ENTITY = "entity"
_BLOCK_FLOATS = 2**18
# Fills an (n, width) block of rows with their first values.
Initialiser = Callable[[Tensor, Generator], object]


class Index(Enum):
    """What a table has a row for."""

    ENTITY = 0
    RELATION = 1
    DIRECTED_RELATION = 2  # Relation r has rows 2r and 2r + 1.
    NOTHING = 3  # It has a fixed number of rows, and every step uses all of them.


class TableSpec(NamedTuple):
    name: str  # of its files in a run folder
    indexed_by: Index
    width: int
    initialise: Initialiser
    fixed_rows: int = 0  # with `Index.NOTHING`
    lr_share: float = 1.0  # of `train.lr`
    is_per_coordinate: bool = False  # Its accumulators are as wide as its rows.
    is_per_chunk: bool = False  # A chunk has one relation, whose row is looked up once.
    is_penalised: bool = False
    exported_as: str | None = None
    export_scale: float = 1.0

    @property
    def is_of_relations(self) -> bool:
        return self.indexed_by in (Index.RELATION, Index.DIRECTED_RELATION)

    def shape(self, entities: int, relations: int) -> tuple[int, int]:
        rows = {Index.ENTITY: entities, Index.RELATION: relations, Index.DIRECTED_RELATION: 2 * relations}
        return rows.get(self.indexed_by, self.fixed_rows), self.width

    def initial_blocks(self, rows: int, seed: int) -> Iterator[Tensor]:
        """Consecutive (n, width) blocks of first values. A row's depend only on the seed and its id."""
        size = max(1, _BLOCK_FLOATS // self.width)
        # torch's generator keeps 32 bits of a seed, so the seed and the name are hashed down to that.
        stream = int(np.random.SeedSequence([seed, zlib.crc32(self.name.encode())]).generate_state(1)[0])
        generator = Generator().manual_seed(stream)
        for start in range(0, rows, size):
            # Always a whole block, since torch draws the last values of a tensor in another way.
            self.initialise(block := torch.empty(size, self.width), generator)
            yield block[: rows - start]


def normal(deviation: float, mean: float = 0.0) -> Initialiser:
    return lambda block, generator: block.normal_(generator=generator).mul_(deviation).add_(mean)
