"""No metric counts what a model has learned, and no test triple has a say in what is chosen."""

import json
from pathlib import Path

import numpy as np
import pytest
from oracles import SlowModel
from support import (
    ON_CPU,
    events,
    planted_triples,
    read_tsv,
    train,
    workplace_triples,
    write_splits,
    write_tsv,
)

import kgtrain
from kgtrain.kg.graph import KnowledgeGraph, names_array
from kgtrain.kg.learned import hashed
from kgtrain.runs.integrity import sealed

TRIPLES = planted_triples()


def folder(name, **splits):
    Path(name).mkdir()
    for split, triples in splits.items():
        write_tsv(f"{name}/{split}.tsv", triples)
    return name


def named(run):
    model = SlowModel(run)
    return {
        split: [(model.entities[h], model.relations[r], model.entities[t]) for h, r, t in triples]
        for split, triples in model.splits.items()
    }


def slow_mrr(run, triples, known=None, **protocol):
    model = SlowModel(run)

    def ids(some):
        return [(model.entities.index(h), model.relations.index(r), model.entities.index(t)) for h, r, t in some]

    model.known = model.known if known is None else set(ids(known))
    return pytest.approx((1 / model.ranks(ids(triples), **protocol)).mean())


def test_the_stored_hash_is_fnv_1a():
    graph = KnowledgeGraph(names_array(["", "foobar"]), names_array(["a"]), np.array([[1, 0, 0]]))
    assert hashed(graph, graph.train).tolist() == [[0x85944171F73967E8, 0xAF63DC4C8601EC8C, 0xCBF29CE484222325]]


def test_copies_of_training_and_validation_triples_are_left_out(cli):
    valid, test, training = TRIPLES[:50], TRIPLES[50:100], TRIPLES[100:]
    data = folder("data", train=training, valid=training[:3] + valid, test=training[:20] + valid[:5] + test)
    trained = train(data, "run")
    given = cli("eval", "run", "--triples", "data/test.tsv", "--json").json
    for result in (trained["test"], cli("eval", "run", "--json").json, given):
        assert (result["left_out"], result["queries"], result["mrr"]) == (25, 100, slow_mrr("run", test))
    given = cli("eval", "run", "--triples", "data/valid.tsv", "--json").json
    for result in (trained["valid"], events("run", "validation")[-1], given):
        assert (result["left_out"], result["queries"]) == (3, 100)
    assert given["mrr"] == slow_mrr("run", valid, training + valid)
    assert cli("calibrate", "run", "--json").json["true"] <= 10 * len(valid)
    assert "left out: 25 triples that the model has learned" in cli("eval", "run").out
    assert "25 triples that the model has learned" in Path(cli("report", "run").out.strip()).read_text()
    assert cli("eval", "run", "--split", "train", "--json").json["queries"] == 2 * len(training)
    assert "--split train" in cli("eval", "run", "--triples", "data/train.tsv", status=2).err

    # Only the lists of the triples that are left out have a competitor.
    write_tsv("lists.tsv", [["g0::0", "g5::0"]] * 25 + [[tail] for _, _, tail in test])
    listed = cli("eval", "run", "--tail-candidates", "lists.tsv", "--json").json
    assert (listed["queries"], listed["mrr"], listed["protocol"]["entities"]) == (50, 1, 1)


def test_what_any_ancestor_or_member_learned_is_left_out(cli):
    train(write_splits("first", TRIPLES), "a")
    # The run between the two lacks a relation, and so cannot hold its triples as ids.
    other = planted_triples(seed=1)
    train(folder("second", train=[triple for triple in other[120:] if triple[1] != "r0"]), "b", "init.run=a")
    grandchild = train(write_splits("third", other), "c", "init.run=b")
    write_tsv("new.tsv", [("g0::new", "r0", "g1::0")])
    updated = kgtrain.update("c", "new.tsv", "d", kgtrain.load_config(None, ON_CPU))
    train("third", "fresh")
    joined = kgtrain.ensemble(["fresh", "a"], "both")
    resumed = train("third", "c", "init.run=b", "train.steps=44", resume=True)
    unlearned = [triple for triple in other[60:120] if triple not in TRIPLES[120:]]
    compared = kgtrain.compare(["fresh", "c"])["runs"]
    for result in (grandchild["test"], updated["test"], joined["test"], resumed["test"], *compared):
        assert (result["left_out"], result["queries"]) == (60 - len(unlearned), 2 * len(unlearned))
    assert [row["mrr"] for row in compared] == [slow_mrr(run, unlearned) for run in ("fresh", "c")]
    np.save("c/graph/inherited.npy", np.load("c/graph/inherited.npy")[1:])
    assert "damaged" in cli("eval", "c", status=2).err


