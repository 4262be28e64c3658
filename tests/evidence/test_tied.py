"""A re-ranker learns nothing from what a split of kgtrain's keeps from being an answer."""

from itertools import pairwise

import numpy as np
import pytest
from support import train, workplace_triples, write_tsv

import kgtrain
from kgtrain.evidence.tied import at_vectors_places
from kgtrain.runs.folder import RunFolder


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_tied_candidates_keep_their_places_and_the_others_their_order(share):
    generator = np.random.default_rng(0)
    scores, is_filled = generator.normal(size=(50, 9)), generator.random((50, 9)) < 0.8
    ranks, is_tied = generator.random((50, 9)), is_filled & (generator.random((50, 9)) < share)
    for row, placed in enumerate(at_vectors_places(scores, ranks, is_tied, is_filled)):
        by_vectors = sorted(np.flatnonzero(is_filled[row]), key=ranks[row].__getitem__)
        others = sorted((each for each in by_vectors if not is_tied[row, each]), key=scores[row].__getitem__)
        expected = [each if is_tied[row, each] else others.pop() for each in by_vectors]
        assert sorted(by_vectors, key=lambda each: -placed[each]) == expected
        assert len(set(placed[by_vectors])) == len(by_vectors)


@pytest.mark.parametrize("how", ["twins", "pairs", "pairs in files"])
def test_a_missing_twin_comes_first_and_any_other_linked_pair_where_the_vectors_put_it(cli, how):
    triples = workplace_triples()
    homes = [triple for triple in triples if triple[1] == "lives in"]
    # Under twins nearly all homes have a copy. Under pairs only some do, and as many others link the same kinds.
    copies = homes[20:] if how == "twins" else homes[20:80]
    copies += [] if how == "twins" else [(a[0], "", b[2]) for a, b in pairwise(homes[80:])]
    data = write_tsv("all.tsv", [*triples, *((head, "votes in", tail) for head, _, tail in copies)])
    shares = "data.valid_share=0.25", *(["data.split_pairs=true"] * (how != "twins"))
    if how == "pairs in files":
        cli("split", data, "--out", data := "files", *shares)
    train(data, "run", "train.steps=30", *(() if how == "pairs in files" else shares))
    assert cli("rerank", "run", "rerank.effort=0.1", "--json").json["used"]
    graph, model = RunFolder.open("run").graph(), kgtrain.load("run", "cpu")
    trained = set(zip(*(names.to_pylist() for names in graph.names_of(graph.train)), strict=True))
    asked = [(head, tail) for head, _, tail in set(homes[:20]) & trained]
    assert len(asked) > 5
    for head, tail in asked:
        lists = [model.predict(head, "votes in", top=20, rerank=rerank)["tail"] for rerank in (True, False)]
        reranked, by_vectors = ([*each.to_pylist(), tail].index(tail) for each in lists)
        assert reranked == (0 if how == "twins" else by_vectors)
