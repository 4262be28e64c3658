"""How well probabilities tell true triples from false ones."""

from typing import Any

import numpy as np
from numpy import ndarray

_BINS = 10


def classification(probabilities: ndarray, is_true: ndarray, weights: ndarray | None = None) -> dict[str, Any]:
    """For (n,) triples, each of which stands for as many as its weight. One is accepted if more likely than not."""
    weights = np.ones(len(is_true)) if weights is None else weights
    is_accepted, trues, falses = probabilities >= 0.5, weights * is_true, weights * ~is_true
    true_total, false_total = trues.sum() or 1, falses.sum() or 1
    # From the highest probability down, how many true and false triples have each one.
    levels = np.unique(-probabilities, return_inverse=True)[1]
    hits, misses = np.bincount(levels, trues), np.bincount(levels, falses)
    bins = (probabilities * _BINS).astype(int).clip(max=_BINS - 1)
    counts, claimed, found = (np.bincount(bins, each) for each in (weights, weights * probabilities, trues))
    return {
        "accuracy": float(np.average(is_accepted == is_true, weights=weights)),
        "f1": float(2 * (trues @ is_accepted) / (weights @ is_accepted + true_total)),
        "auroc": float(misses @ (hits.cumsum() - hits / 2) / (true_total * false_total)),
        "average_precision": float(hits @ (hits.cumsum() / (hits + misses).cumsum()) / true_total),
        "brier": float(np.average(np.square(probabilities - is_true), weights=weights)),
        "calibration_error": float(np.abs(claimed - found).sum() / weights.sum()),
        "reliability": [
            {"probability": float(total / count), "true": float(true / count), "triples": round(count)}
            for count, total, true in zip(counts, claimed, found, strict=True)
            if count
        ],
    }
