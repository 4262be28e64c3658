"""`compare`, and the intervals that the commands give."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from oracles import SlowModel
from support import planted_triples, read_tsv, train, write_splits, write_tsv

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
