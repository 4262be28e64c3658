"""The weights that recent triples and side facts get, and what the defaults make of them."""

from dataclasses import replace

import numpy as np
import pytest
from support import settings, write_tsv

import kgtrain
from kgtrain.config.schema import Config
from kgtrain.kg.graph import KnowledgeGraph, names_array
from kgtrain.training.defaults import with_defaults
from kgtrain.training.emphasis import with_emphasis


def graph_of(triples, **fields):
    triples = np.array(triples, np.int32)
    names = names_array([str(number) for number in range(triples.max() + 1)])
    return KnowledgeGraph(names, names[:2], triples, **fields)


def test_weights_follow_their_definition():
    generator = np.random.default_rng(0)
    triples, own = generator.integers([6, 2, 9], size=(80, 3)), generator.random(80).astype(np.float32)
    times = np.where(generator.random(80) < 0.2, np.nan, generator.integers(12, size=80))

    def decayed(columns, half_life, floor):
        is_peer = (triples[:, None, columns] == triples[:, columns]).all(2) & ~np.isnan(times)
        sizes = is_peer.sum(1).clip(1)
        later = (is_peer * ((times > times[:, None]) + (times == times[:, None]) / 2)).sum(1) / sizes
        raw = floor + 0.5 ** (later / half_life)
        return np.where(np.isnan(times), 1, raw / (is_peer @ raw / sizes).clip(1e-9))

    recency = (decayed([0, 1], 0.15, 0.1) + decayed([1], 0.1, 0.03)) / 2
    config = Config(loss={"recency": 0.5, "side_weight": 0.25}, eval={"relations": ["1"]})
    weights = with_emphasis(graph_of(triples, times=times, weights=own), config).weights
    assert weights.dtype == np.float32
    np.testing.assert_allclose(weights, own * (1 + recency) / 2 * np.where(triples[:, 1] == 1, 1, 0.25), rtol=1e-5)


def test_side_facts_count_less_only_beside_a_dense_relation():
    generator = np.random.default_rng(0)
    dense = generator.integers([500, 1, 500], size=(20_000, 3))
    facts = np.column_stack([generator.integers(500, size=30_000), np.ones(30_000), 500 + np.arange(30_000)])
    graph, plain = graph_of(np.concatenate([dense, facts])), Config()
    asks_dense, asks_sparse = (with_defaults(Config(eval={"relations": [name]}), graph) for name in "01")
    alone, whole = with_defaults(plain, graph_of(dense)), with_defaults(plain, graph)
    assert (asks_dense.loss.side_weight, asks_dense.train.lr) == (0.1, alone.train.lr)
    assert asks_dense.penalty.weight == pytest.approx(alone.penalty.weight, abs=0.002)
    assert asks_sparse.updated({"eval.relations": []}).flat() == whole.flat()
    assert with_emphasis(graph, whole) is graph
    assert with_defaults(plain, replace(graph, times=np.arange(50_000.0))).loss.recency == 1


def test_a_model_follows_what_its_users_have_turned_to():
    """Each user takes items of one kind, and then as many of another."""
    generator, rows = np.random.default_rng(0), []
    for user in range(60):
        for start, kind in ((0, user % 4), (10, (user + 1 + user // 4 % 3) % 4)):
            items = generator.permutation(20)[:10]
            rows += [(f"u{user}", "takes", f"k{kind}-{item}", start + day) for day, item in enumerate(items)]
    data, mrr = write_tsv("taken.tsv", rows), {}
    for recency in (0, 1):
        config = kgtrain.load_config(None, settings("data.time=4", "train.steps=600", f"loss.recency={recency}"), data)
        mrr[recency] = kgtrain.train(config, f"run{recency}")["test"]["mrr"]
    assert mrr[1] > mrr[0] + 0.03
