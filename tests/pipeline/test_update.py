"""`kgtrain update`: a run's graph grows, and its held-out triples stay out of training."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from oracles import SlowModel
from support import (
    ON_CPU,
    assert_same_model,
    planted_triples,
    read_tsv,
    saved,
    settings,
    train,
    write_splits,
    write_tsv,
)

import kgtrain


def named(run):
    slow = SlowModel(run)
    return {
        split: [
            (slow.entities[head], slow.relations[relation], slow.entities[tail]) for head, relation, tail in triples
        ]
        for split, triples in slow.splits.items()
    }


def settings_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


@pytest.fixture
def old(small_data):
    train(small_data, "old", "data.type_separator=::", "model.name=distmult", "eval.side=tail", "train.lr=0.3")
    return named("old")


NEW = [("g0::new", "r0", f"g1::{n}") for n in range(5)] + [("g2::0", "fresh", "other::new")]


def test_the_graph_grows_and_nothing_held_out_leaks(cli, old):
    write_tsv("new.tsv", [*old["test"][:3], *NEW, NEW[0], *old["train"][:4], old["valid"][0]])
    before = {path: path.read_bytes() for path in Path("old").rglob("*") if path.is_file()}
    result = cli("update", "old", "new.tsv", "--out", "new", *ON_CPU, "--json").json
    assert named("new") == old | {"train": old["train"] + NEW}
    assert result["init"]["triples"] == {"kept": len(old["train"]), "added": 6, "known": 4, "held_out": 4}
    assert result["init"]["entities"] == {"kept": 60, "added": 2, "dropped": 0}
    assert before == {path: path.read_bytes() for path in before}
    model = kgtrain.load("new")
    assert model.entities[:60] == kgtrain.load("old").entities
    assert model.types[60:] == ["g0", "other"]
    for section in ("model", "loss", "penalty", "negatives"):
        assert settings_of("new")[section] == settings_of("old")[section]
    assert (settings_of("new")["train"]["lr"], result["test"]["protocol"]["sides"]) == (0.3, "tail")
    assert result["steps"] < 40 / 3

    cli("train", "--config", "new/config.yaml", "--out", "again")
    kgtrain.update("old", read_tsv("new.tsv"), "from-python", kgtrain.load_config(None, ON_CPU))
    assert_same_model("new", "again")
    assert_same_model("new", "from-python")


def test_updates_follow_one_another_and_resume(cli, old):
    write_tsv("first.tsv", NEW[:3])
    write_tsv("second.tsv", [*NEW, old["test"][0]])
    cli("update", "old", "first.tsv", "--out", "a", *ON_CPU)
    command = "update", "a", "second.tsv", "--out", "b", *ON_CPU, "--resume", "--json"
    first = cli(*command).json
    assert named("b") == old | {"train": old["train"] + NEW}
    assert cli(*command, "train.epochs=3").json["resumed_from_step"] == first["steps"]
    write_tsv("second.tsv", [("g0::0", "r0", "g0::later")])
    assert "the input has changed" in cli(*command, status=2).err


def test_a_new_entity_learns_its_place():
    triples = planted_triples()
    write_splits("before", [triple for triple in triples if "g3::0" not in triple])
    train("before", "old", "train.steps=600")
    new = [triple for triple in triples if "g3::0" in triple]
    kgtrain.update("old", new[8:], "new", kgtrain.load_config(None, ON_CPU))
    assert kgtrain.load("new").evaluate(triples=new[:8])["mrr"] > 0.8


@pytest.mark.parametrize("kind", ["pairs", "entities"])
def test_the_old_splits_rule_covers_new_triples(cli, kind):
    write_tsv("all.tsv", planted_triples())
    rule = ["data.split_pairs=true"] if kind == "pairs" else ["data.split_type=g0", "data.split_relations=r0"]
    train("all.tsv", "old", "data.type_separator=::", *rule)
    old = named("old")
    head, _, tail = old["test"][0]
    held = head if head.startswith("g0") else tail
    leak, fine = (
        ((tail, "r3", head), (head, "r3", head)) if kind == "pairs" else ((held, "r0", "g7::0"), (held, "r1", held))
    )
    write_tsv("new.tsv", [leak, fine])
    cli("update", "old", "new.tsv", "--out", "new", *ON_CPU)
    assert named("new") == old | {"train": [*old["train"], fine]}


@pytest.mark.parametrize("made_by", ["train", "split", "the user"])
def test_twins_of_held_out_triples_stay_out_of_a_split_of_kgtrains(cli, made_by):
    triples = planted_triples()
    triples += [triple[::-1] for triple in triples if triple[1] == "r1"]
    if made_by == "the user":
        write_splits("data", triples)
    else:
        write_tsv("data" if made_by == "train" else "all.tsv", triples)
    if made_by == "split":
        cli("split", "all.tsv", "--out", "data")
    train("data", "old", "train.steps=1")
    old = named("old")
    facts = {split: [(tail, "back", head) for head, relation, tail in old[split] if relation == "r0"] for split in old}
    write_tsv("new.tsv", new := [*facts["train"], *facts["valid"], *facts["test"]])
    command = "update", "old", "new.tsv", "--out", "new", "train.steps=1", *ON_CPU, "--resume"
    cli(*command)
    assert len(new) > len(facts["train"])
    assert named("new") == old | {"train": old["train"] + (new if made_by == "the user" else facts["train"])}
    cli(*command)


@pytest.mark.parametrize("top", [[("from", "how", "whom")], [("made", "on", "Monday"), ("by", "an", "export")]])
def test_the_runs_header_and_skipped_lines_cost_a_file_without_them_no_triple(cli, top):
    setting = "data.header=true" if len(top) == 1 else "data.skip=2"
    train(write_tsv("all.tsv", [*top, *planted_triples()]), "old", setting, "train.steps=1")
    for number, rows in enumerate([NEW, [*top, *NEW], NEW[::-1], [("a", "b", "c")]]):
        cli("update", "old", write_tsv("new.tsv", rows), "--out", f"new{number}", "train.steps=1", *ON_CPU)
        assert named(f"new{number}")["train"] == named("old")["train"] + [row for row in rows if row not in top]
    cli("update", "old", write_tsv("new.tsv", NEW), "--out", "told", setting, "train.steps=1", *ON_CPU)
    assert named("told")["train"] == named("old")["train"] + NEW[len(top) :]


def test_blank_nodes_of_another_document_are_other_nodes(cli):
    first = "".join(f"_:b{n % 4} <urn:likes> <urn:e{n}> .\n" for n in range(12))
    Path("first.nt").write_text(first)
    train("first.nt", "old", "data.split=false", "train.steps=1")

    def update(text, out):
        Path("new.nt").write_text(text)
        cli("update", "old", "new.nt", "--out", out, "train.steps=1", *ON_CPU, "--resume")
        return named(out)["train"][12:]

    other = "_:b0 <urn:likes> <urn:e1> .\n_:b0 <urn:knows> _:c .\n"
    added = update(other, "other")
    assert added[0][0] == added[1][0] not in kgtrain.load("old").entities
    assert update(other, "other") == added
    assert update(first + other, "grown") == [("_:b0", "urn:likes", "urn:e1"), ("_:b0", "urn:knows", "_:c")]


def test_a_known_triple_takes_its_new_weight(cli):
    triples, header = planted_triples(), ("head", "relation", "tail", "weight")
    train(write_tsv("all.tsv", [header, *((*triple, 2) for triple in triples)]), "old", "data.split=false")
    write_tsv("new.tsv", [header, (*NEW[0], 3), (*triples[5], 7), (*triples[1], 0.25), (*triples[1], 0.25)])
    cli("update", "old", "new.tsv", "--out", "new", *ON_CPU)
    assert np.load("new/graph/weights.npy").tolist() == [2, 0.5, 2, 2, 2, 7, *[2] * 1194, 3]


def test_new_triples_are_read_as_the_old_ones_were(cli):
    write_tsv("all.tsv", [(head, tail, relation, 2) for head, relation, tail in planted_triples()])
    train("all.tsv", "old", "data.columns=1,3,2", "data.weight=4")
    write_tsv("new.tsv", [("g0::0", "x", "r0", 0.5)])
    assert "data.columns=" in cli("update", "old", "new.tsv", "--out", "new", *ON_CPU).err
    assert named("new")["train"][-1] == ("g0::0", "r0", "x")
    assert np.load("new/graph/weights.npy")[-2:].tolist() == [2, 0.5]
    assert "the new ones have none" in cli("update", "old", "new.tsv", "--out", "b", "data.weight=none", status=2).err


def test_new_entities_need_types_and_old_ones_keep_their_labels(cli, small_data):
    names = sorted({end for triple in planted_triples() for end in triple[::2]})
    write_tsv("nodes.tsv", [("id", "name", "kind"), *((name, name.upper(), name[:2]) for name in names)])
    train(small_data, "old", "data.nodes=nodes.tsv")
    write_tsv("new.tsv", [("g0::0", "r0", "x")])
    command = "update", "old", "new.tsv", "--out", "new", *ON_CPU
    assert "Give them with data.nodes" in cli(*command, status=2).err
    Path("nodes.tsv").unlink()
    write_tsv("more.tsv", [("id", "name", "kind"), ("x", "Ex", "g1")])
    cli(*command, "data.nodes=more.tsv")
    model = kgtrain.load("new")
    assert named("new")["train"][-1] == ("g0::0", "r0", "x")
    assert (model.labels, model.types[-1]) == ([*kgtrain.load("old").labels, "Ex"], "g1")


def test_a_new_name_is_never_an_old_label_and_old_entities_take_their_new_rows(cli, small_data):
    names = sorted({end for triple in planted_triples() for end in triple[::2]})
    write_tsv("nodes.tsv", [("id", "name", "kind"), *((name, name.upper(), name[:2]) for name in names)])
    train(small_data, "old", "data.nodes=nodes.tsv")
    write_tsv("new.tsv", [("G0::0", "r0", "G0::1")])
    rows = [("G0::0", "A namesake", "g0"), ("g3::0", "Renamed", "g3"), ("g3::1", "", "g4")]
    write_tsv("more.tsv", [("id", "name", "kind"), *rows])
    assert "write its id, 'g0::0'" in cli("update", "old", "new.tsv", "data.nodes=more.tsv", "--out", "a", *ON_CPU).err
    assert named("a")["train"][-1] == ("G0::0", "r0", "G0::1")
    model = kgtrain.load("a")
    details = dict(zip(model.entities, zip(model.labels, model.types, strict=True), strict=True))
    assert [details[f"g3::{n}"] for n in range(3)] == [("Renamed", "g3"), ("G3::1", "g4"), ("G3::2", "g3")]
    write_tsv("new.tsv", [("g2::new", "r0", "g0::1")])
    assert "no row for any new entity" in cli("update", "old", "new.tsv", "--out", "b", *ON_CPU).err
    assert kgtrain.load("b").types[-1] == "g2"


@pytest.mark.parametrize("how", [(), ("parallel.workers=2", "parallel.partition_relations=true")])
def test_an_update_of_less_than_an_epoch_trains_on_every_new_triple_and_some_old_ones(how):
    """Each triple has a relation of its own, whose sums of squared gradients show whether it was trained on."""
    triples = [(f"e{n % 50}", f"r{n}", f"e{(7 * n + 1) % 50}") for n in range(1020)]
    given = "data.split=false", "model.dim=8", "train.batch_size=16", "loss.relation_weight=0", *ON_CPU
    kgtrain.train(kgtrain.load_config(None, [*given, "train.epochs=4"]), "old", data=triples[:1000])
    kgtrain.update("old", triples[1000:], "new", kgtrain.load_config(None, [*ON_CPU, *how]))
    before, after = (saved(run, "checkpoints")["relation.accumulators"].reshape(-1, 2, 8) for run in ("old", "new"))
    assert (after[1000:].sum(2) > 0).all()
    growth = after[:1000].sum((1, 2)) / before.sum((1, 2))
    assert (growth > 1.0001 * growth.min()).sum() == pytest.approx(1000 * 4 * 3 * 20 / 1020, abs=10)


def test_triples_that_came_while_the_rows_were_frozen_stay_new_and_a_longer_update_takes_all():
    def updated(run, triples, out, *overrides, **options):
        config = kgtrain.load_config(None, [*ON_CPU, *overrides])
        return kgtrain.update(run, triples, out, config, **options)["steps"]

    triples = planted_triples()
    given = "data.split=false", "model.dim=8", "train.batch_size=16", "train.epochs=2", *ON_CPU
    kgtrain.train(kgtrain.load_config(None, given), "old", data=triples[:1140])
    at_once = updated("old", triples[1140:], "at-once")
    assert updated("old", triples[1140:1170], "frozen", "init.freeze=all") == 0
    assert updated("frozen", triples[1170:1199], "frozen-again", "init.freeze=all") == 0
    assert updated("frozen-again", triples[1199:], "thawed") == at_once < 2 * 1200 / 16 / 2
    assert_same_model("thawed", "at-once")
    assert updated("old", triples[1140:], "at-once", "train.epochs=2", resume=True) == 2 * 2 * 1200 / 16


def test_surprises_are_named(cli, old, small_data):
    write_tsv("new.tsv", NEW)
    assert "adds no triple" in cli("update", "old", small_data, "--out", "b", *ON_CPU).err
    assert named("b") == old
    assert "data.seed cannot be set" in cli("update", "old", "new.tsv", "--out", "c", "data.seed=3", status=2).err
    assert "would change the run" in cli("update", "old", "new.tsv", "--out", "old", "--overwrite", status=2).err
    assert "--init-from" in cli("train", "--data", small_data, *settings("init.graph=true"), status=2).err
    assert saved("old")["entity"].shape == (60, 16)


def test_adagrads_sums_do_not_grow_from_update_to_update(small_data):
    train(small_data, "0", "eval.final=false")
    config = kgtrain.load_config(None, [*ON_CPU, "train.steps=40", "eval.every=0"])
    for number in range(6):
        kgtrain.update(str(number), None, str(number + 1), config, remove=[])
    third, last = (saved(run, "checkpoints")["entity.accumulators"].mean() for run in "36")
    assert last < 1.25 * third


@pytest.mark.parametrize(("model", "steps", "scale"), [("complex", 40, 0.8), ("complex", 5, 1), ("transe_l2", 40, 1)])
def test_only_products_that_train_an_epoch_start_smaller_and_drift_is_from_the_old_rows(
    small_data, model, steps, scale
):
    train(small_data, "old", f"model.name={model}", "eval.final=false")
    result = kgtrain.update("old", None, "new", kgtrain.load_config(None, [*ON_CPU, f"train.steps={steps}"]), remove=[])
    old, new = saved("old")["entity"], saved("new")["entity"]
    np.testing.assert_allclose(saved("new", "origin")["entity"], scale * old, rtol=1e-6)
    moved = np.linalg.norm(new - old) / np.linalg.norm(old)
    assert result["init"]["drift"]["relative_distance"] == pytest.approx(moved, rel=1e-4)
