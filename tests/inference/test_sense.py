"""What is never listed: a self-loop of a relation that has none, and a name whose row was never trained."""

import shutil
from pathlib import Path

import pytest
from support import ROOT, planted_triples, train, write_splits, write_tsv

import kgtrain

HELD_OUT = [("new", "r0", "g0::0"), ("g0::0", "unseen", "g0::1")]
LOOPS = [(f"g{group}::0", "r1", f"g{group}::0") for group in range(12)]
QUICK = "train.steps=4", "eval.every=0"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sense")
    train(write_splits(folder / "data", [*HELD_OUT, *planted_triples(), *LOOPS]), folder / "run", *QUICK)
    return folder / "run"


def triples_of(table):
    return list(zip(*(table[role].to_pylist() for role in ("head", "relation", "tail")), strict=True))


@pytest.mark.parametrize("per", [(), ("head",), ("tail",), ("relation",)])
@pytest.mark.parametrize("ask", ["head", "tail"])
def test_every_list_is_full_of_the_best_that_make_sense(run, monkeypatch, ask, per):
    monkeypatch.setattr("kgtrain.ranking.scorer._CPU_SIZES", kgtrain.ranking.scorer.BlockSizes(50, 16, 2**12))
    model = kgtrain.load(run, "cpu")
    entities = [name for name in model.entities if name != "new"]
    sensible = [(h, f"r{r}", t) for h in entities for r in range(4) for t in entities if h != t or r == 1]
    assert set(triples_of(model.predict(ask=ask, per=per, top=10**5, known="keep"))) == set(sensible)
    groups = {}
    for row in model.score(sensible, side=ask).to_pylist():
        groups.setdefault(tuple(row[slot] for slot in per), []).append(row["score"])
    listed = model.predict(ask=ask, per=per, top=40, known="keep")["score"].to_pylist()
    assert sorted(listed) == sorted(score for scores in groups.values() for score in sorted(scores)[-40:])


def test_explain_ranks_among_what_predict_lists(run):
    model = kgtrain.load(run)
    last = model.predict("g1::1", "r0", top=999).to_pylist()[-1]
    assert model.explain("g1::1", "r0", last["tail"])["rank"] == last["rank"]


def test_an_untrained_name_is_refused_as_a_query(cli, run):
    write_tsv("asked.tsv", [("g0::1", "r0", "new"), ("g0::1", "r0", "g0::1")])
    for name, (command, *arguments) in [
        ("new", ["predict", "--head", "new", "--relation", "r0"]),
        ("new", ["predict", "--head", "g0::0", "--relation", "r0", "--tail", "new"]),
        ("unseen", ["predict", "--relation", "unseen"]),
        ("new", ["score", "asked.tsv"]),
        ("new", ["similar", "new"]),
        ("unseen", ["similar", "unseen", "--relations"]),
        ("new", ["explain", "g0::1", "r0", "new"]),
    ]:
        message = cli(command, run, *arguments, status=2).err
        assert f"'{name}'" in message
        assert "kgtrain update" in message
    assert "Skipped 1 of 2 triples" in cli("score", run, "asked.tsv", "--skip-unknown").err
    assert "such as 'new'" in cli("export", run, "--format", "tsv", "--out", "out").err


def test_an_untrained_name_is_no_candidate(run):
    model = kgtrain.load(run)
    assert model.predict("g0::0", "r0", ["new", "g7::0"])["tail"].to_pylist() == ["g7::0"]
    assert set(model.similar("g0::0", top=999)["neighbour"].to_pylist()) == set(model.entities) - {"g0::0", "new"}
    assert set(model.similar("r0", relations=True)["neighbour"].to_pylist()) == {"r1", "r2", "r3"}


def answerable(run):
    return set(kgtrain.load(run).predict("g1::1", "r1", top=999, known="keep")["tail"].to_pylist())


def test_a_row_counts_as_trained_if_the_model_that_it_came_from_had_trained_it(run):
    others = [triple for triple in planted_triples() if "g5::0" not in triple]
    data = write_splits("data", [("g5::0", "r0", "new"), ("newer", "r0", "g0::0"), *others])
    train(data, "child", f"init.run={run}", *QUICK)
    train(data, "grandchild", "init.run=child", *QUICK)
    train(data, "fresh", *QUICK)
    kgtrain.ensemble(["child", "fresh"], "joined")
    kgtrain.update(run, [("new", "r1", "g3::3")], "updated", kgtrain.load_config(None, QUICK))
    expected = {"child": {"g5::0"}, "grandchild": {"g5::0"}, "fresh": set(), "joined": set()}
    for name, trained in (expected | {"updated": {"g5::0", "new"}}).items():
        assert answerable(name) & {"g5::0", "new", "newer"} == trained, name

    Path("vectors.tsv").write_text("new" + "\t0.1" * 16 + "\n")
    train(data, "seeded", "init.vectors=vectors.tsv", *QUICK)
    assert answerable("seeded") & {"g5::0", "new", "newer"} == {"new"}


def test_a_model_without_triples_lists_everything_and_so_does_its_update(cli):
    shutil.copytree(ROOT / "tests/stored_runs/imported-format-2", "whole")
    cli("export", "whole", "--format", "dglke", "--out", "saved")
    cli("import", "saved", "--out", "bare")
    model = kgtrain.load("bare")
    (first, second, *_), (relation, *_) = model.entities, model.relations
    assert len(model.predict(first, relation, top=999)) == len(model.entities)
    kgtrain.update("bare", [(first, relation, second)], "updated", kgtrain.load_config(None, QUICK))
    assert len(kgtrain.load("updated").predict(second, relation, top=999)) == len(model.entities) - 1