def test_a_run_that_has_learned_all_its_held_out_triples_reports_no_metric(cli, small_data):
    train(folder("all", train=TRIPLES), "old", "data.split=false")
    finished = cli("train", "--data", small_data, "--init-from", "old", "--out", "new", *ON_CPU, "--json")
    assert (finished.json["valid"], finished.json["test"], events("new", "validation")) == (None, None, [])
    assert "none is left to rank" in finished.err
    for command in ("eval", "rerank", "calibrate"):
        cli(command, "new", status=2)


def test_a_warm_start_on_a_grown_file_keeps_the_split(cli):
    def with_inverses(triples):
        return triples + [(tail, f"{relation} back", head) for head, relation, tail in triples]

    train(write_tsv("all.tsv", TRIPLES[:900]), "old", "data.test_share=0.1", "train.seed=3")
    old = named("old")
    train(write_tsv("all.tsv", TRIPLES[::-1]), "new", "init.run=old")
    train("all.tsv", "new", "init.run=old", "train.steps=44", resume=True)
    train(write_tsv("both.tsv", with_inverses(TRIPLES)), "twice", "init.run=new")
    for split in ("valid", "test"):
        assert set(named("new")[split]) == set(old[split])
        assert set(named("twice")[split]) == set(with_inverses(old[split]))
    assert set(named("new")["train"]) == {*old["train"], *TRIPLES[900:]}
    assert train("all.tsv", "other", "init.run=old", "data.seed=4")["test"]["left_out"] > 20


def test_a_warm_start_keeps_the_question(small_data):
    write_tsv("among.txt", [(f"g{group}::{n}",) for group in range(6) for n in range(5)])
    old = train(small_data, "old", "eval.relations=[r1]", "eval.side=head", "eval.among=among.txt")
    Path("among.txt").unlink()
    assert train(small_data, "new", "init.run=old")["test"]["protocol"] == old["test"]["protocol"]
    protocol = train(small_data, "other", "init.run=old", "eval.side=both", "eval.relations=[]")["test"]["protocol"]
    assert (protocol["sides"], protocol["relations"]) == ("both", None)


def test_rows_without_a_record_are_said_to_be_of_unknown_origin(cli, small_data):
    train(small_data, "old")
    cli("export", "old", "--format", "tsv", "--out", "vectors.tsv")
    train(small_data, "seeded", "init.vectors=vectors.tsv")
    train(small_data, "child", "init.run=seeded")
    assert kgtrain.ensemble(["old", "child"], "both")["test"]["unknown_origin"].endswith("vectors.tsv")
    assert "of unknown origin" in cli("eval", "child").out
    train(small_data, "warm", "init.run=old")
    assert "unknown origin" not in cli("eval", "warm").out
    manifest = json.loads(Path("warm/run.json").read_text())
    del manifest["unknown_origin"]  # as an earlier version wrote it
    Path("warm/run.json").write_text(json.dumps(sealed(manifest)))
    assert "of unknown origin" in cli("eval", "warm").out
    Path("warm/run.json").write_text(json.dumps(sealed(manifest | {"leaked": {"test": 7}})))
    for command in (["compare"], ["ensemble", "--out", "refused"]):
        assert "had learned 7 of its" in cli(*command, "old", "warm", status=2).err


def test_the_mrr_without_twins_stands_beside_the_mrr(cli):
    valid, test, training = TRIPLES[:50], TRIPLES[50:100], TRIPLES[100:]
    inverses = [(tail, f"{relation} back", head) for head, relation, tail in training + test[:30]]
    train(folder("twinned", train=training + inverses, valid=valid, test=test), "old")
    train(folder("plain", train=training, valid=valid, test=test), "new", "init.run=old")
    for run in ("old", "new"):
        result = cli("eval", run, "--json").json
        assert (result["queries"], result["mrr"]) == (100, slow_mrr(run, test))
        assert result["without_twins"] == {"mrr": slow_mrr(run, test[30:]), "queries": 40}
        assert json.loads(Path(run, "results.json").read_text())["test"]["without_twins"] == result["without_twins"]
        assert f"without twins: MRR {result['without_twins']['mrr']:.4f} on 40 queries" in cli("eval", run).out


