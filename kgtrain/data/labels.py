"""Display labels for names that are codes."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.readers.lists import read_pairs
from kgtrain.data.readers.rows import names_array


class Labels:
    def __init__(self, path: Path) -> None:
        pairs = read_pairs(path, "label")
        self._names, self._labels = names_array(list(pairs)), names_array(list(pairs.values()))

    def added_to(self, table: pa.Table) -> pa.Table:
        """With a last column of labels for each column of names. A name without a label stands for itself."""
        for field in table.schema:
            if field.type == pa.large_string():
                labels = self._labels.take(pc.index_in(table[field.name], self._names))
                table = table.append_column(f"{field.name}_label", pc.coalesce(labels, table[field.name]))
        return table
