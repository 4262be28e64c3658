"""Translating ids between two graphs, against the names behind them."""

import numpy as np

from kgtrain.kg.alignment import Alignment
from kgtrain.kg.graph import KnowledgeGraph, names_array, no_triples


def test_ids_are_translated_by_name():
    source = KnowledgeGraph(names_array(["a", "b", "c"]), names_array(["p", "q", "r"]), no_triples())
    target = KnowledgeGraph(names_array(["c", "x", "a"]), names_array(["r", "p"]), no_triples())
    alignment = Alignment.between(source, target)
    assert alignment.translate(np.array([[0, 0, 2], [1, 2, 0], [2, 1, 2]])).tolist() == [
        [2, 1, 0],
        [-1, 0, 2],
        [0, -1, 0],
    ]
    assert alignment.directed_relations.tolist() == [2, 3, -1, -1, 0, 1]
