"""`compare`, and the intervals that the commands give."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from oracles import SlowModel
from support import planted_triples, read_tsv, settings, train, write_splits, write_tsv

import kgtrain
from kgtrain.ranking.intervals import interval


@pytest.fixture(scope="module")
def runs(small_data, tmp_path_factory):
    """`good` has the same triples in another order, and so other ids."""
    folder = tmp_path_factory.mktemp("compared")
    (folder / "data").mkdir()
    for file in small_data.iterdir():
        write_tsv(folder / "data" / file.name, read_tsv(file)[::-1])
    train(small_data, folder / "weak", "train.steps=3")
    train(folder / "data", folder / "good", "train.lr=0.3")
    return folder / "weak", folder / "good"


def reciprocals_by_triple(run):
    model = SlowModel(run)
    names = [(model.entities[h], model.relations[r], model.entities[t]) for h, r, t in model.splits["test"]]
    means = (1 / model.ranks(model.splits["test"])).reshape(2, -1).mean(0)
    return np.array([mean for _, mean in sorted(zip(names, means, strict=True))])


def interval_by_triple(values, least):
    return interval(values, np.arange(len(values)), (least, 1))


def test_train_eval_and_the_report_give_the_interval(cli, runs):
    low, high = bounds = cli("eval", runs[1], "--json").json["mrr_interval"]
    assert bounds == pytest.approx(interval_by_triple(reciprocals_by_triple(runs[1]), 0))
    page = Path(cli("report", runs[1], "--out", "page.html").out.strip()).read_text()
    for text in (cli("eval", runs[1]).out, cli("train", "--out", runs[1], "--resume").out, page):
        assert f"{low:.4f} to {high:.4f}" in text


def test_compare_pairs_the_triples_by_name(cli, runs):
    shutil.copytree(runs[1], "copy")
    result = cli("compare", *runs, "copy", "--json").json
    gains = reciprocals_by_triple(runs[1]) - reciprocals_by_triple(runs[0])
    better, _, same = result["differences"]
    assert better["mrr"] == pytest.approx(gains.mean())
    assert better["interval"] == pytest.approx(interval_by_triple(gains, -1))
    assert (better["within_noise"], same["within_noise"], same["mrr"]) == (False, True, 0)
    assert result["settings"]["train.steps"] == [3, 40, 40]
    assert "model.dim" not in result["settings"]
    text = cli("compare", *runs, "copy", "--by", "side").out
    assert all(words in text for words in (": better", ": within noise", "train.steps", "MRR by side"))


@pytest.mark.parametrize("flags", [{"raw": True}, {"relation": "r1", "side": "head"}, {"split": "valid"}])
def test_compare_takes_the_flags_of_eval(runs, flags):
    for run, row in zip(runs, kgtrain.compare(runs, **flags)["runs"], strict=True):
        assert row["mrr"] == pytest.approx(kgtrain.load(run).evaluate(**flags)["mrr"])


def test_compare_refuses_what_is_not_comparable(cli, runs, small_data):
    train(write_splits("other", planted_triples(seed=1)), "resplit")
    assert "--triples" in cli("compare", runs[0], "resplit", status=2).err
    rows = cli("compare", runs[0], "resplit", "--triples", small_data / "test.tsv", "--json").json["runs"]
    shared = set(read_tsv(small_data / "test.tsv")) & set(read_tsv("other/test.tsv"))
    assert [(row["queries"], row["left_out"]) for row in rows] == [(2 * len(shared), 60 - len(shared))] * 2
    train(small_data, "typed", "data.type_separator=::")
    assert "--untyped" in cli("compare", runs[0], "typed", status=2).err
    cli("compare", runs[0], "typed", "--untyped")
    assert "two or more" in cli("compare", "typed", status=2).err
    assert "number their entities" in cli("compare", *runs, "--sample-candidates", 9, status=2).err


def test_an_ensemble_has_no_settings_of_training_to_compare(cli, runs):
    cli("ensemble", *runs, "--out", "both")
    differing = cli("compare", *runs, "both", "--json").json["settings"]
    assert differing["train.steps"] == [3, 40, None]
    assert "train.optimizer" not in differing


def test_the_gate_fails_only_a_run_that_is_worse_than_the_first(cli, runs):
    weak, good = runs
    gate = "--require", "not-worse", "--at", 5
    assert "passed" in cli("compare", weak, good, weak, *gate).out
    failed = cli("compare", good, weak, *gate, "--json", status=3)
    (pair,), (first, second) = failed.json["differences"], failed.json["runs"]
    assert (failed.json["passed"], pair["worse"]) == (False, ["mrr", "recall@5", "ndcg@5"])
    assert pair["recall@5"] == pytest.approx(second["recall@5"] - first["recall@5"])
    assert "by MRR, Recall@5, NDCG@5" in failed.err
    with pytest.raises(kgtrain.RequirementError) as raised:
        kgtrain.compare([good, weak], require="not-worse", at=5)
    assert raised.value.result["differences"][0]["ndcg@5_interval"] == pair["ndcg@5_interval"]


def test_lists_pair_up_by_name(runs, small_data):
    test, recalls = read_tsv(small_data / "test.tsv"), []
    for model in map(kgtrain.load, runs):
        hiding = {"known": "exclude-train", "exclude": small_data / "valid.tsv"}
        rows = model.predict(model.entities, model.relations, top=5, **hiding).to_pylist()
        listed = {(row["head"], row["relation"], row["tail"]) for row in rows}
        queries = sorted({triple[:2] for triple in test})
        recalls.append([np.mean([triple in listed for triple in test if triple[:2] == query]) for query in queries])
    (pair,) = kgtrain.compare(runs, at=5, side="tail")["differences"]
    assert pair["recall@5_interval"] == pytest.approx(interval_by_triple(np.subtract(*recalls[::-1]), -1))


def test_a_window_that_has_moved_is_compared_on_the_newest_triples(cli):
    triples = planted_triples()
    late = [("g0::0", "r0", "g1::late"), ("g0::1", "r0", "g1::late")]
    old = {"train": triples[:900], "valid": triples[900:960], "test": triples[960:1020]}
    new = {"train": triples[:930] + late[:1], "valid": triples[930:950], "test": triples[950:1100] + late[1:]}
    for name, splits, steps in (("old", old, 40), ("new", new, 1)):
        kgtrain.train(kgtrain.load_config(None, settings(f"train.steps={steps}", "train.lr=0.3")), name, data=splits)
    result = cli("compare", "old", "new", "--require", "not-worse", "--json", status=3).json
    assert result["triples_of"] == {"run": "new", "triples": 151, "unknown": 1}
    assert [(row["queries"], row["left_out"]) for row in result["runs"]] == [(280, 10)] * 2
    given = kgtrain.compare(["old", "new"], triples=triples[960:1100])
    assert result["differences"][0]["mrr"] == pytest.approx(given["differences"][0]["mrr"])
    assert "from the 151 of new" in cli("compare", "new", "old", "--require", "not-worse").out
