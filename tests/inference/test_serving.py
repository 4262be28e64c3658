"""Hiding answers from `predict`, serving from a vector index, and listing rules."""

import os
from collections import defaultdict
from itertools import product
from pathlib import Path

import faiss
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read_tsv, settings, train, workplace_triples, write_splits, write_tsv

import kgtrain
from kgtrain.ranking import sweeping

FAISS_METRICS = {"dot": faiss.METRIC_INNER_PRODUCT, "l2": faiss.METRIC_L2, "l1": faiss.METRIC_L1}
PEOPLE = [f"p::{number}" for number in range(70)]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = write_splits(tmp_path_factory.mktemp("work"), workplace_triples(), held_out=120)
    train(folder, folder / "plain")
    train(folder, folder / "reranked", "data.type_separator=::", "rerank.effort=0.01", "rerank.hidden=0", rerank=True)
    kgtrain.ensemble(
        [folder / "plain", train(folder, folder / "other", "model.name=transe_l2")["run"]], folder / "mixed"
    )
    return folder


def lists_of(table):
    lists = defaultdict(list)
    for row in table.to_pylist():
        lists[row["head"]].append(row["tail"])
    return lists


@pytest.mark.parametrize("known", ["exclude-train", "keep", "exclude"])
@pytest.mark.parametrize("name", ["plain", "reranked", "mixed"])
def test_hidden_answers_make_room_for_the_next(work, name, known, monkeypatch):
    model = kgtrain.load(work / name)
    assert model.reranked == (name == "reranked")
    whole = lists_of(model.predict(PEOPLE, "lives in", top=1000, known="keep"))
    monkeypatch.setattr(sweeping, "_LEAST_SCORES", 1 if known == "exclude-train" else 2**62)
    triples = [(person, "lives in", town) for person in PEOPLE[::2] for town in whole[person][1:3]]
    entities = whole["p::1"][:3]
    splits = {"exclude-train": ["train"], "keep": [], "exclude": ["train", "valid", "test"]}[known]
    hidden = {*triples, *(triple for split in splits for triple in read_tsv(work / f"{split}.tsv"))}
    found = lists_of(model.predict(PEOPLE, "lives in", top=8, known=known, exclude=[*entities, *triples]))
    for person in PEOPLE:
        left = [town for town in whole[person] if town not in entities and (person, "lives in", town) not in hidden]
        assert found[person] == left[:8]
        assert len(found[person]) == 8


def test_exclude_train_hides_the_held_out_triples_that_a_warm_start_has_learned(work):
    resplit = write_splits("resplit", workplace_triples()[::-1])
    model = kgtrain.load(train(resplit, "warm", f"init.run={work / 'plain'}", "train.steps=1")["run"])
    learned = {*read_tsv(work / "train.tsv"), *read_tsv(resplit / "train.tsv")}
    test = [triple for triple in read_tsv(resplit / "test.tsv") if triple[1] == "knows"]
    found = lists_of(model.predict([head for head, _, _ in test], "knows", top=1000, known="exclude-train"))
    assert any(triple in learned for triple in test)
    assert [tail in found[head] for head, _, tail in test] == [triple not in learned for triple in test]


def test_exclusions_come_in_files_and_tables(cli, work):
    model, ask = (
        kgtrain.load(work / "plain"),
        ("predict", work / "plain", "--head", "p::1", "--relation", "knows", "--top", 2),
    )
    Path("shown.tsv").write_text(cli(*ask).out)
    best = model.predict("p::1", "knows", top=6)
    names = best["tail"].to_pylist()
    pq.write_table(best[:2].select([0, 1, 2]), "shown.parquet")
    listed, frame = write_tsv("names.txt", zip(names[:2])), pd.DataFrame({"item": names[:2]})
    reader, writer = os.pipe()
    os.write(writer, listed.read_bytes())
    os.close(writer)
    for source in (
        "shown.tsv",
        "shown.parquet",
        listed,
        f"/dev/fd/{reader}",
        best[:2],
        frame,
        frame["item"],
        pa.array(names[:2]),
        set(names[:2]),
    ):
        assert model.predict("p::1", "knows", top=4, exclude=source)["tail"].to_pylist() == names[2:]
    os.close(reader)
    files = "shown.tsv", write_tsv("third.txt", [names[2:3]]), write_tsv("empty.txt", [])
    rows = cli(*ask, *(word for file in files for word in ("--exclude", file)), "--json").json["predictions"]
    assert [row["tail"] for row in rows] == names[3:5]
    typo = write_tsv("typo.txt", [["p::1x"]])
    assert "entity 'p::1x'" in cli(*ask, "--exclude", typo, status=2).err
    assert cli(*ask, "--exclude", typo, "--skip-unknown").out == Path("shown.tsv").read_text()
    assert "missing.txt" in cli(*ask, "--exclude", "missing.txt", status=2).err
    head = model.predict(relation="knows", top=1)["head"][0].as_py()
    assert head not in model.predict(relation="knows", exclude=[head])["head"].to_pylist()


def test_a_name_of_three_words_is_an_entity():
    triples = [("a", "r", "New York City"), ("b", "r", "a"), ("c", "r", "b")]
    kgtrain.train(kgtrain.load_config(None, settings()), "run", data={"train": triples})
    found = kgtrain.load("run").predict("c", "r", known="keep", exclude=write_tsv("hide.txt", [["New York City"]]))
    assert sorted(found["tail"].to_pylist()) == ["a", "b"]


