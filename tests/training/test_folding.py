"""Fold-in, through `extended`, `update --freeze all` and `eval --fold-in`."""

import shutil
import sys
from itertools import product

import numpy as np
import pytest
from support import MODEL_NAMES, ON_CPU, planted_triples, saved, train, workplace_triples, write_splits, write_tsv

import kgtrain
from kgtrain.evidence.adjacency import Adjacency
from kgtrain.kg.routes import hops_from_known

# A new member of group 3. Relation k leads to group 3 + k + 1, so r2 is never given, and must lead to group 6.
GIVEN = [("new", "r0", "g4::0"), ("new", "r1", "g5::1"), ("g2::3", "r0", "new"), ("g1::2", "r1", "new")]
CHAIN = [("second", "r0", "new"), ("second", "r0", "other"), ("other", "r1", "g5::0")]
ISLAND = [("lost", "r0", "gone")]


def groups(table, column="tail"):
    return {name.partition("::")[0] for name in table[column].to_pylist()}


@pytest.fixture(scope="module")
def planted(small_data, tmp_path_factory):
    train(small_data, run := tmp_path_factory.mktemp("folding") / "run", "train.steps=400", "eval.every=0")
    return run


@pytest.fixture(scope="module")
def reranked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folding")
    data = write_splits(folder / "data", workplace_triples(people=150), held_out=70)
    assert train(data, folder / "run", "data.type_separator=::", "rerank.longest=2", rerank=True)["rerank"]["used"]
    return folder / "run"


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_model_places_a_new_entity_and_keeps_its_old_rows(name):
    """Users like, see and buy the things of their own group. The new one has bought nothing yet."""
    relations, pairs = ("likes", "sees", "buys"), list(product(range(4), repeat=2))
    triples = [(f"u{group}::{a}", each, f"t{group}::{b}") for group in range(8) for a, b in pairs for each in relations]
    train(write_splits("data", triples, held_out=0), "run", f"model.name={name}", "train.steps=300", "model.dim=32")
    given = [("new", "likes", "t3::0"), ("new", "sees", "t3::1")]
    assert kgtrain.update("run", given, "grown", kgtrain.load_config(None, ON_CPU), freeze="all")["steps"] == 0
    before, after = saved("run"), saved("grown")
    assert all(after[table][: len(rows)].tobytes() == rows.tobytes() for table, rows in before.items())
    model, old = kgtrain.load("grown"), kgtrain.load("run")
    things, users = ([each for each in model.entities if each[0] in kinds] for kinds in ("t", "un"))
    assert groups(model.predict("new", "buys", things, top=3)) == {"t3"}
    assert "new" in model.predict(users, "buys", "t3::2", top=8, known="keep")["head"].to_pylist()
    np.testing.assert_allclose(old.extended(given).entity_vectors("new"), model.entity_vectors("new"), atol=1e-5)


def test_linked_new_entities_are_solved_together_and_an_island_gets_no_row(cli, planted):
    command = "update", planted, write_tsv("new.tsv", GIVEN + CHAIN + ISLAND), "--freeze", "all", "--out", "grown"
    finished = cli(*command, "--resume", "--json")
    assert finished.json["init"]["unreachable"] == ["lost", "gone"]
    assert "'lost', 'gone'" in finished.err
    assert cli(*command, "--resume", "--json").json["init"] == finished.json["init"]
    for model in (kgtrain.load("grown"), kgtrain.load(planted).extended(GIVEN + CHAIN + ISLAND)):
        assert set(model.entities[60:]) == {"new", "second", "other"}
        assert groups(model.predict("second", "r2", top=3)) == {"g5"}  # It is in group 2.


