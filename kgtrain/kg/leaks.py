"""Counting the held-out triples whose entities training links already, for `inspect` and `split` to show."""

import numpy as np

from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import HEAD, TAIL, KnowledgeGraph


def count_leaks(triples: np.ndarray, train: np.ndarray) -> dict[str, int]:
    """Held-out triples that training holds: as they are, turned round, or turned round under any relation."""
    others = triples[triples[:, HEAD] != triples[:, TAIL]]
    return {
        "copies": int(occur_in(triples, train).sum()),
        "reverses": int(occur_in(others[:, ::-1], train).sum()),
        "reversed_pairs": int(occur_in(others[:, ::-2], train[:, ::2]).sum()),
    }


def held_out_leaks(graph: KnowledgeGraph) -> dict[str, dict[str, int]]:
    """For each held-out split that has triples."""
    held_out = {"valid": graph.valid, "test": graph.test}
    return {split: count_leaks(triples, graph.train) for split, triples in held_out.items() if len(triples)}
