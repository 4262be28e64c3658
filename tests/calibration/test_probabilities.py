"""Calibration, and classifying triples, against scikit-learn and against probabilities that are known."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve
from support import read_tsv, train, workplace_triples, write_splits, write_tsv

import kgtrain
from kgtrain.calibration.classification import classification
from kgtrain.calibration.features import ScoreFeatures
from kgtrain.calibration.odds import OddsMap, probabilities


def by_scikit_learn(chances, is_true):
    true, claimed = calibration_curve(is_true, chances, n_bins=10)
    counts = np.histogram(chances, np.linspace(0, 1, 11))[0]
    return {
        "accuracy": metrics.accuracy_score(is_true, chances >= 0.5),
        "f1": metrics.f1_score(is_true, chances >= 0.5),
        "auroc": metrics.roc_auc_score(is_true, chances),
        "average_precision": metrics.average_precision_score(is_true, chances),
        "brier": metrics.brier_score_loss(is_true, chances),
        "calibration_error": np.average(np.abs(true - claimed), weights=counts[counts > 0]),
    }


@pytest.mark.parametrize("levels", [2, 8, 10**6])
def test_the_metrics_are_those_of_scikit_learn_with_any_ties(levels):
    generator = np.random.default_rng(levels)
    chances = generator.integers(levels, size=300) / (levels - 1)
    is_true = generator.random(300) < 0.1 + 0.5 * chances
    result, expected = classification(chances, is_true), by_scikit_learn(chances, is_true)
    assert {name: result[name] for name in expected} == pytest.approx(expected)


def test_a_map_recovers_known_probabilities():
    generator = np.random.default_rng(0)
    n = 30_000
    features = ScoreFeatures(generator.normal(-5, 3, n), generator.normal(size=(n, 2)), generator.integers(3, size=n))
    truth = 1 / (1 + np.exp(-(0.7 * features.margins + 1 + features.of_queries[:, 0] + features.relations)))
    is_true = generator.random(n) < truth
    fitted = probabilities(OddsMap.fit(features, is_true, 3).log_odds(features), is_true.mean())
    assert np.abs(fitted - truth).mean() < 0.015


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """With false triples whose tail is of the right kind."""
    folder, triples = tmp_path_factory.mktemp("calibrated"), workplace_triples(people=150)
    write_splits(folder / "data", triples, held_out=80)
    for split in ("valid", "test"):
        tails = {relation: [t for _, r, t in triples if r == relation] for _, relation, _ in triples}
        drawn = [
            (h, r, tails[r][n % len(tails[r])]) for n, (h, r, _) in enumerate(read_tsv(folder / f"data/{split}.tsv"))
        ]
        write_tsv(folder / f"false-{split}.tsv", [triple for triple in drawn if triple not in triples])
    train(folder / "data", folder / "plain", "train.steps=100")
    shutil.copytree(folder / "plain", folder / "run")
    kgtrain.rerank(folder / "run", kgtrain.Config(rerank={"longest": 2, "hidden": 0}))
    kgtrain.calibrate(folder / "run", folder / "false-valid.tsv")
    return folder


@pytest.mark.parametrize("rerank", [True, False])
@pytest.mark.parametrize("side", ["tail", "head"])
def test_probabilities_keep_a_querys_order_and_are_the_same_in_every_command(work, rerank, side):
    model, how = kgtrain.load(work / "run"), {"rerank": rerank}
    slots = {"head": "p::3", "relation": "knows"} if side == "tail" else {"relation": "lives in", "tail": "t::3"}
    table = model.predict(**slots, known="keep", top=999, **how)
    chances = table["probability"].to_numpy()
    assert 1 > chances[0] > chances[-1] > 0
    np.testing.assert_array_equal(np.sign(np.diff(chances)), np.sign(np.diff(table["score"].to_numpy())))
    scored = model.score(table.select([0, 1, 2]), side=side, probability=True, **how)
    assert scored["probability"].to_numpy() == pytest.approx(chances, rel=1e-4)

    files = work / "data/test.tsv", work / "false-test.tsv"
    true, false = (model.score(file, side=side, probability=True, **how)["probability"].to_numpy() for file in files)
    expected = by_scikit_learn(np.concatenate([true, false]), np.arange(len(true) + len(false)) < len(true))
    result = model.evaluate(negatives=files[1], side=side, **how)
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_the_base_rate_is_said_and_can_be_set(cli, work):
    shutil.copytree(work / "plain", "run")
    score = "score", "run", work / "data/test.tsv", "--probability"
    assert "kgtrain calibrate" in cli(*score, status=2).err
    odds = []
    for flags, rate in ((["--base-rate", 0.5], "0.5"), (["--base-rate", 0.2], "0.2")):
        assert f"base rate of {rate}" in cli("calibrate", "run", *flags).out
        finished = cli(*score)
        assert f"base rate of {rate}" in finished.err
        chances = np.array([float(line.split("\t")[-1]) for line in finished.out.splitlines()[1:]])
        odds.append(chances / (1 - chances))
    assert odds[0] == pytest.approx(4 * odds[1])
    assert "between 0 and 1" in cli("calibrate", "run", "--base-rate", 1, status=2).err


def test_other_test_triples_leave_the_probabilities_as_they_are(work):
    shutil.copytree(work / "data", "data")
    valid, found = read_tsv("data/valid.tsv"), []
    for name in ("first", "second"):
        train("data", name, "eval.every=0")
        kgtrain.calibrate(name)
        found.append(kgtrain.load(name).score(valid, probability=True)["probability"].to_pylist())
        write_tsv("data/test.tsv", [(h, r, f"p::{n}") for h, r, _ in valid for n in range(40)] + [("a", "new", "b")])
    assert found[0] == pytest.approx(found[1], rel=1e-6)


def test_a_run_without_a_calibration_is_classified_with_a_warning(cli, work):
    finished = cli("eval", work / "plain", "--negatives", work / "false-test.tsv")
    assert "not calibrated" in finished.err
    assert "AUROC" in finished.out


def test_false_triples_that_were_fitted_on_or_are_true_are_not_classified(cli, work):
    assert "fitted on" in cli("eval", work / "run", "--negatives", work / "false-valid.tsv", status=2).err
    files = "false-test.tsv", "false-valid.tsv", "data/train.tsv"
    write_tsv("mixed.tsv", [triple for file in files for triple in read_tsv(work / file)])
    mixed, clean = (
        cli("eval", work / "run", "--negatives", each, "--json").json for each in ("mixed.tsv", work / files[0])
    )
    assert (mixed["auroc"], mixed["classification"]) == (clean["auroc"], clean["classification"])


def test_a_sample_keeps_the_base_rate(work):
    model = kgtrain.load(work / "run")
    whole, half = (model.evaluate(negatives=work / "false-test.tsv", sample=n)["classification"] for n in (0, 40))
    assert (half["true"], half["false"]) == (40, np.ceil(whole["false"] / 2))


def test_a_file_with_marks_gives_its_false_rows(work):
    true, false = read_tsv(work / "data/test.tsv"), read_tsv(work / "false-test.tsv")
    rows = [(*triple, 1) for triple in true] + [(*triple, -1) for triple in false]
    write_tsv("marked.tsv", [("head", "relation", "tail", "label"), *rows])
    model = kgtrain.load(work / "run")
    assert model.evaluate(negatives="marked.tsv")["auroc"] == model.evaluate(negatives=false)["auroc"]


@pytest.mark.parametrize(
    "change",
    [
        ["train", "--out", "run", "--resume", "train.steps=101"],
        ["rerank", "run", "rerank.longest=2", "rerank.hidden=2"],
    ],
)
def test_stale_probabilities_are_never_shown(cli, work, change):
    shutil.copytree(work / "run", "run")
    cli(*change)
    assert "stale" in cli("score", "run", work / "data/test.tsv", "--probability", status=2).err
    assert "stale" in cli("eval", "run", "--negatives", work / "false-test.tsv", status=2).err
    finished = cli("predict", "run", "--head", "p::1")
    assert "probabilities are stale" in finished.err
    assert "probability" not in finished.out


def test_damage_and_too_few_triples_are_refused(cli, work):
    shutil.copytree(work / "run", "run")
    next(Path("run/calibration").iterdir()).write_bytes(b"PK")
    assert "kgtrain calibrate" in cli("predict", "run", "--head", "p::1", status=2).err
    write_tsv("few.tsv", read_tsv(work / "false-valid.tsv")[:3])
    assert "at least 10" in cli("calibrate", "run", "--negatives", "few.tsv", status=2).err


def test_the_report_draws_the_reliability_curve(cli, work):
    for name, flags, words in (("a", [], "out of fold"), ("b", ["--negatives", work / "false-test.tsv"], "false ones")):
        page = Path(cli("report", work / "run", "--out", name, *flags).out.strip()).read_text()
        assert "share that is true" in page
        assert words in page
