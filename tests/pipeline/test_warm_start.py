"""`--init-from` and `--init-vectors`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import assert_same_model, planted_triples, read_tsv, settings, train, write_splits, write_tsv

import kgtrain
from kgtrain.data.formats.vectors import read_vectors


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def weeks():
    """Between them the group g0 and the relation r0 go, g11 and r3 come, and all ids change."""
    triples = planted_triples()
    before = [t for t in triples if not any(name.startswith("g11:") for name in t) and t[1] != "r3"]
    after = [t for t in triples[::-1] if not any(name.startswith("g0:") for name in t) and t[1] != "r0"]
    return write_splits("before", before), write_splits("after", after)


@pytest.mark.parametrize("model", ["complex", "transr", "rotate", "tucker"])
def test_rows_are_matched_by_name_and_frozen(cli, weeks, model):
    train(weeks[0], "old", f"model.name={model}")
    untouched = contents("old")
    finished = cli("train", "--data", weeks[1], "--init-from", "old", "--freeze", "all", "train.steps=30", "--json")
    init, old, new = finished.json["init"], kgtrain.load("old"), kgtrain.load(finished.json["run"])
    assert init["entities"] == {"kept": 50, "added": 5, "dropped": 5}
    assert init["relations"] == {"kept": 2, "added": 1, "dropped": 1}
    assert init["drift"]["relative_distance"] == 0
    kept = sorted(set(old.entities) & set(new.entities))
    np.testing.assert_array_equal(new.entity_vectors(kept), old.entity_vectors(kept))
    np.testing.assert_array_equal(new.relation_vectors(["r1", "r2"]), old.relation_vectors(["r1", "r2"]))
    learned = set(read_tsv(weeks[0] / "train.tsv")) & set(read_tsv(weeks[1] / "test.tsv"))
    assert finished.json["test"]["left_out"] == len(learned)
    assert contents("old") == untouched


def test_a_warm_start_is_ahead_and_reports_its_drift(weeks):
    train(weeks[0], "old", "train.steps=300")
    warm, cold = train(weeks[1], "warm", "init.run=old", "train.steps=5"), train(weeks[1], "cold", "train.steps=5")
    assert warm["test"]["mrr"] > cold["test"]["mrr"] + 0.2
    old, new = kgtrain.load("old"), kgtrain.load("warm")
    kept = sorted(set(old.entities) & set(new.entities))
    moved = np.linalg.norm(new.entity_vectors(kept) - old.entity_vectors(kept)) / np.linalg.norm(
        old.entity_vectors(kept)
    )
    assert warm["init"]["drift"]["relative_distance"] == pytest.approx(moved, rel=1e-4)


@pytest.mark.parametrize("freeze", ["none", "entities"])
@pytest.mark.parametrize("fate", ["removed", "retrained"])
def test_a_warm_start_needs_nothing_outside_its_folder(weeks, freeze, fate):
    train(weeks[0], "old")
    warm = "init.run=old", f"init.freeze={freeze}"
    whole = train(weeks[1], "whole", *warm)
    with pytest.raises(kgtrain.RunInterrupted):
        train(weeks[1], "broken", *warm, "train.time_limit_seconds=1e-6")
    shutil.rmtree("old") if fate == "removed" else train(weeks[0], "old", "model.dim=8", overwrite=True)
    assert train(weeks[1], "broken", *warm, resume=True)["init"] == whole["init"]
    assert_same_model("whole", "broken")


@pytest.mark.parametrize("source", ["data.type_separator=::", "data.types=types.tsv"])
def test_the_types_are_kept(cli, weeks, source):
    write_tsv("types.tsv", [(f"g{group}::{n}", f"g{group}") for group in range(12) for n in range(5)])
    train(write_tsv("all.tsv", planted_triples(groups=10)), "old", source, "data.test_share=0.2")
    grown = write_tsv("grown.tsv", planted_triples())
    finished = cli("train", "--data", grown, "--init-from", "old", "train.steps=2", "--out", "grown", "--json")
    assert finished.json["test"]["protocol"]["typed"]
    assert cli("predict", "grown", "--head", "g0::0", "--type", "g11").out.count("\tg11::") == 10
    Path("types.tsv").unlink()
    assert train("all.tsv", "same", "init.run=old")["test"]["protocol"]["typed"]
    assert train("all.tsv", "same", "init.run=old", "train.steps=50", resume=True)["test"]["protocol"]["typed"]
    write_tsv("more.tsv", [*planted_triples(), ("no type", "r0", "g0::0")])
    assert "types are not kept" in cli("train", "--data", "more.tsv", "--init-from", "old", "train.steps=2").err


@pytest.mark.parametrize("format", ["npy", "tsv", "parquet", "word2vec"])
def test_every_export_seeds_the_entities(cli, weeks, format):
    train(weeks[0], "old", "data.type_separator=::")
    cli("export", "old", "--format", format, "--out", "vectors")
    cli(
        "train",
        "--data",
        weeks[1],
        "--init-vectors",
        "vectors",
        "--freeze",
        "entities",
        "train.steps=9",
        "--out",
        "new",
    )
    np.testing.assert_array_equal(*(kgtrain.load(run).entity_vectors("g4::2") for run in ("old", "new")))


@pytest.mark.parametrize("file", ["tabs.tsv", "commas.csv", "floats.parquet", "index last.parquet"])
def test_vectors_as_pandas_saves_them(file):
    frame = pd.DataFrame([[0.5, 1.0, 2.0], [3.0, -4.0, 1e-9]], index=["New York", "007"])
    if file.startswith("index"):
        frame.rename(columns=str).assign(kind=["a", "b"]).to_parquet(file)
    elif file.endswith("parquet"):
        frame.rename(columns=str).reset_index().assign(kind=pd.Categorical(["a", "b"])).to_parquet(file)
    else:
        frame.to_csv(file, sep="\t" if file.endswith("tsv") else ",")
    names, values, _ = read_vectors(Path(file))
    assert names.to_pylist() == ["New York", "007"]
    np.testing.assert_array_equal(values, frame.to_numpy(np.float32))


@pytest.mark.parametrize(
    "file", ["numbered rows.csv", "numbered columns.csv", "columns.parquet", "index.parquet", "index as range.parquet"]
)
def test_whole_numbers_are_values_unless_they_are_ids(file):
    frame = pd.DataFrame({"id": [1, 0], "rings": [3, 4], "mass": [0.5, 1.5], "bit": [1, 0]})
    if file == "numbered rows.csv":
        frame.to_csv(file)
    elif file == "numbered columns.csv":
        frame.to_csv(file, index=False, header=["id", 1, 2, 3])
    else:
        frame = frame.astype({"bit": bool})
        frame = frame.set_index(pd.RangeIndex(1, -1, -1, name="id")).drop(columns="id") if "index" in file else frame
        frame.to_parquet(file, index=True if file == "index.parquet" else None)
    names, values, _ = read_vectors(Path(file))
    assert (names.to_pylist(), values.tolist()) == (["1", "0"], [[3, 0.5, 1], [4, 1.5, 0]])


def test_a_word_may_be_any_white_space_but_a_space():
    Path("words.txt").write_text("2 2\n\xa0 1 2 \n\u3000x 3 4 \n")
    names, values, _ = read_vectors(Path("words.txt"))
    assert (names.to_pylist(), values.tolist()) == (["\xa0", "\u3000x"], [[1, 2], [3, 4]])


def test_what_cannot_be_taken_over_is_refused(cli, weeks):
    train(weeks[0], "old")
    untouched = contents("old")
    write_tsv("ragged.tsv", [("g1::0", 1, 2), ("g1::1", 1)])
    write_tsv("strangers.tsv", [("x", 1, 2)])
    for arguments, words in (
        (["--init-from", "old", "model.dim=32"], "model.dim is 32"),
        (["--init-from", "old", "--out", "old", "--overwrite"], "would change the run"),
        (["--init-vectors", "ragged.tsv"], "line 2"),
        (["--init-vectors", "strangers.tsv"], "no entity has a name"),
        (["--freeze", "all", *settings()], "needs --init-from"),
    ):
        assert words in cli("train", "--data", weeks[1], *arguments, status=2).err
    assert contents("old") == untouched
