"""`update --remove` and `--remove-entities`: what is taken out is gone, stays out, and counts in no metric."""

import hashlib
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from oracles import SlowModel
from support import ON_CPU, assert_same_model, read_tsv, saved, train, workplace_triples, write_splits, write_tsv

import kgtrain

GONE, LABEL, TYPE = "Zebulon-Quux", "Mr Xylophone", "whistleblower"
HIS = [(GONE, "knows", "p::8"), (GONE, "knows", "p::1"), ("p::2", "knows", GONE), ("hermit", "admires", GONE)]
HIS_HELD_OUT = [(GONE, "knows", "p::3"), (GONE, "knows", "p::4")]
SHORT = kgtrain.load_config(None, [*ON_CPU, "train.steps=2"])


def named(run):
    slow = SlowModel(run)
    names = slow.entities, slow.relations, slow.entities
    return {
        split: [tuple(map(list.__getitem__, names, triple)) for triple in triples]
        for split, triples in slow.splits.items()
    }


def without(splits, is_gone):
    return {split: [triple for triple in triples if not is_gone(triple)] for split, triples in splits.items()}


def contents(run):
    """The bytes of each file, and of all that is packed in it."""
    for path in filter(Path.is_file, Path(run).rglob("*")):
        yield path, (raw := path.read_bytes())
        if path.suffix == ".parquet":
            yield path, repr(pq.read_table(path).to_pydict()).encode()
        if path.suffix == ".npz":
            yield from ((path, array.tobytes()) for array in np.load(io.BytesIO(raw)).values())


def fnv(name):
    value = 0xCBF29CE484222325
    for byte in name.encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value.to_bytes(8, "little")


def files_with_traces(run, old):
    row = saved(old)["entity"][kgtrain.load(old).entities.index(GONE)].tobytes()
    traces = GONE.encode(), LABEL.encode(), TYPE.encode(), fnv(GONE), row
    return {path.name for path, content in contents(run) if any(trace in content for trace in traces)}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """`old` is a warm start that has inherited one of his triples, with all that a run can hold."""
    folder, triples = tmp_path_factory.mktemp("removing"), workplace_triples(people=150)
    triples = [HIS_HELD_OUT[0], *triples[:99], HIS_HELD_OUT[1], *triples[99:], *HIS]
    names = sorted({name for triple in triples for name in triple[::2]})
    nodes = [(name, LABEL, TYPE) if name == GONE else (name, name.upper(), name[0]) for name in names]
    details = [f"data.nodes={write_tsv(folder / 'nodes.tsv', [('id', 'name', 'type'), *nodes])}"]
    details += ["negatives.typed=false", f"eval.among={write_tsv(folder / 'among.txt', zip(names, strict=True))}"]
    train(write_splits(folder / "before", [*triples, (GONE, "knows", "p::5")], 70), folder / "first", *details)
    train(write_splits(folder / "data", triples, 70), folder / "old", *details, f"init.run={folder / 'first'}")
    shutil.copytree(folder / "old", folder / "plain")
    kgtrain.rerank(folder / "old", kgtrain.Config(rerank={"longest": 2, "hidden": 0, "rules": 17}))
    false = [(GONE, "works at", "t::1"), *((f"p::{n}", "works at", f"t::{n % 3}") for n in range(30))]
    kgtrain.calibrate(folder / "old", false, base_rate=0.2, skip_unknown=True)
    return folder


def false_triples(run):
    (file,) = Path(run, "calibration").glob("*.npz")
    entities = kgtrain.load(run).entities
    return [(entities[head], entities[tail]) for head, _, tail in np.load(file)["false_triples"]]


@pytest.mark.parametrize("how", [["train.steps=2"], ["--freeze", "all"]], ids=["trained", "frozen"])
def test_a_removed_entity_is_in_no_file(cli, work, how):
    old = work / "old"
    assert files_with_traces(old, old) >= {"entities.parquet", "inherited.npy", "entity.npy"}
    request = write_tsv(f"{GONE}.txt", [(LABEL,), ("nobody",)])
    finished = cli("update", old, *how, "--remove-entities", request, "--out", "new", *ON_CPU)
    if "--freeze" in how:
        cli("report", "new")
        kept = [name for name in kgtrain.load("new").entities if name != "hermit"]
        assert np.array_equal(*(kgtrain.load(run).entity_vectors(kept) for run in (old, "new")))
    assert not files_with_traces("new", old)
    assert not [path for path, content in contents("new") if b"nobody" in content]
    assert named("new") == without(named(old), lambda triple: GONE in triple)
    assert false_triples("new") == false_triples(old)[1:]
    assert hashlib.sha256(GONE.encode()).digest() in Path("new/graph/removed.npy").read_bytes()
    assert "removed: 1 entity and 6 triples; not found: 1 entity and 0 triples" in finished.out
    assert "once trained with" in finished.out
    assert "'nobody'" in finished.err

    # The hermit and his relation had no other triple.
    assert "no training triple left, and so no trained row: 'hermit'" in finished.err
    assert not np.array_equal(*(kgtrain.load(run).entity_vectors("hermit") for run in (old, "new")))
    assert "untrained" in cli("predict", "new", "--head", "hermit", "--relation", "knows", status=2).err
    assert "untrained" in cli("predict", "new", "--head", "p::1", "--relation", "admires", status=2).err
    listed = cli("predict", "new", "--head", "p::1", "--relation", "knows", "--top", 1000, "--known", "keep").out
    assert "p::7" in listed
    assert "hermit" not in listed
    assert GONE not in cli("rules", "new", "--json").out


