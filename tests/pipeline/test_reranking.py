"""The re-ranker: its order under types and lists, honesty about held-out triples, and its life in a run folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import MODEL_NAMES, ROOT, read_tsv, run, settings, train, workplace_triples, write_splits, write_tsv

import kgtrain
from kgtrain.evidence.fitting import is_more_than_luck
from kgtrain.evidence.reranker import folds_of
from kgtrain.runs.folder import RunFolder

SHORT = "rerank.longest=2", "rerank.hidden=0"
TYPED = "data.type_separator=::"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("workplaces"), workplace_triples(people=150), held_out=70)


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranked")
    for name, how in (("plain", ["rerank.longest=3", "rerank.hidden=8"]), ("typed", [TYPED, "rerank.longest=2"])):
        assert train(data, folder / name, *how, rerank=True)["rerank"]["used"]
    return folder


def stored(folder):
    (file,) = Path(folder, "reranker").iterdir()
    return dict(np.load(file, allow_pickle=False))


def is_sensible(triple):
    return triple[0] != triple[2] or triple[1] == "knows"


def scores_of_all(model, triples, side):
    """(n, entities) from `score`."""
    every = [(h, r, other) if side == "tail" else (other, r, t) for h, r, t in triples for other in model.entities]
    return model.score(every, side=side)["score"].to_numpy().reshape(len(triples), -1)


@pytest.mark.parametrize("name", ["plain", "typed"])
def test_the_ranks_worked_out_from_scores_are_those_of_eval_and_explain(data, runs, name):
    model, test = kgtrain.load(runs / name), read_tsv(data / "test.tsv")
    known = {triple for file in data.glob("*.tsv") for triple in read_tsv(file)}
    scores = {side: scores_of_all(model, test, side) for side in ("tail", "head")}
    listed = model.entities[::2]

    def ranks(competes, sides=("tail", "head"), is_asked=lambda answer: True):
        found = []
        for side in sides:
            for (head, relation, tail), row in zip(test, scores[side], strict=True):
                answer = tail if side == "tail" else head
                triples = [(head, relation, e) if side == "tail" else (e, relation, tail) for e in model.entities]
                races = [e != answer and competes(answer, e, t) for e, t in zip(model.entities, triples, strict=True)]
                gaps = row[races] - row[model.entities.index(answer)]
                found += [1 + (gaps > 0).sum() + (gaps == 0).sum() / 2] if is_asked(answer) else []
        return np.array(found)

    filtered = ranks(lambda _, __, triple: triple not in known)
    without_loops = ranks(lambda _, __, triple: triple not in known and is_sensible(triple))
    cases = [({}, filtered), ({"raw": True}, ranks(lambda *_: True))]
    among = ranks(lambda _, other, triple: other in listed and triple not in known, ["head"], listed.__contains__)
    cases.append(({"among": listed, "side": "head"}, among))
    if name == "typed":
        cases.append(({"typed": True}, ranks(lambda answer, e, triple: e[0] == answer[0] and triple not in known)))
    for how, expected in cases:
        result = model.evaluate(**{"typed": False} | how)
        assert result["reranked"]
        assert (result["mrr"], result["mr"]) == pytest.approx((np.mean(1 / expected), np.mean(expected)), abs=1e-12)
    assert filtered.max() > 150 or name == "typed"  # Some answer is below its shortlist.
    write_tsv("lists.tsv", [listed] * len(test))
    given = ranks(lambda _, other, __: other in listed, ["tail"])
    assert model.evaluate(tail_candidates="lists.tsv")["mr"] == pytest.approx(given.mean())
    for number, triple in enumerate(test[:10]):
        explained = model.explain(*triple)
        assert explained["score"] == scores["tail"][number, model.entities.index(triple[2])]
        assert explained["rank"] == (cases[-1][1] if name == "typed" else without_loops)[number]


@pytest.mark.parametrize("name", ["plain", "typed"])
@pytest.mark.parametrize("side", ["tail", "head"])
def test_predict_lists_the_same_scores_in_their_order(data, runs, name, side):
    model, test = kgtrain.load(runs / name), read_tsv(data / "test.tsv")[:4]
    known = {triple for file in data.glob("*.tsv") for triple in read_tsv(file)}
    for (head, relation, tail), scores in zip(test, scores_of_all(model, test, side), strict=True):
        slots = (head, relation, None) if side == "tail" else (None, relation, tail)
        order = [(model.entities[n], scores[n]) for n in np.argsort(-scores, kind="stable")]
        order = [(e, score) for e, score in order if is_sensible([slot or e for slot in slots])]
        new = [(e, score) for e, score in order if tuple(slot or e for slot in slots) not in known]
        for how, expected in (({"known": "keep", "top": 999}, order), ({"top": 5}, new[:5]), ({"top": 200}, new[:200])):
            table = model.predict(*slots, untyped=True, **how)
            assert list(zip(table[side].to_pylist(), table["score"].to_pylist(), strict=True)) == expected


def test_lists_over_many_queries_have_the_best_of_all_their_scores(runs):
    model = kgtrain.load(runs / "plain")
    heads = model.entities[:20]
    every = model.score([(head, "lives in", tail) for head in heads for tail in model.entities])["score"].to_numpy()
    every = np.where(np.eye(20, len(model.entities)).ravel(), -np.inf, every)  # Nobody lives in themselves.
    overall = model.predict(heads, "lives in", known="keep", per=(), top=60)["score"].to_pylist()
    assert overall == sorted(every, reverse=True)[:60]
    each = model.predict(heads, "lives in", known="keep", per=["tail"], top=1)["score"].to_pylist()
    assert each == every.reshape(20, -1).max(0).tolist()


def test_commands_say_that_they_re_rank_and_can_leave_it(cli, data):
    cli("train", "--data", data, "--out", "run", *settings())
    commands = [["eval", "run"], ["predict", "run", "--head", "p::1"], ["score", "run", data / "test.tsv"]]
    before = [cli(*command).out for command in commands]
    assert "out of fold" in cli("rerank", "run", *SHORT).out
    for command, old in zip(commands, before, strict=True):
        assert "Re-ranked by paths" in (finished := cli(*command)).err
        assert finished.out != old == cli(*command, "--no-rerank").out
    results = [cli("eval", "run", "--json", *flag).json for flag in ([], ["--no-rerank"])]
    assert [result["reranked"] for result in results] == [True, False]
    assert results[0]["mrr"] > results[1]["mrr"] + 0.2


def test_other_test_triples_leave_the_stored_re_ranker_as_it_is(data):
    shutil.copytree(data, "other")
    names, valid = [triple[2] for triple in read_tsv(data / "train.tsv")], read_tsv(data / "valid.tsv")
    # These would compete with the validation triples' answers, or be filtered out for them.
    write_tsv("other/test.tsv", [(h, r, e) for h, r, _ in valid for e in (*names[:30], "new")] + [("a", "new", "b")])
    train("other", "run", "rerank.longest=3", "rerank.hidden=8", "eval.every=0", rerank=True)
    train(data, "first", "rerank.longest=3", "rerank.hidden=8", "eval.every=0", rerank=True)
    first, second = stored("first"), stored("run")
    assert first.keys() == second.keys() > {"combiner.inner"}
    for name, array in first.items():
        np.testing.assert_array_equal(array, second[name], name)


def test_the_validation_mrr_is_out_of_fold(cli, data, monkeypatch):
    monkeypatch.setattr("kgtrain.ranking.reranking.QUERIES_AT_ONCE", 50)
    shutil.copytree(data, "data")
    Path("data/test.tsv").unlink()
    train("data", "run")
    fitted = cli("rerank", "run", "rerank.longest=3", "rerank.hidden=64", "--json").json["valid"]["mrr"]
    assert cli("eval", "run", "--split", "valid", "--json").json["mrr"] == pytest.approx(fitted, abs=1e-3)
    seen = cli("eval", "run", "--triples", "data/valid.tsv", "--json")
    assert "was not fitted on it" in seen.err
    assert seen.json["mrr"] == pytest.approx(fitted, abs=1e-3)
    model, valid = kgtrain.load("run"), read_tsv("data/valid.tsv")
    in_fold = [1 / model.explain(*triple, side=side)["rank"] for triple in valid for side in ("tail", "head")]
    assert np.mean(in_fold) > fitted + 0.03


@pytest.mark.parametrize("seed", range(2))
def test_a_random_graph_gains_nothing(cli, seed):
    ids = np.random.default_rng(seed).permutation(
        np.unique(np.random.default_rng(seed).integers(120**2 * 3, size=1500))
    )
    train(write_splits("data", [(n // 360, f"r{n % 3}", n // 3 % 120) for n in ids], held_out=150), "run")
    before, finished = cli("eval", "run").out, cli("rerank", "run", "rerank.longest=3", "--json")
    assert not finished.json["used"]
    assert "does not beat the vectors" in finished.err
    assert (after := cli("eval", "run")).out == before
    assert "rank alone" in after.err


@pytest.mark.parametrize(
    ("gain", "error", "is_used"),
    [(0.033, 0.022, True), (0.033, 0.04, False), (0.015, 0.01, False), (0.005, 0.002, True), (0.0, 0.0, False)],
)
def test_a_large_gain_on_few_triples_is_not_thrown_away(gain, error, is_used):
    assert is_more_than_luck(gain, error) == is_used


@pytest.mark.parametrize("model", [*(f"model.name={name}" for name in MODEL_NAMES), "encoder.name=gat"])
def test_every_model_gains_from_a_planted_rule(data, model):
    result = train(data, "run", model, "train.steps=4", *SHORT, rerank=True)
    assert result["test"]["mrr"] > result["rerank"]["vectors"]["test"]["mrr"] + 0.2


def test_an_imported_run_needs_its_graph(cli, data):
    train(data, "own", "model.reciprocal=false")
    cli("export", "own", "--format", "dglke", "--out", "theirs")
    cli("import", "theirs", "--out", "bare")
    assert "--data" in cli("rerank", "bare", status=2).err
    cli("import", "theirs", "--out", "run", "--data", data)
    assert cli("rerank", "run", *SHORT, "--json").json["used"]


def test_a_run_of_format_1_can_be_re_ranked_and_resumed(cli):
    shutil.copytree(ROOT / "tests/stored_runs/format-1", "run")
    before = cli("eval", "run").out
    assert cli("rerank", "run", *SHORT, "--json").json["rules"]
    assert cli("eval", "run", "--no-rerank").out == before
    cli("train", "--out", "run", "--resume", "train.steps=1000")
    assert "stale" in cli("eval", "run").err


def test_resuming_makes_it_stale_and_overwriting_removes_it(cli, data, runs):
    shutil.copytree(runs / "plain", "run")
    cli("train", "--out", "run", "--resume")
    assert cli("eval", "run", "--json").json["reranked"]
    cli("train", "--out", "run", "--resume", "train.steps=41")
    for command in (["eval"], ["predict", "--head", "p::1"], ["score", data / "test.tsv"]):
        finished = cli(command[0], "run", *command[1:])
        assert "kgtrain rerank run" in finished.err
        assert finished.out == cli(command[0], "run", *command[1:], "--no-rerank").out
    assert cli("train", "--out", "run", "--resume", "--rerank", "--json").json["test"]["reranked"]
    assert "stale" not in cli("eval", "run").err
    assert "combiner.inner" in stored("run")
    train(data, "run", overwrite=True)
    assert not kgtrain.load("run").reranked
    assert not list(Path("run").glob("reranker/*"))


@pytest.mark.parametrize("harm", ["removed", "cut", "swapped"])
def test_a_damaged_re_ranker_is_refused_until_it_is_fitted_again(cli, runs, harm):
    shutil.copytree(runs / "plain", "run")
    (file,), (other,) = Path("run/reranker").iterdir(), (runs / "typed/reranker").iterdir()
    file.unlink() if harm == "removed" else file.write_bytes(other.read_bytes()[: 500 if harm == "cut" else None])
    assert "kgtrain rerank" in cli("eval", "run", status=2).err
    cli("eval", "run", "--no-rerank")
    cli("rerank", "run")
    assert cli("eval", "run").out == cli("eval", runs / "plain").out


def test_a_kill_before_the_manifest_is_written_leaves_the_old_re_ranker(cli, runs):
    shutil.copytree(runs / "plain", "run")
    dying = "import os, kgtrain, kgtrain.runs.folder as f; f.write_json = lambda *_: os._exit(9)"
    run(f"{dying}; kgtrain.rerank('run', kgtrain.load_config(None, {SHORT}))", module=["-c"], fresh=True, status=9)
    assert cli("eval", "run").out == cli("eval", runs / "plain").out
    cli("rerank", "run", "rerank.longest=1")
    assert json.loads(stored("run")["description"].tobytes())["scope"]["longest"] == 1


def test_a_run_without_validation_triples_takes_another_runs_combiner(cli, data, runs, small_data):
    files = f"data.train=[{data}/valid.tsv,{data}/train.tsv]", f"data.test={data}/test.tsv"
    assert "--combiner-from" in cli("train", *settings(*files), "--out", "run", "--rerank", status=2).err
    before = cli("train", *settings(*files), "--out", "run", "--json").json["test"]["mrr"]
    assert "--combiner-from" in cli("rerank", "run", status=2).err
    cli("rerank", "run", "--combiner-from", runs / "plain")
    assert cli("eval", "run", "--json").json["mrr"] > before + 0.2
    train(small_data, "unrelated")
    assert "another graph" in cli("rerank", "unrelated", "--combiner-from", runs / "plain", status=2).err
    assert "no re-ranker" in cli("rerank", "run", "--combiner-from", "unrelated", status=2).err


def test_a_time_limit_that_is_too_short_is_said_and_leaves_a_sound_run(cli, data):
    before = train(data, "run")["test"]["mrr"]
    assert "time limit" in cli("rerank", "run", "--time-limit", 0.001).err
    assert cli("eval", "run", "--json").json["mrr"] == before


def test_a_working_re_ranker_is_not_lost_in_silence(cli, data, runs):
    shutil.copytree(runs / "plain", "run")
    assert "keeps the one that it has" in cli("rerank", "run", "--time-limit", 0.001, status=1).err
    assert kgtrain.load("run").reranked
    write_tsv("new.tsv", [("p::1", "knows", "p::new")])
    assert cli("update", "run", "new.tsv", "--out", "grown", "--json").json["test"]["reranked"]


def test_a_borrowed_combiner_keeps_each_triple_in_its_fold(data, runs):
    shutil.copytree(data, "data")
    write_tsv("data/train.tsv", read_tsv(data / "train.tsv")[::-1])
    train("data", "run")
    graphs = [RunFolder.open(folder).graph() for folder in ("run", runs / "plain")]
    assert not np.array_equal(graphs[0].valid, graphs[1].valid)
    folds = [folds_of(graph, graph.valid).tolist() for graph in graphs]
    assert folds[0] == folds[1]
    assert set(folds[0]) == {0, 1, 2, 3, 4}


def test_explain_and_score_say_what_kind_of_triple_they_are_given(cli, data, runs):
    first = {split: read_tsv(data / f"{split}.tsv")[0] for split in ("train", "valid", "test")}
    for split, triple in first.items():
        finished = cli("explain", runs / "typed", *triple, "--json")
        assert (finished.json["split"], "was fitted on" in finished.err) == (split, split == "valid")
    assert "was fitted on 70" in cli("score", runs / "typed", data / "valid.tsv").err
    assert "never the head" in cli("explain", runs / "typed", "t::3", "lives in", "p::3").err


def test_without_paths_of_one_step_nothing_is_learned_from_them(cli):
    pairs = np.unique(np.random.default_rng(0).integers(300, size=(500, 2)), axis=0)
    pairs = np.random.default_rng(0).permutation(pairs).tolist()
    write_splits("data", [(a, "likes", b) for a, b in pairs] + [(a, "knows", b) for a, b in pairs])
    train("data", "run", "train.steps=1")
    gains = [cli("rerank", "run", f"rerank.shortest={n}", "--json").json["valid"]["gain"] for n in (1, 2)]
    assert gains[0] > 0.7
    assert gains[1] < 0.1
    assert "of 2 to" in cli("explain", "run", *read_tsv("data/train.tsv")[0]).out
