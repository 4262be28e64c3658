"""Default probabilities come true on what `predict` lists, and the chance that a query gains an answer is right."""

import numpy as np
import pytest
from support import train, write_splits, write_tsv

import kgtrain
from kgtrain.calibration.missing_answers import MissingAnswers
from kgtrain.evidence.adjacency import Adjacency
from kgtrain.kg.known import Queries

HELD_OUT = 400


@pytest.fixture(scope="module")
def triples():
    """Each fan likes a random half of the ten bands of one style. So half of the best guesses are in no split."""
    generator = np.random.default_rng(0)
    likes = [(f"fan{fan}", "likes", f"band{fan % 6}.{band}") for fan in range(700) for band in range(10)]
    styles = [(f"band{style}.{band}", "plays", f"style{style}") for style in range(6) for band in range(10)]
    return [likes[each] for each in generator.permutation(len(likes))[::2]] + styles


@pytest.fixture(scope="module")
def run(triples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("listed")
    train(write_splits(folder / "data", triples, HELD_OUT), folder / "run", "train.steps=300", "eval.every=0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kgtrain.calibration.listed._MOST_QUERIES", 300)
        summary = kgtrain.calibrate(folder / "run")
    assert summary["valid"]["expected"] == pytest.approx(summary["valid"]["found"], rel=0.25)
    return folder / "run"


@pytest.mark.parametrize("side", ["tail", "head"])
def test_the_probabilities_of_new_rows_add_up_to_the_test_triples_among_them(run, triples, side):
    test, model = set(triples[HELD_OUT : 2 * HELD_OUT]), kgtrain.load(run)
    how = {"tail": {"per": ["head"], "top": 10}, "head": {"per": ["tail"], "top": 100}}[side]
    rows = model.predict(relation="likes", ask=side, known="mark", **how).to_pylist()
    new = [row for row in rows if not row["known"] or (row["head"], "likes", row["tail"]) in test]
    found = sum(row["known"] for row in new)
    assert found > HELD_OUT / 3
    assert sum(row["probability"] for row in new) == pytest.approx(found, rel=0.25)


def test_score_gives_the_same_and_says_what_it_means(cli, run):
    listed = kgtrain.load(run).predict("fan1", "likes", top=999)
    scored = kgtrain.load(run).score(listed.select([0, 1, 2]), probability=True)
    assert scored["probability"].to_numpy() == pytest.approx(listed["probability"].to_numpy(), rel=1e-4)
    assert (np.diff(listed["probability"].to_numpy()) <= 0).all()
    finished = cli("score", run, write_tsv("loop.tsv", [("fan1", "likes", "fan1")]), "--probability")
    assert f"among the next {HELD_OUT}" in finished.err
    assert finished.out.split()[-1] == "0"


def test_classifying_does_not_use_them(cli, run):
    write_tsv("false.tsv", [(f"fan{fan}", "likes", f"band{(fan + 1) % 6}.0") for fan in range(HELD_OUT)])
    assert cli("eval", run, "--negatives", "false.tsv", "--skip-unknown", "--json").json["accuracy"] > 0.7


def test_the_chance_of_a_missing_answer_follows_the_kind_and_the_answers_of_the_anchor():
    """People 0 to 99 work at the firm 100, and all but ten of them live in the town 101."""
    train = np.array([(n, 0, 100) for n in range(100)] + [(n, 1, 101) for n in range(10, 100)], np.int32)
    asked = Queries(np.array([0, 50, 100, 0]), np.array([1, 1, 1, 2]), np.zeros(4, bool))
    homeless, housed, firm, unseen = np.exp(MissingAnswers(Adjacency.of(train, 102)).log_chances(asked))
    assert 10 * homeless == pytest.approx(90 / len(train), rel=0.1)  # Together they get the relation's share.
    assert max(housed, firm, unseen) < homeless / 100
