"""Held-out triples that training gives away."""

import numpy as np

from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.graph import HEAD, TAIL, KnowledgeGraph

# From this share on, the metrics say more about the leak than about the model.
_HEAVY_SHARE = 0.2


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


def leak_warnings(split: str, size: int, leaks: dict[str, int]) -> list[str]:
    warnings = [f"{leaks['copies']:,} {split} triples are also in train."] if leaks["copies"] else []
    if leaks["reversed_pairs"] >= _HEAVY_SHARE * size:
        warnings.append(
            f"{leaks['reversed_pairs']:,} of the {size:,} {split} triples are in train with head and tail reversed, "
            f"{leaks['reverses']:,} of them under the same relation, so the metrics may be too high. "
            "Split with data.split_pairs=true, or `kgtrain split --pairs`, to prevent that."
        )
    return warnings
