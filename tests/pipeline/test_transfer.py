"""`--freeze relations`: a whole new graph gets the relations, rules and combiner of an old run."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ON_CPU, read_tsv, saved, train, workplace_triples, write_splits, write_tsv

import kgtrain

NEW = [(f"new {head}", relation, f"new {tail}") for head, relation, tail in workplace_triples(people=100, seed=1)]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transfer")
    data = write_splits(folder / "data", workplace_triples(people=150), held_out=70)
    assert train(data, folder / "run", "rerank.longest=2", "rerank.hidden=8", rerank=True)["rerank"]["used"]
    return folder / "run"


def transfer(cli, old, data, *more, out="run"):
    flags = "--init-from", old, "--freeze", "relations", "--out", out
    return cli("train", "--data", data, *flags, "train.steps=40", *ON_CPU, *more, "--json")


def combiner(run):
    (file,) = Path(run, "reranker").iterdir()
    return {name: array.tobytes() for name, array in np.load(file).items() if name.startswith("combiner.")}


def test_it_needs_no_held_out_triples_and_trains_only_what_is_new(cli, old):
    homes = [triple for triple in NEW if triple[1] == "lives in"][:30]
    likes = [(f"new p::{n}", "likes", f"new p::{n + 1}") for n in range(20)]
    known = [triple for triple in likes + NEW if triple not in homes and triple[1] != "knows"]
    finished = transfer(cli, old, write_tsv("new.tsv", known), "data.split=false")
    assert finished.json["init"]["new_relations"] == ["likes"]
    assert "'likes'" in finished.err
    before, after = saved(old)["relation"], saved("run")["relation"]
    assert after[: len(before)].tobytes() == before.tobytes()
    assert np.abs(after[len(before) :]).mean() > 0.01
    assert combiner("run") == combiner(old) != {}
    model = kgtrain.load("run")
    mrrs = [model.evaluate(triples=homes, side="tail", rerank=rerank, skip_unknown=True)["mrr"] for rerank in (1, 0)]
    assert mrrs[0] > max(0.7, mrrs[1] + 0.2)
    assert transfer(cli, old, "new.tsv", "data.split=false", "--resume").json["steps"] == 40


def test_its_held_out_triples_choose_nothing_and_so_all_count(cli, old):
    result = transfer(cli, old, data := write_splits("data", NEW, held_out=40), "--rerank").json
    valid, test = (read_tsv(data / f"{split}.tsv") for split in ("valid", "test"))
    both = cli("eval", "run", "--triples", write_tsv("both.tsv", valid + test), "--json").json
    assert (both["queries"], both["left_out"]) == (160, 0)
    assert both["mrr"] == pytest.approx((result["valid"]["mrr"] + result["test"]["mrr"]) / 2)
    shutil.copytree(data, "other")
    write_tsv("other/valid.tsv", valid[:5])
    transfer(cli, old, "other", out="again")
    assert saved("again")["entity"].tobytes() == saved("run")["entity"].tobytes()
    cli("rerank", "run", "rerank.longest=2")
    assert cli("eval", "run", "--triples", "both.tsv", "--json").json["left_out"] == 40


def test_equal_names_are_other_entities_and_what_the_old_run_learned_is_left_out(cli, old):
    triples = workplace_triples(people=150)
    result = transfer(cli, old, write_splits("data", triples[200:] + triples[:200], held_out=40)).json
    assert result["init"]["entities"]["kept"] == 0
    assert result["valid"] is result["test"] is None


def test_the_folder_of_ilpc_works_as_it_is(cli):
    Path("ilpc").mkdir()
    parts = {"train": workplace_triples(), "inference": NEW[80:], "inference_validation": NEW[:40]}
    for name, triples in (parts | {"inference_test": NEW[40:80]}).items():
        write_tsv(f"ilpc/{name}.txt", triples)
    assert train("ilpc", "old", "rerank.longest=2", rerank=True)["rerank"]["used"]
    result = transfer(cli, "old", "ilpc").json
    assert (result["test"]["queries"], result["test"]["reranked"]) == (80, True)
    assert all(name.startswith("new ") for name in kgtrain.load("run").entities)


def test_a_graph_with_other_relations_is_refused(cli, old):
    data = write_tsv("new.tsv", [(head, relation.upper(), tail) for head, relation, tail in NEW])
    flags = "--data", data, "--init-from", old, "--out", "run"
    assert "no relation has a name" in cli("train", *flags, "--freeze", "relations", status=2).err
    assert "--freeze relations" in cli("train", *flags, status=2).err
