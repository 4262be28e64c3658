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
    first = cli("update", "old", "first.tsv", "--out", "a", *ON_CPU, "--json").json
    command = "update", "a", "second.tsv", "--out", "b", *ON_CPU, "--resume", "--json"
    assert cli(*command).json["steps"] == first["steps"]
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
    write_tsv("new.tsv", [("G0::0", "r0", "x")])
    command = "update", "old", "new.tsv", "--out", "new", *ON_CPU
    assert "Give them with data.nodes" in cli(*command, status=2).err
    Path("nodes.tsv").unlink()
    write_tsv("more.tsv", [("id", "name", "kind"), ("x", "Ex", "g1")])
    cli(*command, "data.nodes=more.tsv")
    model = kgtrain.load("new")
    assert named("new")["train"][-1] == ("g0::0", "r0", "x")
    assert (model.labels, model.types[-1]) == ([*kgtrain.load("old").labels, "Ex"], "g1")


def test_a_new_id_is_not_taken_for_an_old_label_and_a_typed_name_needs_no_row(cli, small_data):
    names = sorted({end for triple in planted_triples() for end in triple[::2]})
    write_tsv("nodes.tsv", [("id", "name", "kind"), *((name, name.upper(), name[:2]) for name in names)])
    train(small_data, "old", "data.nodes=nodes.tsv")
    write_tsv("new.tsv", [("G0::0", "r0", "G0::1")])
    write_tsv("more.tsv", [("id", "name", "kind"), ("G0::0", "A namesake", "g0")])
    assert "'G0::1' for 'g0::1'" in cli("update", "old", "new.tsv", "data.nodes=more.tsv", "--out", "a", *ON_CPU).err
    assert named("a")["train"][-1] == ("G0::0", "r0", "g0::1")
    write_tsv("new.tsv", [("g2::new", "r0", "g0::1")])
    assert "no row for any new entity" in cli("update", "old", "new.tsv", "--out", "b", *ON_CPU).err
    assert kgtrain.load("b").types[-1] == "g2"


def test_surprises_are_named(cli, old, small_data):
    head, relation, tail = old["test"][0]
    write_tsv("reverse.tsv", [(tail, relation, head)])
    assert "the reverse of 1 held-out triple" in cli("update", "old", "reverse.tsv", "--out", "a", *ON_CPU).err
    assert "adds no triple" in cli("update", "old", small_data, "--out", "b", *ON_CPU).err
    assert named("b") == old
    assert "data.seed cannot be set" in cli("update", "old", "reverse.tsv", "--out", "c", "data.seed=3", status=2).err
    assert "would change the run" in cli("update", "old", "reverse.tsv", "--out", "old", "--overwrite", status=2).err
    assert "--init-from" in cli("train", "--data", small_data, *settings("init.graph=true"), status=2).err
    assert saved("old")["entity"].shape == (60, 16)
