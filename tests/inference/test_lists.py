"""Recall@K and NDCG@K, against scikit-learn and against the lists that `predict` gives."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import ndcg_score
from support import events, planted_triples, read_tsv, settings, train, write_splits, write_tsv

import kgtrain
from kgtrain.ranking.intervals import interval

# A late entity as an answer and as an anchor, a self-loop, and an answer of a type that its relation lacks.
ODD = [("g0::0", "r0", "g1::new"), ("g2::0", "r1", "g2::0"), ("g0::1", "r0", "other::0")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_splits(tmp_path_factory.mktemp("lists"), planted_triples(), held_out=300)
    write_tsv(folder / "test.tsv", [*read_tsv(folder / "test.tsv"), *ODD, read_tsv(folder / "train.tsv")[0]])
    write_tsv(folder / "train.tsv", [*read_tsv(folder / "train.tsv"), ("other::0", "r3", "other::1")])
    return folder


@pytest.fixture(scope="module")
def run(data):
    train(data, data / "run", "model.name=distmult", "data.type_separator=::", "eval.typed=false")
    return data / "run"


def by_query(triples, side):
    answers = defaultdict(set)
    for head, relation, tail in triples:
        anchor, answer = (head, tail) if side == "tail" else (tail, head)
        answers[anchor, relation].add(answer)
    return answers


def held_out(data, split, side):
    """The answers to find, and those to hide."""
    known = read_tsv(data / "train.tsv") + (read_tsv(data / "valid.tsv") if split == "test" else [])
    return by_query(set(read_tsv(data / f"{split}.tsv")) - set(known), side), by_query(known, side)


def from_predict(model, data, length, split="test", side="tail", raw=False, among=None, typed=False):
    """By query, its recall and its NDCG."""
    (wanted, hidden), found = held_out(data, split, side), {}
    anchors = sorted({anchor for anchor, _ in wanted} - {"g1::new"})
    anchor_slot, lists = "head" if side == "tail" else "tail", defaultdict(list)
    slots = {anchor_slot: anchors, "relation": model.relations, side: among}
    for row in model.predict(**slots, ask=side, top=100, known="keep", untyped=not typed).to_pylist():
        if raw or row[side] not in hidden[row[anchor_slot], row["relation"]]:
            lists[row[anchor_slot], row["relation"]].append(row[side])
    for query, answers in wanted.items():
        if answers := answers & set(among or answers):
            listed = lists[query][:length]
            # The answers that are not listed follow, behind enough wrong ones to be out of reach.
            relevance = [name in answers for name in listed] + [0] * length + [1] * len(answers - set(listed))
            ndcg = ndcg_score([relevance], [-np.arange(len(relevance))], k=length, ignore_ties=True)
            found[query] = len(answers & set(listed)) / len(answers), ndcg
    return found


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"side": "head"},
        {"split": "valid"},
        {"raw": True},
        {"typed": True},
        {"among": ["g1::0", "g1::1", "g5::2", "g6::0", "g7::1"]},
    ],
    ids=str,
)
def test_the_metrics_are_those_of_the_lists_of_predict(run, data, flags):
    model = kgtrain.load(run)
    result = model.evaluate(at=3, by="relation", **{"side": "tail"} | flags)
    expected = from_predict(model, data, 3, **flags)
    assert result["lists"] == len(expected)
    for column, metric in enumerate(("recall@3", "ndcg@3")):
        values = np.array([pair[column] for pair in expected.values()])
        assert 0 < result[metric] == pytest.approx(values.mean())
        assert result[f"{metric}_interval"] == pytest.approx(interval(values, np.arange(len(values)), (0, 1)))
        of_one = [pair[column] for (_, relation), pair in expected.items() if relation == "r0"]
        assert result["by_relation"]["r0"][metric] == pytest.approx(np.mean(of_one))
    assert result["lists_refused"] == (flags == {"side": "head"})


def test_ties_count_as_in_scikit_learn(run, data):
    """Popularity has many."""
    model, (wanted, hidden) = kgtrain.load(run), held_out(data, "test", "tail")
    counts = Counter(tail for _, relation, tail in read_tsv(data / "train.tsv") if relation == "r2")
    ndcgs, recalls = [], defaultdict(list)
    for query, answers in ((query, answers) for query, answers in wanted.items() if query[1] == "r2"):
        names = sorted(set(model.entities) - hidden[query] - {query[0], "g1::new"})
        ndcgs.append(ndcg_score([[name in answers for name in names]], [[counts[name] for name in names]], k=10))
        for ties, sign in (("optimistic", -1), ("pessimistic", 1)):
            listed = sorted(names, key=lambda name: (-counts[name], sign * (name in answers)))[:10]
            recalls[ties].append(len(answers & set(listed)) / len(answers))
    question = {"at": [10], "relation": "r2", "side": "tail"}
    assert model.evaluate(**question)["relation_baseline"]["ndcg@10"] == pytest.approx(np.mean(ndcgs))
    for ties, values in recalls.items():
        assert model.evaluate(**question, ties=ties)["relation_baseline"]["recall@10"] == pytest.approx(np.mean(values))
    assert np.mean(recalls["pessimistic"]) < np.mean(recalls["optimistic"])


def test_a_sample_draws_whole_queries(run, data):
    model = kgtrain.load(run)
    result = model.evaluate(at=[3, 10**12], side="tail", sample=1, by=["relation"])
    assert (result["lists"], result["lists_chosen"]) == (1, len(expected := from_predict(model, data, 3)))
    assert any((result["recall@3"], result["ndcg@3"]) == pytest.approx(pair) for pair in expected.values())
    assert result["mrr"] == model.evaluate(side="tail", sample=1)["mrr"]


def test_the_commands_show_them(cli, run):
    result = cli("eval", run, "--at", 3, "--at", 20, "--json").json
    page = Path(cli("report", run, "--at", 3, "--out", "page.html").out.strip()).read_text()
    text = cli("eval", run, "--at", 3, "--by", "side").out
    assert f"Recall@3 {result['baseline']['recall@3']:.4f}" in text
    for shown in (text, page):
        assert "NDCG@3 {:.4f} to {:.4f}".format(*result["ndcg@3_interval"]) in shown
    assert "sampled candidates" in cli("eval", run, "--at", 3, "--sample-candidates", 9, status=2).err
    assert "recall@20" in cli("train", "--data", "geo", "eval.metric=recall", status=2).err
    with pytest.raises(kgtrain.InputError, match="--at cannot be 0"):
        kgtrain.load(run).evaluate(at=0)


def test_the_best_model_and_updates_follow_the_metric(cli, data):
    """A list of 99 has every answer from the start, so this metric never improves, while the MRR does."""
    result = train(data, "run", "eval.metric=Recall@99", "eval.every_steps=8", "train.lr=0.3", "train.patience=2")
    assert [event["best"] for event in events("run", "validation")] == [True, False, False]
    assert (result["best_step"], result["steps"]) == (8, 24)
    assert result["valid"]["mrr"] < events("run", "validation")[-1]["mrr"]
    assert result["test"]["ndcg@99"] == kgtrain.load("run").evaluate()["ndcg@99"]
    news = write_tsv("news.tsv", [("g0::0", "r0", "g1::later")])
    assert "\n  Recall@99 +" in cli("update", "run", news, "--out", "next").out


def test_tune_follows_the_metric(cli, data):
    words = "--data", data, "--out", "search", *settings("eval.metric=ndcg@5")
    result = cli("tune", *words, "--trials", 3, "--json").json
    complete = [trial for trial in result["trials"] if trial["state"] == "complete"]
    assert result["valid"]["ndcg@5"] == max(trial["ndcg@5"] for trial in complete)
    assert "valid NDCG@5" in cli("tune", *words, "--trials", 3, "--resume").out
