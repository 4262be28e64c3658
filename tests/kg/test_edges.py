"""Adjacency lists against lists that are built one edge at a time."""

from itertools import pairwise

import numpy as np
import pytest

from kgtrain.kg.edges import EdgeLists


@pytest.mark.parametrize("count", [0, 1, 60])
@pytest.mark.parametrize("option", [None, "order", "values"])
def test_each_edge_is_listed_under_its_entity(count, option):
    generator = np.random.default_rng(count)
    triples = generator.integers(1, 8, size=(count, 3), dtype=np.int32)  # Entities 0 and 8 have no edge.
    options = {option: generator.permutation(2 * count)} if option else {}
    ends = [entity for head, _, tail in triples for entity in (head, tail)]
    expected = [[] for _ in range(9)]
    for edge in options.get("order", range(2 * count)):
        expected[ends[edge]].append(options["values"][edge] if option == "values" else edge)
    starts, edges = EdgeLists.of(triples, 9, **options)
    assert [edges[start:stop].tolist() for start, stop in pairwise(starts)] == expected
