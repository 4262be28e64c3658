"""Teaching a combiner about cold entities, with copies of its examples in which some entities have lost their triples.

Real cold candidates help only after a split by time. A random split never makes one an answer, and in a published split
one is there only because it is an answer. In the copies, being cold says nothing about being the answer.
"""

import numpy as np

from kgtrain.evidence.columns import COLUMN, make_cold
from kgtrain.evidence.combiner import CombinerExamples

# The shares of the examples that get a copy with a cold anchor, and one with cold candidates.
_WITH_COLD_ANCHORS, _WITH_COLD_CANDIDATES = 0.5, 0.25
_COLD_SHARE = 0.2
_MOST_COPIES = 6000


def with_cold_copies(examples: CombinerExamples) -> CombinerExamples:
    generator, count = np.random.default_rng(0), len(examples.queries)
    shares = _WITH_COLD_ANCHORS, _WITH_COLD_CANDIDATES
    chosen = [generator.permutation(count)[: round(share * min(count, _MOST_COPIES / sum(shares)))] for share in shares]
    copied, has_cold_anchor = np.concatenate(chosen), np.repeat([True, False], list(map(len, chosen)))
    features, competes = examples.features[examples.queries[copied]], examples.competes[copied]
    is_cold = (generator.random(competes.shape) < _COLD_SHARE) & ~has_cold_anchor[:, None]
    # Where either end is cold, only the features would have found the candidate.
    competes &= (features[..., COLUMN["features: suggested"]] > 0) | ~(is_cold | has_cold_anchor[:, None])
    make_cold(features, examples.competes[copied], has_cold_anchor, is_cold)
    is_listed = competes[np.arange(len(copied)), examples.places[copied]]
    copied = copied[is_listed]
    return CombinerExamples(
        np.concatenate([examples.features, features[is_listed]]),
        np.append(examples.steps, examples.steps[examples.queries[copied]]),
        np.append(examples.queries, len(examples.steps) + np.arange(len(copied))),
        np.append(examples.places, examples.places[copied]),
        np.concatenate([examples.competes, competes[is_listed]]),
        np.append(examples.folds, examples.folds[copied]),
    )
