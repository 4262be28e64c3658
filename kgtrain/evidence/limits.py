"""How far the search for rules goes. It follows from counts and never from a timing, so that it can be repeated."""

import math
from typing import NamedTuple

import numpy as np

from kgtrain.config.schema import RerankConfig
from kgtrain.kg.graph import KnowledgeGraph

# A time limit is turned into an effort at this fixed rate.
SECONDS_PER_EFFORT = 180
# Paths that are looked up or followed, over all relations.
_WORK_PER_EFFORT = 2.5e9
_PAIRS_PER_EFFORT = 30_000
# Paths grow with the mean degree to the power of their length. The longest have about this many from one entity.
_PATHS = 3000


class MiningLimits(NamedTuple):
    effort: float
    shortest: int
    longest: int
    fan_out: int  # the most paths that one rule follows from one entity
    rules: int  # the most for each relation and side

    @classmethod
    def of(cls, config: RerankConfig, graph: KnowledgeGraph) -> "MiningLimits":
        limit = config.time_limit_seconds
        effort = config.effort or (min(limit / SECONDS_PER_EFFORT, 100) if limit else 1.0)
        mean_degree = max(2.0, 2 * len(graph.train) / max(1, int(np.count_nonzero(graph.degrees))))
        longest = min(6, max(3, int(math.log(_PATHS * effort, mean_degree))))
        # With more steps to a path, there are more kinds of path that are worth following.
        rules = round(150 * (longest - 2) * effort**0.5)
        return cls(
            effort,
            config.shortest,
            config.longest or max(longest, config.shortest),
            config.fan_out or max(50, round(250 * effort**0.5)),
            config.rules or max(10, rules),
        )

    def budgets(self, graph: KnowledgeGraph) -> tuple[np.ndarray, np.ndarray]:
        """(relations,) each: the triples to find rules from, and the work to weigh them by, on each side."""
        shares = np.sqrt(graph.relation_counts)
        shares /= max(1, math.fsum(shares))
        triples = np.ceil(shares * _PAIRS_PER_EFFORT * self.effort).astype(int)
        return triples, shares * _WORK_PER_EFFORT * self.effort / 2
