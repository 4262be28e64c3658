"""Finding the ids of names."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def find_ids(wanted: pa.LargeStringArray, names: pa.LargeStringArray) -> np.ndarray:
    """(n,) the position of each wanted name in the distinct `names`, or -1."""
    if 8 * len(wanted) > len(names):
        return pc.index_in(wanted, names).fill_null(-1).to_numpy().astype(np.int64)
    # The hash table is built over the few, and the many only pass by it.
    present = pc.indices_nonzero(pc.is_in(names, wanted)).cast(pa.int64())
    return present.take(pc.index_in(wanted, names.take(present))).fill_null(-1).to_numpy().copy()
