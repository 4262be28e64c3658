"""However a run ends, results.json holds what the command printed."""

import json
from pathlib import Path

import pytest
from support import events, settings, workplace_triples, write_splits

SHORT = "rerank.longest=2", "rerank.hidden=0"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("workplaces"), workplace_triples(people=80), held_out=35)


def stored(run):
    return json.loads(Path(run, "results.json").read_text())


def test_training_re_ranking_and_joining_store_what_they_print_and_what_eval_measures(cli, data):
    commands = {
        "plain": ["train", "--data", data, *settings()],
        "reranked": ["train", "--data", data, "--rerank", *settings(*SHORT)],
        "joined": ["ensemble", "plain", "reranked"],
    }
    for run, command in commands.items():
        printed = cli(*command, "--out", run, "--json").json
        assert printed == stored(run)
        for split, logged in zip(("valid", "test"), events(run, "final")[-2:], strict=True):
            assert printed[split]["mrr"] == cli("eval", run, "--split", split, "--json").json["mrr"] == logged["mrr"]
            assert printed[split]["reranked"] == (run == "reranked")
    assert stored("reranked")["rerank"]["vectors"]["test"]["mrr"] == stored("plain")["test"]["mrr"]
    assert stored("reranked")["test"]["mrr"] > stored("plain")["test"]["mrr"] + 0.1
    assert cli("train", "--out", "reranked", "--resume", "--json").json["test"] == stored("reranked")["test"]


def test_a_new_re_ranker_leaves_no_metrics_of_the_old_one(cli, data):
    first = cli("train", "--data", data, "--out", "run", "--rerank", *settings(*SHORT), "--json").json
    printed, of_vectors = cli("rerank", "run", "rerank.longest=3", "--json").json, first["rerank"]["vectors"]
    assert stored("run")["rerank"] == printed | {"vectors": of_vectors}
    assert stored("run")["test"] == of_vectors["test"]
    again = cli("train", "--out", "run", "--resume", "--rerank", "--json").json
    assert again == stored("run")
    assert again["test"]["mrr"] == cli("eval", "run", "--json").json["mrr"]
    assert again["rerank"]["vectors"] == of_vectors
