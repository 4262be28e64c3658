"""Ensembles against their members."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from oracles import SlowModel
from support import (
    MODEL_NAMES,
    ROOT,
    planted_triples,
    read_tsv,
    settings,
    train,
    workplace_triples,
    write_splits,
    write_tsv,
)

import kgtrain


@pytest.fixture(scope="module")
def members(small_data, tmp_path_factory):
    """One of each model. Every other one has other ids, and no reciprocal rows."""
    folder = tmp_path_factory.mktemp("members")
    (folder / "data").mkdir()
    for file in small_data.iterdir():
        write_tsv(folder / "data" / file.name, read_tsv(file)[::-1])
    for number, name in enumerate(MODEL_NAMES):
        own = ["model.reciprocal=false", "model.dim=12", "model.score_clamp=3"] if number % 2 else []
        train(folder / "data" if number % 2 else small_data, folder / name, f"model.name={name}", *own)
    return folder


class SlowEnsemble(SlowModel):
    def __init__(self, described):
        super().__init__(described[0]["run"])
        self.members = [(SlowModel(own["run"]), own["weight"]) for own in described]

    def scores(self, anchor, relation, head_side):
        total = 0
        for own, weight in self.members:
            query = own.entities.index(self.entities[anchor]), own.relations.index(self.relations[relation]), head_side
            total += weight * own.scores(*query)[[own.entities.index(name) for name in self.entities]]
        return total


@pytest.mark.parametrize("names", [MODEL_NAMES, ["distmult", "transe_l2"]])
def test_an_ensemble_ranks_and_scores_by_the_weighted_mean_and_stands_alone(cli, members, small_data, names):
    copies = [shutil.copytree(members / name, name) for name in names]
    result = cli("ensemble", *copies, "--out", "joined", "--json").json
    slow = SlowEnsemble(result["members"])
    for copy in copies:
        shutil.rmtree(copy)
    model = kgtrain.load(shutil.move("joined", "moved"))
    ranks = slow.ranks(slow.splits["test"])
    assert sum(own["weight"] for own in result["members"]) == pytest.approx(1)
    for metrics in (result["test"], cli("eval", "moved", "--json").json):
        assert (metrics["mrr"], metrics["mr"]) == pytest.approx((np.mean(1 / ranks), ranks.mean()))
    for side in ("tail", "head"):
        expected = slow.scores(3, 1, side == "head")
        expected[3] = -np.inf  # No self-loop is listed.
        slots = {"head" if side == "tail" else "tail": slow.entities[3], "relation": slow.relations[1]}
        best = model.predict(**slots, known="keep", top=7)
        assert best[side].to_pylist() == [slow.entities[n] for n in np.argsort(-expected)[:7]]
        assert best["score"].to_pylist() == pytest.approx(np.sort(expected)[::-1][:7], rel=1e-6)
        assert model.score(best.select([0, 1, 2]), side=side)["score"] == best["score"]


@pytest.mark.parametrize("how", [{}, {"per": ()}, {"best_per_candidate": True}])
def test_agreement_is_the_share_of_members_that_list_the_row(members, how):
    runs = [members / name for name in ("transe_l2", "complex", "rescal")]
    kgtrain.ensemble(runs, "joined")

    def listed(folder):
        table = kgtrain.load(folder).predict(["g1::0", "g5::2"], "r1", known="keep", top=6, **how)
        key = ["tail"] if "best_per_candidate" in how else ["head", "tail"]
        return table, table.select(key).to_pylist()

    (table, rows), theirs = listed("joined"), [listed(folder)[1] for folder in runs]
    expected = [np.mean([row in own for own in theirs]) for row in rows]
    assert table["agreement"].to_pylist() == pytest.approx(expected, abs=1e-3)
    assert len(set(expected)) > 1


def test_every_command_takes_an_ensemble_or_says_why_not(cli, small_data):
    data = write_splits("data", workplace_triples(people=100))
    made = cli("train", "--data", data, "--out", "run", "--seeds", 2, "--rerank", *settings("rerank.longest=2"))
    assert "\n  re-ranked" in made.out
    cli("calibrate", "run")
    header = cli("predict", "run", "--head", "p::1", "--evidence").out.splitlines()[0]
    assert header.split("\t")[3:] == ["score", "rank", "probability", "agreement", "evidence", "confidence"]
    for line in ("explain run p::1 knows p::2", "similar run p::1", "export run --format npy --out npy", "report run"):
        cli(*line.split())
    assert np.load("npy/entities.npy").shape[1] == 32
    assert cli("compare", "run", "run/seed-0", "--json").json["differences"][0]["mrr"] < 0
    for line in ("train --out run/ensemble --resume", "train --data data --init-from run", "ensemble run run --out x"):
        assert "ensemble" in cli(*line.split(), status=2).err
    assert "no ensembles" in cli("export", "run", "--format", "dglke", "--out", "x", status=2).err
    assert "train --seeds" in cli("train", "--data", data, "--out", "run", "--overwrite", status=2).err


def test_runs_of_another_graph_are_refused(cli, members):
    train(write_splits("fewer", planted_triples(groups=9)), "smaller")
    assert "lacks 15 of the entities" in cli("ensemble", members / "complex", "smaller", "--out", "x", status=2).err
    assert not Path("x").exists()


def test_a_stored_ensemble_keeps_its_re_ranker_and_its_probabilities():
    stored = ROOT / "tests/stored_runs/ensemble-format-2"
    rows = kgtrain.load(stored).predict("p::3", "lives in", top=3, evidence=True).to_pylist()
    then = json.loads((stored / "predictions.json").read_text())
    assert rows == [pytest.approx(row, abs=0.005) for row in then]
