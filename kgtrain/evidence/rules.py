"""Rules: sequences of steps that tend to lead from a query's anchor to its answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import ndarray

from kgtrain.evidence.walking import Tree
from kgtrain.evidence.weighing import BANDS, PRIORS, WEIGHTS, Weights

# Smoothing: this many failed tries are added to each rule's count, so that a rule with few tries is not trusted.
_PSEUDO_COUNT = 5


@dataclass(frozen=True)
class Rules:
    """The rules that predict one step: a relation, asked from one side."""

    steps: ndarray  # (rules, longest) int32, padded with -1
    counts: ndarray  # (rules, BANDS, 2) tries and hits
    weights: Weights

    @classmethod
    def none(cls, longest: int) -> "Rules":
        return cls(np.empty((0, longest), np.int32), np.empty((0, BANDS, 2), np.int64), Weights.full(0, 0))

    def take(self, which: ndarray) -> "Rules":
        return Rules(self.steps[which], self.counts[which], self.weights._replace(rules=self.weights.rules[which]))

    @cached_property
    def tries(self) -> ndarray:
        """(rules,) pairs of an anchor that has some answer, and an entity that the rule reaches from it."""
        return self.counts[:, :, 0].sum(1)

    @cached_property
    def supports(self) -> ndarray:
        """(rules,) those of the tries that are training triples."""
        return self.counts[:, :, 1].sum(1)

    @cached_property
    def confidences(self) -> ndarray:
        return self.supports / (self.tries + _PSEUDO_COUNT)

    @cached_property
    def band_confidences(self) -> ndarray:
        """(rules, BANDS) A band with few tries has about the confidence of its whole rule."""
        return (self.counts[:, :, 1] + _PSEUDO_COUNT * self.confidences[:, None]) / (
            self.counts[:, :, 0] + _PSEUDO_COUNT
        )

    @cached_property
    def lengths(self) -> ndarray:
        return (self.steps >= 0).sum(1)

    @cached_property
    def tree(self) -> Tree:
        return Tree.of(self.steps)

    @cached_property
    def numbers(self) -> dict[bytes, int]:
        """Each rule's position, by the bytes of its steps."""
        return {steps.tobytes(): number for number, steps in enumerate(self.steps)}


def rules_as_arrays(by_step: Mapping[int, Rules], longest: int) -> dict[str, ndarray]:
    """All rules end to end, in the order of their steps."""
    steps = sorted(by_step)
    every = [Rules.none(longest), *(by_step[step] for step in steps)]
    return {
        "asked": np.array(steps, np.int64),
        "starts": np.cumsum([len(rules.steps) for rules in every]),
        "steps": np.concatenate([rules.steps for rules in every]),
        "counts": np.concatenate([rules.counts for rules in every]),
        "weights": np.concatenate([rules.weights.rules for rules in every]).reshape(-1, WEIGHTS),
        "priors": np.array([rules.weights.priors for rules in every[1:]], np.float32).reshape(-1, PRIORS),
    }


def rules_from_arrays(arrays: Mapping[str, ndarray]) -> dict[int, Rules]:
    parts = map(slice, arrays["starts"][:-1], arrays["starts"][1:])
    return {
        int(step): Rules(arrays["steps"][part], arrays["counts"][part], Weights(arrays["weights"][part], priors))
        for step, part, priors in zip(arrays["asked"], parts, arrays["priors"], strict=True)
    }