@pytest.mark.parametrize("typed", [[], ["data.type_separator=::"]])
def test_the_same_vectors_compare_as_equal_however_the_graph_has_grown(typed):
    train(write_splits("data", TRIPLES[:600]), "old", *typed)
    added = [*TRIPLES[600:], ("g0::new", "r0", "g1::0"), ("g0::0", "r9", "g1::new"), ("g0::0", "r0", "g1::new")]
    result = kgtrain.update("old", added, "new", kgtrain.load_config(None, [*ON_CPU, "init.freeze=all"]))
    compared = kgtrain.compare(["old", "new"])
    assert compared["differences"][0]["mrr"] == result["comparison"]["mrr"] == 0
    assert compared["runs"][0]["baseline"] == compared["runs"][1]["baseline"]
    assert result["comparison"]["old_mrr"] == slow_mrr("old", TRIPLES[60:120], TRIPLES)


def test_typed_ranks_are_the_places_in_the_lists_of_predict():
    generator = np.random.default_rng(0)
    owned = [f"pet::{n}" for n in range(4)] + [f"thing::{n}" for n in range(30)]
    triples = [(f"person::{n}", "owns", item) for n in range(30) for item in generator.permutation(owned)[:6].tolist()]
    test = [triple for triple in triples[::6] if triple[2].startswith("pet")][:3] + triples[1:30:6]
    training = [triple for triple in triples if triple not in test]
    odd = ("person::0", "owns", "person::1")
    train(folder("data", train=training, test=[*test, odd]), "run", "data.type_separator=::")
    model, places = kgtrain.load("run"), []
    for head, relation, tail in test:
        listed = model.predict(head, relation, top=100, known="keep")["tail"].to_pylist()
        places.append(1 + sum((head, relation, other) not in triples for other in listed[: listed.index(tail)]))
    result = model.evaluate(side="tail")
    assert result["mr"] == pytest.approx(np.mean([*places, len(model.entities)]))
    assert result["protocol"]["answers_of_other_types"] == 1


@pytest.mark.parametrize("more", [[], ["data.type_separator=::"], ["negatives.count=all", "loss.relation_weight=0.5"]])
def test_test_triples_change_neither_the_model_nor_its_validation(more):
    strangers = [(f"g{n % 14}::stranger{n}", f"r{n % 6}", "g1::0") for n in range(40)]
    results = [
        train(folder(f"{run}-data", train=TRIPLES[400:], valid=TRIPLES[:60], test=test), run, *more)
        for run, test in (("few", TRIPLES[60:70]), ("many", strangers + TRIPLES[60:400]))
    ]
    assert results[0]["valid"]["mrr"] == results[1]["valid"]["mrr"]
    few, many = ([event["mrr"] for event in events(run, "validation")] for run in ("few", "many"))
    assert few == many


def test_what_a_combiner_was_fitted_on_is_ranked_out_of_fold_or_left_out(cli):
    triples = workplace_triples()
    train(write_splits("data", triples, 150), "source")
    assert cli("rerank", "source", "rerank.hidden=0", "--json").json["used"]
    valid = cli("eval", "source", "--split", "valid", "--json").json
    assert cli("eval", "source", "--triples", "data/valid.tsv", "--json").json["mrr"] == valid["mrr"]
    test = read_tsv("data/test.tsv")
    train(folder("other", train=triples[300:], valid=triples[40:150], test=triples[:40] + test), "run")
    cli("rerank", "run", "--combiner-from", "source")
    for flags, left_out in (([], 40), (["--no-rerank"], 0), (["--split", "valid"], 0)):
        assert cli("eval", "run", *flags, "--json").json["left_out"] == left_out


def test_an_ensemble_takes_a_run_only_once(cli, small_data):
    train(small_data, "a")
    train(small_data, "b", "train.seed=1")
    assert "the same run" in cli("ensemble", "a", "b", "./a/", "--out", "x", status=2).err
    assert not Path("x").exists()


def test_another_runs_twins_give_nothing_away_in_an_ensemble_or_a_comparison():
    pairs = np.random.default_rng(0).integers(150, size=(1500, 2))
    both = [triple for a, b in pairs for triple in ((f"e{a}", "to", f"e{b}"), (f"e{b}", "from", f"e{a}"))]
    both = np.random.default_rng(1).permutation(sorted({*both})).tolist()
    long = "train.steps=600", "model.dim=64", "eval.every=0"
    train(write_tsv("all.tsv", both), "ours", *long)
    held_out = [triple for split in ("valid", "test") for triple in named("ours")[split] if triple[1] == "to"]
    rest = [triple for triple in both if tuple(triple) not in held_out]
    assert train(folder("given", train=rest, test=held_out), "theirs", *long)["test"]["mrr"] > 0.3
    # The other run has learned each test triple of the first, as it is or reversed.
    assert kgtrain.ensemble(["ours", "theirs"], "both")["test"] is None
    with pytest.raises(kgtrain.InputError, match="learned"):
        kgtrain.compare(["ours", "theirs"])
