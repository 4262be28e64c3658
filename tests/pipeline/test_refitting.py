"""A re-ranker and probabilities are fitted again as they were, by `rerank` and by `update`."""

import shutil
from pathlib import Path

import pytest
from support import ROOT, read_tsv, settings, train, workplace_triples, write_splits, write_tsv

import kgtrain

NEWS = [("p::new", "works at", "f::1"), ("p::new", "knows", "p::1")]
SETTINGS = {"longest": 2, "hidden": 0, "rules": 17}
UPDATE = "update", "run", "news.tsv", "train.steps=2", "--out", "grown", "--json"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder, triples = tmp_path_factory.mktemp("refitted"), workplace_triples(people=150)
    train(write_splits(folder / "data", triples, held_out=70), folder / "run")
    kgtrain.rerank(folder / "run", kgtrain.Config(rerank=SETTINGS))
    write_tsv(folder / "false.tsv", [(f"p::{n}", "works at", f"t::{n % 3}") for n in range(30)])
    kgtrain.calibrate(folder / "run", folder / "false.tsv", base_rate=0.2, skip_unknown=True)
    return folder


@pytest.fixture(autouse=True)
def _copied(_isolated, work):
    shutil.copytree(work / "run", "run")
    write_tsv("news.tsv", NEWS)


def settings_of(summary):
    return {key: (summary["settings"] | summary)[key] for key in ("longest", "hidden")} | {
        "rules": summary["settings"]["rules"]
    }


def test_a_second_rerank_keeps_the_settings_that_it_is_not_given():
    assert settings_of(kgtrain.rerank("run", kgtrain.Config(rerank={"rules": 18}))) == SETTINGS | {"rules": 18}
    assert settings_of(kgtrain.rerank("run")) == SETTINGS | {"rules": 18}


def test_so_does_one_of_a_run_that_did_not_record_them():
    before = kgtrain.load(shutil.copytree(ROOT / "tests/stored_runs/reranked-format-2", "old"))._run.fitted_reranker
    assert kgtrain.rerank("old")["settings"] == before.limits._asdict()


def test_an_update_fits_both_as_the_user_would_by_hand(cli, work):
    result = cli(*UPDATE).json
    assert result["test"]["reranked"]
    assert settings_of(result["rerank"]) == SETTINGS
    asked = [*read_tsv(work / "data/valid.tsv")[:9], ("p::new", "lives in", "t::1")]
    found = kgtrain.load("grown").score(asked, probability=True, skip_unknown=True)
    kgtrain.calibrate("grown", work / "false.tsv", base_rate=0.2, skip_unknown=True)
    assert kgtrain.load("grown").score(asked, probability=True, skip_unknown=True) == found


def test_an_update_that_was_stopped_before_that_needs_no_old_run(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kgtrain.pipeline.training.with_attachments", lambda results, _: results)
        cli(*UPDATE)
    shutil.rmtree("run")
    assert cli("train", "--resume", "--out", "grown", "--json").json["test"]["reranked"]
    assert "probability" in kgtrain.load("grown").predict("p::new").column_names


def test_a_damaged_re_ranker_is_refused_before_an_update_trains(cli):
    next(Path("run/reranker").iterdir()).write_bytes(b"PK")
    assert "kgtrain rerank" in cli(*UPDATE, status=2).err
    assert not Path("grown/run.json").exists()


def test_an_update_keeps_a_borrowed_combiner(cli):
    train(write_tsv("all.tsv", workplace_triples(people=150)), "whole", "data.split=false")
    kgtrain.rerank("whole", combiner_from="run")
    cli("update", "whole", *UPDATE[2:])
    assert kgtrain.load("grown").reranked


def test_an_open_query_lists_heads_of_the_right_kind_that_lack_an_answer(work):
    housed = {head for head, relation, _ in read_tsv(work / "data/train.tsv") if relation == "lives in"}
    heads = kgtrain.load("run").predict(relation="lives in", top=15)["head"].to_pylist()
    assert all(head.startswith("p::") and head not in housed for head in heads)


def test_repeating_a_finished_command_leaves_its_re_ranker_alone(cli, small_data):
    command = "train", "--data", small_data, "--rerank", "rerank.longest=2", *settings(), "--out", "again", "--resume"
    assert "Mining rules" in cli(*command).err
    assert "Mining rules" not in cli(*command).err
    assert "Mining rules" in cli(*command, "rerank.effort=0.5").err
