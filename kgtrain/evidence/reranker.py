"""The re-ranker: what is stored of it, and how it gives each query a shortlist."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from kgtrain.evidence.adjacency import steps_of
from kgtrain.evidence.candidates import CandidateFinder, Candidates
from kgtrain.evidence.columns import COLUMN, OF_THE_GRAPH
from kgtrain.evidence.combiner import FOLDS, Combiner
from kgtrain.evidence.feature_network import FeatureNetwork, Keys
from kgtrain.evidence.limits import MiningLimits
from kgtrain.evidence.rules import Rules, rules_as_arrays, rules_from_arrays
from kgtrain.evidence.tied import FREE, IMPLIED, at_vectors_places
from kgtrain.kg.graph import HEAD, TAIL, KnowledgeGraph, Ties
from kgtrain.kg.known import Queries
from kgtrain.ranking.reranking import Shortlists
from kgtrain.ranking.scorer import Scorer
from kgtrain.tables.store import row_blocks

_QUERIES_AT_ONCE = 32
# Scores are rounded, so that one does not depend on which other queries were asked with it.
_DIGITS = 6
_MASKED_SCORE = -1e9


class FittedReranker(NamedTuple):
    """What a run stores of its re-ranker."""

    limits: MiningLimits
    rules: dict[int, Rules]  # by step
    combiner: Combiner | None  # None if it did not beat the vectors
    summary: dict[str, Any]  # of its fitting; without timings, so that the same fit gives the same file
    fitted_on: ndarray | None = None  # for a borrowed combiner, the (n, 3) hashes of the triples that it has learned
    # Where the combiner uses the entities' features:
    network: FeatureNetwork | None = None
    keys: Keys | None = None

    @property
    def ties(self) -> Ties | None:
        """Of the split that the combiner was fitted on."""
        return self.summary.get("split_ties")

    def as_arrays(self) -> dict[str, ndarray]:
        description = json.dumps({"scope": self.limits._asdict(), "summary": self.summary})
        rules = rules_as_arrays(self.rules, self.limits.longest)
        weights, layers = (each._asdict() if each else {} for each in (self.combiner, self.network))
        return {
            "description": np.frombuffer(description.encode(), np.uint8),
            **{f"rules.{name}": array for name, array in rules.items()},
            **{f"combiner.{name}": tensor.numpy() for name, tensor in weights.items()},
            **{f"network.{name}": tensor.numpy() for name, tensor in layers.items()},
            **({"mapped.keys": self.keys.values, "key_scales": self.keys.scales} if self.keys else {}),
            **({} if self.fitted_on is None else {"fitted_on": self.fitted_on}),
        }

    def as_json(self) -> dict[str, Any]:
        return {"used": self.combiner is not None, "settings": self.limits._asdict(), **self.summary}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ndarray]) -> "FittedReranker":
        def part(prefix: str) -> dict[str, ndarray]:
            return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}

        def tensors(prefix: str) -> dict[str, torch.Tensor]:
            return {name: torch.from_numpy(array) for name, array in part(prefix).items()}

        description, weights, layers = (
            json.loads(arrays["description"].tobytes()),
            tensors("combiner."),
            tensors("network."),
        )
        return cls(
            MiningLimits(**description["scope"]),
            rules_from_arrays(part("rules.")),
            Combiner(**weights) if weights else None,
            description["summary"],
            arrays.get("fitted_on"),
            FeatureNetwork(**layers) if layers else None,
            Keys(arrays["mapped.keys"], arrays["key_scales"]) if layers else None,
        )


def folds_of(graph: KnowledgeGraph, triples: ndarray) -> ndarray:
    """(n,) All triples between two entities are in one fold. It follows their names, so other runs agree on it."""
    pairs = zip(*(graph.entities.take(triples[:, end]).to_pylist() for end in (HEAD, TAIL)), strict=True)
    return np.array([zlib.crc32("\t".join(sorted(pair)).encode()) % FOLDS for pair in pairs], np.int64)


def member_scores(combiner: Combiner, candidates: Candidates, steps: ndarray) -> ndarray:
    """(n, C, members) in the precision of the combiner's weights."""
    parts = [
        combiner.scores(torch.from_numpy(candidates.features[part]), torch.from_numpy(steps[part]))
        for part in row_blocks(len(steps), 1, _QUERIES_AT_ONCE)
    ]
    return torch.cat(parts).numpy()


def shortlists_of(candidates: Candidates, rows: ndarray, scores: ndarray) -> Shortlists:
    """From (n,) rows of the candidates and their (n, C) scores, which become log-probabilities."""
    entities = candidates.entities[rows]
    is_filled = entities >= 0
    ties, places = candidates.ties[rows], candidates.features[rows, :, COLUMN["vectors: rank"]].astype(np.float32)
    scores = at_vectors_places(scores, places - entities.shape[1] * (ties == IMPLIED), ties != FREE, is_filled)
    scores = torch.from_numpy(np.where(is_filled, scores, _MASKED_SCORE)).double().log_softmax(1).numpy()
    rounded = scores[is_filled].round(_DIGITS) + 0.0  # The sum turns -0 into 0.
    return Shortlists.of(np.nonzero(is_filled)[0], entities[is_filled], rounded)


class Shortlister:
    """Finds each query's candidates, and scores them with the combiner, which has a member for each fold."""

    def __init__(self, scorer: Scorer, finder: CandidateFinder, combiner: Combiner) -> None:
        self._scorer, self._finder = scorer, finder
        self._combiner = Combiner(*(weights.double() for weights in combiner))
        self.uses_features = finder.by_features is not None
        # The ascending ids of the entities that it knows by their features alone.
        self.described = finder.by_features.only_described if finder.by_features else np.empty(0, np.int64)

    def __call__(self, queries: Queries, answers: ndarray | None) -> Shortlists:
        """By the mean of the members. With (n,) answers, each by the member that was fitted without that triple."""
        distinct, positions = queries.distinct()
        candidates = self._finder.find(self._scorer, distinct)
        scores = member_scores(self._combiner, candidates, steps_of(distinct))
        if answers is None:
            return shortlists_of(candidates, positions, scores.mean(2)[positions])
        folds = folds_of(self._finder.graph, queries.triples(answers))
        return shortlists_of(candidates, positions, scores[positions, :, folds])

    def ranks_with_and_without_features(self, query: Queries, answer: int, others: ndarray) -> tuple[int, int] | None:
        """The answer's place in a query's shortlist, less the `others`, and that if all features were alike.

        None if it is not on the list.
        """
        candidates = self._finder.find(self._scorer, query)
        entities, features = candidates.entities[0], candidates.features.copy()
        if answer not in entities:
            return None
        place, is_filled = int(np.argmax(entities == answer)), entities >= 0
        of_features = slice(len(OF_THE_GRAPH), COLUMN["the anchor is cold"])
        features[0, :, of_features] = features[0, is_filled, of_features].astype(np.float32).mean(0)
        each = (
            member_scores(self._combiner, candidates._replace(features=one), steps_of(query))
            for one in (candidates.features, features)
        )
        competes = is_filled & ~np.isin(entities, others)
        first, second = (
            1 + int((scores[competes] > scores[place]).sum()) for scores in (one[0].mean(1) for one in each)
        )
        return first, second
