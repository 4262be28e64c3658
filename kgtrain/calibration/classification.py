"""How well probabilities tell true triples from false ones."""

from typing import Any

import numpy as np
from numpy import ndarray

_BINS = 10


def classification(probabilities: ndarray, is_true: ndarray) -> dict[str, Any]:
    """For (n,) triples, of which some are true and some are false. One is accepted if it is more likely than not."""
    is_accepted, trues = probabilities >= 0.5, is_true.sum()
    # From the highest probability down, how many true and false triples have each one.
    levels = np.unique(-probabilities, return_inverse=True)[1]
    hits, misses = np.bincount(levels, is_true), np.bincount(levels, ~is_true)
    bins = (probabilities * _BINS).astype(int).clip(max=_BINS - 1)
    counts, claimed, found = (np.bincount(bins, weights) for weights in (None, probabilities, is_true))
    return {
        "accuracy": float(np.mean(is_accepted == is_true)),
        "f1": float(2 * (is_accepted & is_true).sum() / (is_accepted.sum() + trues)),
        "auroc": float(misses @ (hits.cumsum() - hits / 2) / (trues * misses.sum())),
        "average_precision": float(hits @ (hits.cumsum() / (hits + misses).cumsum()) / trues),
        "brier": float(np.mean(np.square(probabilities - is_true))),
        "calibration_error": float(np.abs(claimed - found).sum() / len(is_true)),
        "reliability": [
            {"probability": float(total / count), "true": float(true / count), "triples": int(count)}
            for count, total, true in zip(counts, claimed, found, strict=True)
            if count
        ],
    }