def test_it_stays_out_through_updates_and_warm_starts(cli, work):
    old, news = work / "plain", [("p::1", "knows", "p::149"), *HIS[:2]]
    first = kgtrain.update(old, news, "first", SHORT, remove_entities=pd.DataFrame({"id": [GONE]}))
    assert first["init"]["kept_out"] == {"entities": 1, "triples": 2}
    kgtrain.update("first", None, "second", SHORT, remove_entities=["p::9"])
    third = kgtrain.update("second", [*HIS[:3], ("p::9", "knows", "p::1")], "third", SHORT)
    assert third["init"]["kept_out"] == {"entities": 2, "triples": 4}
    warm = "train", "--data", work / "data", "--init-from", "third", "train.steps=2", *ON_CPU, "--out", "warm"
    warm += f"data.nodes={work / 'nodes.tsv'}", f"eval.among={work / 'among.txt'}"
    assert "kept out of the input, as removed for good: 2 entities" in cli(*warm).out
    assert "finished already" in cli(*warm, "--resume").err
    kgtrain.update("warm", HIS[:1], "last", SHORT)
    kgtrain.ensemble(["last", old], "joined")
    for run in ("first", "third", "warm", "last", "joined"):
        assert not files_with_traces(run, old)
    assert named("last") == without(named(old), lambda triple: GONE in triple or "p::9" in triple)


def test_afresh_gives_the_model_of_a_graph_that_never_had_it(cli, small_data):
    train(small_data, "old", "eval.every=0")
    kgtrain.update("old", None, "new", SHORT, remove_entities=["g0::0"], remove=named("old")["train"][:1])
    result = cli("update", "new", "--afresh", "--out", "clean", *ON_CPU, "--json").json
    assert (named("clean"), result["init"]["drift"]) == (named("new"), None)
    assert Path("clean/graph/removed.npy").read_bytes() == Path("new/graph/removed.npy").read_bytes()
    assert Path("new/graph/inherited.npy").exists()
    assert not Path("clean/graph/inherited.npy").exists()
    assert 36 <= result["steps"] <= 42

    # Another old model of the same graph leads to the same bytes, so no old value has a say.
    kgtrain.update("new", None, "moved", kgtrain.load_config(None, [*ON_CPU, "train.steps=9"]), remove=[])
    assert not np.array_equal(saved("moved")["entity"], saved("new")["entity"])
    cli("update", "moved", "--afresh", "--out", "clean-too", *ON_CPU)
    assert_same_model("clean", "clean-too")
    assert "--freeze" in cli("update", "new", "--afresh", "--freeze", "all", "--out", "x", status=2).err


def test_removed_facts_leave_every_split_and_no_metric_counts_the_learned_ones(cli, small_data):
    train(small_data, "old")
    old = named("old")
    gone, unknown = [*old["train"][:3], old["valid"][0], old["test"][0]], [("g0::0", "r0", "g0::1"), ("a", "b", "c")]
    write_tsv("gone.tsv", [*gone, gone[0], *unknown])
    write_tsv("new.tsv", [gone[1], ("g0::0", "r1", "g0::2")])
    command = "update", "old", "new.tsv", "--remove", "gone.tsv", "--out", "new", *ON_CPU, "--resume", "--json"
    counts = cli(*command).json["init"]["removed"]
    assert (counts["triples"], counts["triples_not_found"]) == (5, 2)
    expected = without(old, gone.__contains__)
    assert named("new") == expected | {"train": [*expected["train"], ("g0::0", "r1", "g0::2")]}
    kgtrain.update("new", [("g0::0", "r1", "g0::3")], "later", SHORT)
    metrics = cli("eval", "later", "--triples", write_tsv("asked.tsv", gone), "--json").json
    assert (metrics["left_out"], metrics["queries"]) == (4, 2)

    assert "finished already" in cli(*command).err
    write_tsv("gone.tsv", [*gone, old["train"][5]])
    assert "more to remove" in cli(*command, status=2).err
    assert "no run stores what" in cli("train", "--config", "new/config.yaml", "--out", "again", status=2).err
    assert "nothing to update" in cli("update", "old", "--out", "x", status=2).err
    assert (
        "no triple to train on"
        in cli("update", "old", "--remove", small_data / "train.tsv", "--out", "x", status=2).err
    )
    assert "missing.txt" in cli("update", "old", "--remove-entities", "missing.txt", "--out", "x", status=2).err
    assert not Path("x").exists()


