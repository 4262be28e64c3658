"""Every model is ranked as the slow evaluator ranks it."""

import numpy as np
import pytest
import torch
from oracles import SlowModel
from support import MODEL_NAMES, planted_triples, train, write_splits

import kgtrain
from kgtrain.kernels import select_kernels
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.scorer import BlockSizes, Scorer
from kgtrain.runs.folder import RunFolder
from kgtrain.training.recipe import build_model


def ranks_of(run, tables, sizes=None, reference=False, **protocol):
    folder = RunFolder.open(run)
    config, graph = folder.config(), folder.graph()
    kernels = select_kernels(torch.device("cpu"), reference=reference)
    tables = {name: table.float() for name, table in tables.items()}
    scorer = Scorer(build_model(config), tables, kernels, sizes)
    evaluation = Evaluation(graph, graph.test, "test", Protocol(**protocol))
    return evaluation.ranks_from(evaluation.task.count_ahead(scorer))


@pytest.fixture(scope="module", params=[(name, flag) for name in MODEL_NAMES for flag in (True, False)], ids=str)
def run(request, small_data, tmp_path_factory):
    name, reciprocal = request.param
    out = tmp_path_factory.mktemp("run")
    train(small_data, out, f"model.name={name}", f"model.reciprocal={reciprocal}", "eval.every=0", "eval.final=false")
    return out


@pytest.mark.parametrize("filtered", [True, False])
def test_ranks_match_the_slow_evaluator_in_blocks_of_any_size(run, filtered):
    slow = SlowModel(run)
    expected = slow.ranks(slow.splits["test"], filtered=filtered)
    for sizes, reference in ((None, False), (BlockSizes(7, 11, 400), False), (BlockSizes(50, 23, 2000), True)):
        np.testing.assert_array_equal(ranks_of(run, slow.tables, sizes, reference, filtered=filtered), expected)


def test_metrics_and_breakdowns(run):
    slow, result = SlowModel(run), kgtrain.load(run, "cpu").evaluate(by=["side", "relation"])
    ranks = slow.ranks(slow.splits["test"])
    assert (result["mrr"], result["mr"], result["queries"]) == pytest.approx(((1 / ranks).mean(), ranks.mean(), 120))
    assert [result[f"hits@{k}"] for k in (1, 3, 10)] == [(ranks <= k).mean() for k in (1, 3, 10)]
    assert result["by_side"]["head"]["mr"] == pytest.approx(ranks[60:].mean())
    of_r1 = [triple for triple in slow.splits["test"] if slow.relations[triple[1]] == "r1"]
    assert result["by_relation"]["r1"]["mr"] == pytest.approx(slow.ranks(of_r1).mean())


@pytest.mark.parametrize(("ties", "share"), [("mean", 0.5), ("pessimistic", 1), ("optimistic", 0)])
def test_a_constant_model_ties_with_every_candidate(run, ties, share):
    slow = SlowModel(run)
    slow.tables = {name: table * 0 for name, table in slow.tables.items()}
    ranks = ranks_of(run, slow.tables, ties=ties)
    np.testing.assert_array_equal(ranks, slow.ranks(slow.splits["test"], tie_share=share))
    assert set(ranks) == {1 + share * 55}


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_is_an_error(run, value):
    slow = SlowModel(run)
    slow.tables["entity"][3, 1] = value
    with pytest.raises(kgtrain.RunError, match="not finite"):
        ranks_of(run, slow.tables)


def test_unseen_entities_are_counted_and_kept(cli, tmp_path):
    triples = planted_triples()
    triples[60] = ("stranger", "r0", "g0::0")
    train(write_splits(tmp_path / "data", triples), "run")
    result = cli("eval", "run", "--json").json
    assert (result["queries"], result["unseen"]) == (120, {"entities": 1, "relations": 0, "triples": 1})
    assert "training never saw" in cli("eval", "run").out


def test_typed_and_sampled_ranking_say_what_they_are(cli, small_data):
    train(small_data, "run", "data.type_separator=::")
    slow = SlowModel("run")
    ranks = slow.ranks(slow.splits["test"], filtered=False, typed=True)
    assert cli("eval", "run", "--raw", "--json").json["mr"] == pytest.approx(ranks.mean())
    arguments = "eval", "run", "--untyped", "--sample", 10, "--sample-candidates", 20
    sampled = cli(*arguments, "--json").json
    assert (sampled["queries"], sampled["mr"]) == (20, cli(*arguments, "--json").json["mr"])
    assert "a sample of 10 of 60 triples, both sides, against a sample of 20 entities" in cli(*arguments).out


@pytest.mark.parametrize("options", [[], ["--raw"], ["--typed"], ["--sample-candidates", 25], ["--ties", "optimistic"]])
def test_the_baselines_rank_by_counts(cli, options):
    random = np.random.default_rng(0)
    ids = np.unique((random.random((900, 3)) ** 2 * [50, 4, 50]).astype(int), axis=0)
    triples = [(f"t{h % 3}::{h}", f"r{r}", f"t{(t + 7 * r) % 3}::{t + 7 * r}") for h, r, t in random.permutation(ids)]
    trained = train(write_splits("data", triples), "run", "data.type_separator=::", "negatives.typed=false")
    slow, result = SlowModel("run"), cli("eval", "run", "--by", "side", *options, "--json").json
    known, count = np.array(slow.splits["train"]), len(slow.entities)
    sample = set(np.random.default_rng(0).choice(count, 25, replace=False))
    protocols = {
        "--raw": {"filtered": False},
        "--typed": {"typed": True},
        "--sample-candidates": {"competes": lambda a, b: b in sample},
        "--ties": {"tie_share": 0},
    }
    counted = {
        "baseline": lambda relation, side: known[:, ::2].ravel(),
        "relation_baseline": lambda relation, side: known[known[:, 1] == relation, 0 if side else 2],
    }
    for name, ends in counted.items():
        slow.scores = lambda anchor, relation, side, ends=ends: np.bincount(ends(relation, side), minlength=count)
        ranks = slow.ranks(slow.splits["test"], **protocols[options[0]] if options else {})
        assert result[name]["mr"] == pytest.approx(ranks.mean())
        assert result["by_side"]["head"][name]["mr"] == pytest.approx(ranks[60:].mean())
        assert options or trained["test"][name] == result[name]