def test_hops_are_those_of_a_breadth_first_search():
    triples = np.random.default_rng(0).integers(60, size=(50, 3))
    hops = dict.fromkeys(range(5), 0)
    for distance in range(60):
        pairs = [pair for head, _, tail in triples.tolist() for pair in ((head, tail), (tail, head))]
        hops = {end: distance + 1 for start, end in pairs if hops.get(start) == distance} | hops
    assert hops_from_known(triples, 5, 55).tolist() == [hops.get(entity, -1) for entity in range(5, 60)]
    assert max(hops.values()) > 2


def test_a_plain_update_starts_from_the_same_rows(planted):
    kgtrain.update(planted, GIVEN, "grown", kgtrain.load_config(None, [*ON_CPU, "train.lr=1e-9", "train.steps=1"]))
    folded = kgtrain.load(planted).extended(GIVEN).entity_vectors("new")
    np.testing.assert_allclose(kgtrain.load("grown").entity_vectors("new"), folded, atol=1e-5)


def test_a_new_relation_is_trained_while_old_rows_stay(planted):
    more = [(f"g{group}::0", "same", f"g{group}::1") for group in range(12)]
    assert kgtrain.update(planted, GIVEN + more, "grown", kgtrain.load_config(None, ON_CPU), freeze="all")["steps"]
    before, after = saved(planted), saved("grown")
    assert all(after[table][: len(rows)].tobytes() == rows.tobytes() for table, rows in before.items())
    with pytest.raises(kgtrain.InputError, match="kgtrain update"):
        kgtrain.load(planted).extended(more)


def test_an_entity_that_was_only_held_out_gets_a_row():
    train(write_splits("data", [("new", "r3", "g7::0"), *planted_triples()]), "run", "train.steps=400")
    kgtrain.update("run", GIVEN, "grown", kgtrain.load_config(None, ON_CPU), freeze="all")
    for model in (kgtrain.load("grown"), kgtrain.load("run").extended(GIVEN)):
        assert groups(model.predict("new", "r2", top=3)) == {"g6"}


def test_the_re_ranker_works_at_once_and_alike_in_memory(cli, reranked):
    old = kgtrain.load(reranked)
    firm, town = (old.predict(None, "based in", top=1, known="keep").to_pylist()[0][end] for end in ("head", "tail"))
    given = [("p::new", "works at", firm), ("p::new", "knows", "p::3")]
    cli("update", reranked, write_tsv("new.tsv", given), "--freeze", "all", "--out", "grown")
    (before,), (after,) = ((folder / "reranker").iterdir() for folder in (reranked, type(reranked)("grown")))
    assert before.read_bytes() == after.read_bytes()
    stored, in_memory = kgtrain.load("grown"), old.extended(given[:1]).extended(given[1:])
    for model in (stored, old.extended(given), in_memory):
        assert model.predict("p::new", "lives in", top=1)["tail"].to_pylist() == [town]
        assert model.explain("p::new", "lives in", town)["paths"][0]["triples"] == [
            [*given[0]],
            [firm, "based in", town],
        ]
        assert firm not in model.predict("p::new", "works at", top=999)["tail"].to_pylist()
        assert model.types[-1] == "p"
    lists = [model.predict(None, "knows", "p::3", top=999, known="mark") for model in (stored, old.extended(given))]
    assert lists[0].drop_columns("score") == lists[1].drop_columns("score")
    assert old.extended(given).evaluate()["mrr"] == pytest.approx(stored.evaluate()["mrr"])
    assert "p::new" not in old.entities


def test_a_type_is_told_by_the_relations_or_must_be_given(small_data):
    write_tsv(
        "types.tsv", [(f"g{group}::{n}", "odd" if group % 2 else "even") for group in range(12) for n in range(5)]
    )
    train(small_data, "run", "data.types=types.tsv")
    with pytest.raises(kgtrain.InputError, match="do not tell its type"):
        kgtrain.load("run").extended(GIVEN)
    assert kgtrain.load("run").extended(GIVEN, types={"new": "odd"}).types[-1] == "odd"