def check_against_faiss(run):
    model = kgtrain.load(run)
    index = faiss.IndexFlat(model.entity_vectors().shape[1], FAISS_METRICS[model.index_metric])
    index.add(model.entity_vectors())
    anchors, relations = ["g3::1", "g0::0", "g7::4"], ["r2", "r0"]
    for given, asked in (("head", "tail"), ("tail", "head")):
        _, found = index.search(model.query_vectors(**{given: anchors}, relation=relations), 11)
        served = [
            [name for name in np.take(model.entities, row) if name != anchor][:10]
            for (anchor, _), row in zip(product(anchors, relations), found, strict=True)
        ]
        listed = model.predict(**{given: anchors}, relation=relations, known="keep", rerank=False)[asked]
        assert np.ravel(served).tolist() == listed.to_pylist()


@pytest.mark.parametrize("reciprocal", ["true", "false"])
@pytest.mark.parametrize("name", ["transe_l1", "transe_l2", "rescal", "distmult", "complex", "tucker", "simple"])
def test_faiss_gives_the_order_of_predict(small_data, name, reciprocal):
    train(
        small_data,
        "run",
        f"model.name={name}",
        f"model.reciprocal={reciprocal}",
        "train.steps=3",
        "eval.every=0",
        "eval.final=false",
    )
    check_against_faiss("run")


@pytest.mark.parametrize("names", [("complex", "rescal"), ("transe_l1", "transe_l1")])
def test_faiss_serves_an_ensemble(small_data, names):
    for seed, name in enumerate(names):
        train(small_data, f"m{seed}", f"model.name={name}", f"train.seed={seed}", "train.steps=9")
    kgtrain.ensemble(["m0", "m1"], "both")
    check_against_faiss("both")


def test_what_cannot_be_served_says_why(small_data, work):
    reasons = {"model.name=rotate": "moduli", "model.name=transr": "projects", "model.score_clamp=5": "score_clamp"}
    runs = {train(small_data, reason, setting, "train.steps=1")["run"]: reason for setting, reason in reasons.items()}
    for run, reason in (runs | {work / "mixed": "ensemble"}).items():
        for ask in (lambda model: model.index_metric, lambda model: model.query_vectors("g0::0", "r0")):
            with pytest.raises(kgtrain.InputError, match=reason):
                ask(kgtrain.load(run))
    for slots in (("p::1", None, None), (None, "knows", None), ("p::1", "knows", "p::2")):
        with pytest.raises(kgtrain.InputError, match="either a head or a tail"):
            kgtrain.load(work / "plain").query_vectors(*slots)


@pytest.mark.parametrize("name", ["plain", "reranked"])
def test_rules_state_the_planted_one_with_true_counts_and_examples(cli, work, name):
    result = cli("rules", work / name, "--relation", "lives in", "--relation", "works at", "--top", 3, "--json").json
    assert result == kgtrain.load(work / name).rules(["lives in", "works at"], top=3)
    assert [rule["relation"] for rule in result["rules"]] == ["lives in"] * 3 + ["works at"] * 3
    best, facts = result["rules"][0], set(read_tsv(work / "train.tsv"))
    assert best["rule"] == "lives in(X, Y) <= works at(X, A), based in(A, Y)"
    x, a, y = ("p X", "f A", "t Y") if name == "reranked" else "XAY"
    assert best["words"] == f"If {x} [works at] {a} and {a} [based in] {y}, then {x} [lives in] {y}."
    towns = {head: tail for head, relation, tail in facts if relation == "based in"}
    held = sum((head, "lives in", towns.get(tail)) in facts for head, relation, tail in facts if relation == "works at")
    assert best["support"] == held
    for rule in result["rules"]:
        example = rule["example"]
        assert {tuple(example["triple"]), *map(tuple, example["triples"])} <= facts
        assert len({name for triple in example["triples"] for name in triple[::2]}) == len(example["triples"]) + 1
    overall = [rule["confidence"] for rule in kgtrain.load(work / name).rules(top=4)["rules"]]
    assert overall == sorted(overall, reverse=True)[:4]
    assert best["words"] in cli("rules", work / name).out
    assert "Did you mean 'knows'" in cli("rules", work / name, "--relation", "know", status=2).err


def test_excluded_triples_keep_their_direction_where_the_runs_columns_are_reversed():
    pairs = [(f"u{n}", "follows", f"u{(n * step + 1) % 20}") for n in range(20) for step in (3, 7)]
    train(write_tsv("all.tsv", pairs), "run", "data.columns=3,2,1", "data.split=false")
    model = kgtrain.load("run")
    first, *rest = model.predict("u1", "follows", top=4)["tail"].to_pylist()
    triple = "u1", "follows", first
    for hidden in (
        [triple],
        model.predict("u1", "follows", top=1),
        write_tsv("a.tsv", [("head", "relation", "tail"), triple]),
    ):
        assert model.predict("u1", "follows", top=3, exclude=hidden)["tail"].to_pylist() == rest
    with pytest.raises(kgtrain.InputError, match="Give them the header"):
        model.predict("u1", "follows", exclude=write_tsv("b.tsv", [triple]))
