"""`data.features`: vectors that say what entities are."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ON_CPU, read_tsv, settings, train, write_splits, write_tsv
from text_support import library_triples, topic_of, vector_of

import kgtrain
from kgtrain.config.schema import DataConfig
from kgtrain.data.features import joined_sets, with_features
from kgtrain.kg.features import FeatureSet
from kgtrain.kg.graph import EntityTypes, KnowledgeGraph, names_array
from kgtrain.runs.folder import RunFolder

SHORT = "rerank.longest=2", "eval.every=0"
# The last five papers have features and no triple. Papers 290 to 299 have triples and no features.
PAPERS = [f"paper::{n}" for n in (*range(290), *range(300, 305))]
SHELVES = [f"shelf::{n}" for n in range(12)]


def write_features(folder, papers=PAPERS, vector=vector_of):
    write_tsv(folder / "papers.tsv", [(name, *vector(name)) for name in papers])
    pq.write_table(pa.table({"name": SHELVES, "vector": list(map(vector, SHELVES))}), folder / "shelves.parquet")
    return f"data.features=[{folder}/papers.tsv,{folder}/shelves.parquet]"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    write_splits(folder / "data", library_triples(), held_out=70)
    (folder / "given").mkdir()
    result = train(folder / "data", folder / "run", write_features(folder / "given"), "data.type_separator=::", *SHORT)
    shutil.rmtree(folder / "given")
    assert result["rerank"]["features"]["used"]
    assert result["test"]["mrr"] > result["rerank"]["vectors"]["test"]["mrr"] + 0.3
    return folder


def best(model, head, relation="filed on", **how):
    return model.predict(head, relation, top=1, **how)["tail"][0].as_py()


def test_an_entity_without_triples_is_asked_about_and_listed(cli, work):
    model = kgtrain.load(work / "run")
    assert [best(model, name) for name in PAPERS[-5:]] == SHELVES[:5]
    listed = model.predict(None, "filed on", "shelf::2", top=20)["head"].to_pylist()
    assert "paper::302" in listed
    assert "paper::303" not in listed[: listed.index("paper::302")]
    assert model.predict("paper::300", "cites", top=999).num_rows <= 90  # No row ranks the others.
    assert "untrained" in cli("predict", work / "run", "--head", "paper::300", "--no-rerank", status=2).err
    assert "untrained" in cli("similar", work / "run", "paper::300", status=2).err


def test_predict_score_eval_and_explain_agree_for_entities_with_and_without_triples(work):
    model = kgtrain.load(work / "run")
    for head, tail in (("paper::301", "shelf::1"), ("paper::301", "shelf::5"), ("paper::3", "shelf::4")):
        for side, slots in (("tail", (head, "filed on", None)), ("head", (None, "filed on", tail))):
            rows = model.predict(*slots, top=999).to_pylist()
            scored = model.score([(row["head"], "filed on", row["tail"]) for row in rows], side=side)
            assert scored["score"].to_pylist() == [row["score"] for row in rows]
            for row in (row for row in rows[:40] if (row["head"], row["tail"]) == (head, tail)):
                assert model.explain(head, "filed on", tail, side=side)["rank"] == row["rank"]
                if head != "paper::3":
                    assert model.evaluate(triples=[(head, "filed on", tail)], side=side)["mr"] == row["rank"]


def test_explain_says_when_features_carried_an_answer(cli, work):
    triples = read_tsv(work / "data/test.tsv")
    parts = [kgtrain.load(work / "run").explain(*triple)["features"] for triple in triples[:20]]
    assert sum(part["carried"] and part["rank_without"] > 1 for part in parts) >= 12
    assert "features carried" in cli("explain", work / "run", "paper::300", "filed on", "shelf::0").out
    assert cli("explain", work / "run", *triples[0], "--no-rerank", "--json").json["features"] is None


def stored(run):
    (file,) = Path(run, "reranker").glob("*.npz")
    return {name: array.tobytes() for name, array in np.load(file).items() if name.startswith(("combiner", "network"))}


def test_shuffled_features_gain_nothing_and_are_left_out(cli, work):
    shuffled = dict(zip(PAPERS, np.random.default_rng(0).permutation(PAPERS).tolist(), strict=True))
    given = write_features(Path(), vector=lambda name: vector_of(shuffled.get(name, name)))
    finished = cli("train", "--data", work / "data", "--out", "run", given, *settings(*SHORT), "--json")
    assert "features do not help" in finished.err
    train(work / "data", "plain", *SHORT, rerank=True)
    assert stored("run") == stored("plain")
    assert "untrained" in cli("predict", "run", "--head", "paper::300", status=2).err


def test_test_triples_influence_nothing(work):
    shutil.copytree(work / "data", "data")
    write_tsv("data/test.tsv", [("paper::301", "filed on", "shelf::7"), ("paper::9000", "cites", "paper::1")])
    train("data", "run", write_features(Path()), "data.type_separator=::", *SHORT)
    assert stored("run") == stored(work / "run")
    assert "network.to_key" in stored("run")


def test_update_and_extended_take_the_features_of_new_entities(cli, work):
    new, triples = ["paper::400", "paper::401"], [("paper::400", "cites", "paper::7")]
    write_tsv("more.tsv", [(name, *vector_of(name)) for name in new])
    for flags in (["--freeze", "all"], ["train.steps=4"]):
        command = "update", work / "run", write_tsv("new.tsv", triples), "data.features=more.tsv", *flags, *ON_CPU
        cli(*command, "--out", out := f"grown-{len(flags)}", "--resume")
        cli(*command, "--out", out, "--resume")
    write_tsv("more.tsv", [(name, *vector_of(PAPERS[0])) for name in new])
    assert "in its features" in cli(*command, "--out", out, "--resume", status=2).err
    assert stored("grown-2") == stored(work / "run")
    in_memory = kgtrain.load(work / "run").extended(triples, features={name: vector_of(name) for name in new})
    for model in (kgtrain.load("grown-1"), kgtrain.load("grown-2"), in_memory):
        assert [best(model, name) for name in (*new, "paper::302")] == [
            f"shelf::{topic_of(name)}" for name in (*new, "::2")
        ]
    twice = kgtrain.load(work / "run").extended(triples, features=dict.fromkeys(new, vector_of(PAPERS[0])))
    twice = twice.extended(features={name: vector_of(name) for name in new})
    assert twice.predict(new, "filed on") == in_memory.predict(new, "filed on")
    lists = [each.predict(None, "filed on", "shelf::5") for each in (in_memory, kgtrain.load("grown-2"))]
    assert lists[0]["head"] == lists[1]["head"]
    assert "paper::401" in lists[0]["head"].to_pylist()
    with pytest.raises(kgtrain.InputError, match="16 or 12 finite numbers"):
        in_memory.extended(features={"paper::500": [1, 2]})


def test_each_new_vector_joins_the_set_of_its_type_where_two_have_its_width():
    types = EntityTypes.of(names_array(list("abba")))
    sets = [FeatureSet.in_order(np.arange(4) == n, np.full((1, 2), n + 1, np.float32)) for n in range(2)]
    new = FeatureSet.in_order(np.arange(4) >= 2, np.array([[3, 3], [4, 4]], np.float32))
    joined = joined_sets(sets, [new], types)
    assert [each.of(np.arange(4))[:, 0].tolist() for each in joined] == [[1, 0, 0, 4], [0, 2, 3, 0]]
    with pytest.raises(kgtrain.InputError, match="no type tells"):
        joined_sets(sets, [new], None)


def test_extended_takes_numbers_as_names_and_only_mappings(work):
    model = kgtrain.load(work / "run")
    assert best(model.extended(features={7: vector_of("paper::7")}, types={7: "paper"}), "7") == "shelf::7"
    with pytest.raises(kgtrain.InputError, match="features goes by name"):
        model.extended(features=np.ones((2, 16)))


def test_a_run_without_the_features_can_join_an_ensemble_and_a_warm_start_says_that_it_lacks_them(cli, work):
    command = "train", "--data", work / "data", "--init-from", work / "run", "train.steps=4", *ON_CPU, "--out", "plain"
    assert "set data.features" in cli(*command).err
    cli("ensemble", work / "run", "plain", "--out", "joined")
    graph = RunFolder.open("joined").graph()
    assert [each.has.sum() for each in graph.features] == [len(PAPERS), len(SHELVES)]
    assert "untrained" in cli("predict", "joined", "--head", "paper::300", status=2).err


def test_a_run_on_all_triples_borrows_the_combiner_for_its_features(cli, work):
    given = write_features(Path()), "data.type_separator=::", "data.split=false"
    finished = cli("train", "--data", write_tsv("all.tsv", library_triples()), *settings(*given), "--out", "run")
    assert "--combiner-from" in finished.err
    cli("rerank", "run", "--combiner-from", work / "run")
    assert [best(kgtrain.load("run"), name) for name in PAPERS[-5:]] == SHELVES[:5]


def test_an_update_may_bring_features_alone_but_none_of_a_removed_entity(cli, work):
    gone, new = "paper::302", "paper::401"
    write_tsv("more.tsv", [(name, *vector_of(name)) for name in (gone, new)])
    flags = "data.features=more.tsv", "--freeze", "all", *ON_CPU
    cli("update", work / "run", "--remove-entities", write_tsv("gone.txt", [(gone,)]), *flags, "--out", "first")
    cli("update", "first", *flags, "--out", "second")
    for run in ("first", "second"):
        assert gone not in RunFolder.open(run).graph().entities.to_pylist()
        assert [best(kgtrain.load(run), name) for name in (new, "paper::303")] == ["shelf::5", "shelf::3"]
        trace = vector_of(gone).astype(np.float32).tobytes()
        assert not [file for file in Path(run).rglob("*.np?") if trace in file.read_bytes()]
    assert trace in (work / "run/graph/features-0.npy").read_bytes()


def test_a_triple_between_two_entities_without_rows_gives_them_none(cli, work):
    write_tsv("new.tsv", [("paper::300", "cites", "paper::301"), ("paper::302", "cites", "paper::7")])
    finished = cli("update", work / "run", "new.tsv", "--freeze", "all", *ON_CPU, "--out", "run")
    assert "no row: 'paper::300' and 'paper::301'" in finished.err.replace("', '", "' and '")
    assert len(RunFolder.open("run").graph().train) == len(RunFolder.open(work / "run").graph().train) + 1
    assert best(kgtrain.load("run"), "paper::301") == "shelf::1"


def test_a_transfer_needs_the_same_features_and_then_uses_them(cli, work):
    triples = [
        (f"paper::{1200 + int(head[7:])}", relation, tail) for head, relation, tail in library_triples(60)[20:60]
    ]
    command = "train", "--data", write_tsv("new.tsv", triples), "--init-from", work / "run", "--freeze", "relations"
    command += "data.split=false", "data.type_separator=::", "train.steps=20", *ON_CPU, "--out", "run"
    assert "features of 16 values" in cli(*command, status=2).err
    cli(*command, write_features(Path(), [f"paper::{n}" for n in range(1200, 1260)]))
    assert best(kgtrain.load("run"), "paper::1203") == "shelf::3"


def test_changed_or_damaged_features_are_refused(cli, work):
    shutil.copytree(work / "run", "run")
    command = "train", "--out", "run", "--resume", "--data", work / "data"
    assert "finished already" in cli(*command, write_features(Path())).err
    assert "features-0" in cli(*command, write_features(Path(), vector=lambda name: -vector_of(name)), status=2).err
    for file, cause in (
        (next(Path("run/reranker").glob("*.npy")), "rerank"),
        (Path("run/graph/features-1.npy"), "graph"),
    ):
        file.write_bytes(file.read_bytes()[:-1] + b"\x07")
        assert cause in cli("eval", "run", status=2).err
    write_tsv("others.tsv", [("nobody", 1.5, 2.5)])
    assert "no name in" in cli("train", "--data", work / "data", "data.features=others.tsv", status=2).err


def test_a_probability_is_left_empty_where_an_entity_has_only_features(work):
    kgtrain.calibrate(shutil.copytree(work / "run", "run"), base_rate=0.5)
    triples = [("paper::300", "filed on", "shelf::0"), ("paper::0", "filed on", "shelf::0")]
    without, with_row = kgtrain.load("run").score(triples, probability=True)["probability"].to_pylist()
    assert without is None
    assert with_row > 0.5


@pytest.mark.parametrize("form", ["npy", "parquet"])
def test_features_are_mapped_and_never_held(form, monkeypatch):
    monkeypatch.setattr("kgtrain.kg.features._BLOCK_FLOATS", 2**17)
    names, values = [f"e{n}" for n in range(80_000)], np.random.default_rng(0).random((80_000, 128), np.float32)
    if form == "npy":
        Path(form).mkdir()
        write_tsv("npy/entities.tsv", [("name",), *zip(names)])
        np.save("npy/entities.npy", values)
    else:
        pq.write_table(
            pa.table({"name": names, "vector": pa.FixedSizeListArray.from_arrays(values.ravel(), 128)}), form
        )
    graph = KnowledgeGraph(names_array(names[::-1]), names_array(["r"]), np.zeros((1, 3), np.int32))
    Path("run").mkdir()
    tracemalloc.start()
    RunFolder(Path("run")).save_graph(with_features(graph, DataConfig(features=[form]), None, may_all_be_new=False))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    np.testing.assert_array_equal(np.load("run/graph/features-0.npy"), values[::-1])