def test_an_ensemble_is_extended_member_by_member(planted, small_data):
    train(small_data, "other", "model.name=transe_l2", "train.steps=400")
    kgtrain.ensemble([planted, "other"], "joined")
    rows = [kgtrain.load(run).extended(GIVEN).entity_vectors("new") for run in ("joined", planted, "other")]
    np.testing.assert_allclose(rows[0], np.concatenate(rows[1:]), atol=1e-4)
    assert groups(kgtrain.load("joined").extended(GIVEN).predict("new", "r2", top=3)) == {"g6"}


def test_a_longer_adjacency_is_that_of_all_triples():
    triples = np.random.default_rng(0).integers([30, 3, 30], size=(200, 3)).astype(np.int32)
    more = np.array([(31, 0, 3), (2, 1, 30), (31, 2, 30), triples[0]], np.int32)
    extended, whole = Adjacency.of(triples, 30).extended(more, 33), Adjacency.of(np.concatenate([triples, more]), 33)
    assert all(map(np.array_equal, extended, whole))


def test_trust_is_measured_by_the_triples_given_and_is_at_chance_on_noise(cli, planted):
    shutil.copytree(planted, "run")
    finished = cli("update", "run", write_tsv("new.tsv", GIVEN), "--freeze", "all", "--out", "grown")
    assert "triples given" in finished.out
    rows = cli("eval", "run", "--fold-in", "--json").json["fold_in"]
    assert [row["triples"] for row in rows] == [1, 2, 3, 5, 10]
    assert 0.3 < rows[0]["mrr"] < rows[-1]["mrr"] + 0.05
    assert rows[-1]["trained_mrr"] == pytest.approx(cli("eval", "run", "--json").json["mrr"])
    noise = np.unique(np.random.default_rng(0).integers([200, 3, 200], size=(2000, 3)), axis=0)
    train(write_splits("noise", np.random.default_rng(0).permutation(noise).tolist(), 150), "noisy", "train.steps=400")
    assert all(row["mrr"] < 0.06 for row in cli("eval", "noisy", "--fold-in", "--json").json["fold_in"])


@pytest.mark.parametrize("name", ["complex", "transe_l2"])
def test_the_heavier_triple_places_a_new_entity(name):
    weighted = [("head", "relation", "tail", "stars"), *((*triple, 1) for triple in planted_triples())]
    train(
        write_tsv("old.tsv", weighted),
        "old",
        f"model.name={name}",
        "data.weight=stars",
        "train.steps=100",
        "eval.every=0",
    )
    pulls = [("x", "g4::0", 50), ("x", "g9::0", 0.01), ("y", "g4::0", 0.01), ("y", "g9::0", 50)]
    write_tsv("new.tsv", [weighted[0], *((head, "r0", tail, weight) for head, tail, weight in pulls), (*ISLAND[0], 1)])
    kgtrain.update("old", "new.tsv", "new", kgtrain.load_config(None, [*ON_CPU, "init.freeze=all"]))
    alone = kgtrain.load("old").extended([("x", "r0", "g4::0"), ("y", "r0", "g9::0")]).entity_vectors(["x", "y"])
    for model in (kgtrain.load("new"), kgtrain.load("old").extended("new.tsv")):
        errors = np.linalg.norm(model.entity_vectors(["x", "y"]) - alone, axis=1)
        assert errors.max() < 0.2 * np.linalg.norm(alone[0] - alone[1])


def test_a_model_can_be_extended_again_and_again(planted):
    model = first = kgtrain.load(planted).extended(GIVEN)
    for number in range(sys.getrecursionlimit() // 2):
        model = model.extended([(f"visitor {number}", "r0", "new")] if number % 50 == 0 else [])
    assert groups(model.predict("visitor 100", "r1", top=3)) == {"g4"}
    np.testing.assert_array_equal(model.entity_vectors("new"), first.entity_vectors("new"))
    assert "visitor 0" not in first.entities