def test_a_fact_goes_with_its_exact_twins_and_looser_ones_are_pointed_out(cli):
    pairs = [(f"a{n}", f"b{(n * step) % 37}") for n in range(37) for step in (2, 5)]
    triples = [each for a, b in pairs for each in ((a, "parent", b), (b, "child", a), (b, "follows", f"x{a}"))]
    triples += [(f"x{a}", "follows", b) for a, b in pairs[:55]]
    train(write_tsv("all.tsv", dict.fromkeys(triples)), "old", "data.split=false")
    write_tsv("gone.tsv", [("a1", "parent", "b2"), ("xa1", "follows", "b2")])
    finished = cli("update", "old", "--remove", "gone.tsv", "--out", "new", *ON_CPU, "--json")
    gone = set(named("old")["train"]) - set(named("new")["train"])
    assert gone == {*read_tsv("gone.tsv"), ("b2", "child", "a1")}
    assert finished.json["init"]["removed"]["twins"] == 1
    assert "1 removed triple, such as ('xa1', 'follows', 'b2'), may follow" in finished.err


@pytest.mark.parametrize(
    "form", ["user,item,day\n{},{},3\n", "{},{}\n", "head\trelation\ttail\tscore\n{}\tbuys\t{}\t1\n"]
)
def test_with_times_the_window_loses_them_too_and_moves_on(cli, form):
    rows = [(f"u{n % 41}", f"i{n % 23}", n // 10) for n in range(600)]
    write_tsv("events.tsv", [("user", "item", "day"), *rows[:500]])
    write_tsv("news.tsv", [("user", "item", "day"), *rows[500:]])
    train("events.tsv", "old", "data.relation=buys", "data.time=day")
    Path("gone.txt").write_text(form.format(*rows[499]))
    Path("users.txt").write_text("u3\n")
    cli("update", "old", "--remove", "gone.txt", "--remove-entities", "users.txt", "--out", "new", *ON_CPU)
    cli("update", "new", "news.tsv", "--out", "later", *ON_CPU)
    for run, stop in (("new", 500), ("later", 600)):
        days = {(user, "buys", item): day for user, item, day in rows[:stop] if user != "u3"}
        del days[rows[499][0], "buys", rows[499][1]]
        splits = [[days.pop(triple) for triple in triples] for triples in named(run).values()]
        assert not days
        assert max(splits[0]) < min(splits[1]) <= max(splits[1]) < min(splits[2])
        assert np.load(f"{run}/graph/times.npy").tolist() == splits[0]


def test_a_stopped_removal_resumes_without_its_files(cli, work):
    command = "update", work / "old", "train.steps=30", "--remove-entities", write_tsv("gone.txt", [(GONE,)]), *ON_CPU
    cli(*command, "--out", "stopped", "train.time_limit_seconds=1e-9", status=143)
    assert not files_with_traces("stopped", work / "old")
    Path("gone.txt").unlink()
    result = cli("train", "--resume", "--out", "stopped", "--json").json
    assert (result["init"]["removed"]["entities"], result["steps"]) == (1, 30)
    assert false_triples("stopped") == false_triples(work / "old")[1:]
    assert not files_with_traces("stopped", work / "old")


def test_a_name_that_has_gone_never_means_the_entity_with_that_label(cli):
    triples = [(f"{300 + user}", "likes", f"film {user * n % 9}") for user in range(9) for n in range(1, 5)]
    write_tsv("nodes.tsv", [("id", "label"), ("film 5", "300"), ("film 6", "Up")])
    train(write_tsv("all.tsv", triples), "old", "data.nodes=nodes.tsv", "data.split=false", "train.steps=2")
    erased = "--remove-entities", write_tsv("erased.txt", [["300"], ["Up"]]), "--resume", *ON_CPU
    assert "1 entity removed by label" in cli("update", "old", *erased, "--out", "first").err
    cli("update", "old", *erased, "--out", "first")
    cli("update", "first", *erased, "--out", "second")
    model = kgtrain.load("second")
    assert {*kgtrain.load("old").entities} - {*model.entities} == {"300", "film 6"}
    with pytest.raises(kgtrain.InputError, match="removed from this run for good"):
        model.extended([("300", "likes", "film 1")])
