"""Labels, typed predictions and the choice of what `eval` measures, against the slow model."""

import csv
import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from oracles import SlowModel
from support import SIMULATED, events, read_tsv, run, saved, settings, train, write_splits, write_tsv

import kgtrain
from kgtrain.ranking import top as search
from kgtrain.ranking.scorer import BlockSizes

SIZES = {"drug": 12, "gene": 45, "disease": 8}
RELATIONS = {"treats": ("drug", "disease"), "binds": ("drug", "gene"), "causes": ("gene", "disease")}
ODD_LABELS = {"d0": "cold", "g0": "cold", "g1": "", "g2": "g3", "g4": 'say "=1+1"\t<b>'}
TYPES = {f"{kind[1 if kind == 'disease' else 0]}{n}": kind for kind, size in SIZES.items() for n in range(size)}
LABELS = {name: ODD_LABELS.get(name, f"The {kind} {name}") for name, kind in TYPES.items()}
SHOWN = {name: label or name for name, label in LABELS.items()}


def rows(text):
    return list(csv.DictReader(text.splitlines(keepends=True), delimiter="\t"))


def typed_triples():
    every = [
        (head, relation, tail)
        for relation, ends in RELATIONS.items()
        for head, tail in itertools.product(TYPES, TYPES)
        if (TYPES[head], TYPES[tail]) == ends
    ]
    return [every[n] for n in np.random.default_rng(0).permutation(len(every))[:500]]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_splits(tmp_path_factory.mktemp("typed"), typed_triples())
    with (folder.parent / "nodes.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("id", "name", "kind"), *((name, LABELS[name], TYPES[name]) for name in TYPES)])
    return folder, f"data.nodes={folder.parent / 'nodes.csv'}"


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    train(data[0], out := tmp_path_factory.mktemp("labelled") / "run", data[1])
    return out


def test_every_result_has_labels_after_its_own_columns(cli, trained):
    write_tsv("given.tsv", [("d1", "binds", "g1"), ("d0", "binds", "g4")])
    cli("eval", trained, "--ranks", "ranks.tsv")
    for text, own in (
        (cli("predict", trained, "--head", "d1", "--known", "mark", "--top", 99).out, ["score", "rank", "known"]),
        (cli("score", trained, "given.tsv").out, ["score"]),
        (Path("ranks.tsv").read_text(), ["side", "rank"]),
    ):
        assert list(rows(text)[0]) == ["head", "relation", "tail", *own, "head_label", "tail_label"]
        assert all(row[f"{end}_label"] == SHOWN[row[end]] for row in rows(text) for end in ("head", "tail"))
    for row in rows(cli("similar", trained, "g4", "--top", 99).out):
        assert list(row.values())[4:] == [SHOWN["g4"], SHOWN[row["neighbour"]]]
    write_tsv("own.tsv", [("d1", "mine"), ("binds", "binds to")])
    first = rows(cli("score", trained, "given.tsv", "--labels", "own.tsv").out)[0]
    assert list(first.items())[4:] == [("head_label", "mine"), ("relation_label", "binds to"), ("tail_label", "g1")]
    model = kgtrain.load(trained)
    assert (model.labels, model.types) == ([SHOWN[e] for e in model.entities], [TYPES[e] for e in model.entities])
    cli("report", trained, "--out", "report.html")
    assert "The disease i" in Path("report.html").read_text()


@pytest.mark.parametrize("format", ["tsv", "parquet", "npy"])
def test_exports_end_with_labels_and_still_start_a_run(cli, data, trained, format):
    cli("export", trained, "--format", format, "--out", "out")
    if format == "parquet":
        table = pq.read_table("out").to_pylist()
    else:
        table = rows(Path("out" if format == "tsv" else "out/entities.tsv").read_text())
    assert (list(table[0])[:2], list(table[0])[-1]) == (["name", "type"], "label")
    assert {row["name"]: row["label"] for row in table} == SHOWN
    train(data[0], "again", "init.vectors=out", "init.freeze=entities")
    np.testing.assert_array_equal(saved("again")["entity"], saved(trained)["entity"])


@pytest.mark.parametrize("count", [1, 300])
def test_a_label_names_its_entity_unless_it_is_ambiguous_or_an_id(cli, trained, count):
    model = kgtrain.load(trained)
    by_label = model.score([("The drug d1", "binds", ODD_LABELS["g4"]), ("d1", "binds", "g3")] * count)
    assert by_label.equals(model.score([("d1", "binds", "g4"), ("d1", "binds", "g3")] * count))
    assert model.predict(["d1", "The drug d1"], "binds").equals(model.predict("d1", "binds"))
    with pytest.raises(kgtrain.InputError, match=r"'cold' is the label of 2 .*'(d0' \(drug|g0' \(gene)\), '[dg]0'"):
        model.entity_vectors(["cold"] * count)
    with pytest.raises(kgtrain.InputError, match="unknown name"):
        model.entity_vectors([""] * count)
    assert "'d0' (drug)" in cli("predict", trained, "--head", "cold", "--skip-unknown", status=2).err
    assert "Did you mean 'The drug d11'" in cli("predict", trained, "--head", "the drug d11", status=2).err


def test_labels_survive_a_warm_start_and_a_resume_and_are_checked(cli, data, trained):
    train(data[0], "warm", f"init.run={trained}")
    train(data[0], "warm", f"init.run={trained}", "train.steps=50", resume=True)
    assert kgtrain.load("warm").labels == kgtrain.load(trained).labels
    table = pq.read_table("warm/graph/entities.parquet")
    for changed in (table.drop_columns("label"), table.set_column(2, "label", table["label"][::-1])):
        pq.write_table(changed, "warm/graph/entities.parquet")
        assert "checksum of labels" in cli("predict", "warm", "--head", "d1", status=2).err


@pytest.mark.parametrize("ask", ["head", "relation", "tail"])
@pytest.mark.parametrize("given", [(), ("head",), ("relation",), ("tail",), ("head", "relation"), ("head", "tail")])
def test_open_slots_take_the_types_that_the_relation_has(trained, monkeypatch, given, ask):
    monkeypatch.setattr(search, "_MOST_QUERIES", 7)
    monkeypatch.setattr("kgtrain.ranking.scorer._CPU_SIZES", BlockSizes(3, 4, 2**10))
    slow, model = SlowModel(trained), kgtrain.load(trained, "cpu")
    question = {slot: {"head": "d1", "relation": "treats", "tail": "i2"}[slot] for slot in given}
    every, looped = [], {relation for head, relation, tail in slow.splits["train"] if head == tail}
    for anchor, relation in itertools.product(range(len(TYPES)), range(len(RELATIONS))):
        for other, score in enumerate(slow.scores(anchor, relation, ask == "head")):
            head, tail = (other, anchor) if ask == "head" else (anchor, other)
            names = {"head": slow.entities[head], "relation": slow.relations[relation], "tail": slow.entities[tail]}
            if question.items() <= names.items() and (head != tail or relation in looped):
                every.append((-score, tuple(names.values())))
    best = [triple for _, triple in sorted(every)]
    typed = [triple for triple in best if RELATIONS[triple[1]] == (TYPES[triple[0]], TYPES[triple[2]])]
    for untyped, expected in ((False, typed), (True, best)):
        found = model.predict(**question, ask=ask, per=(), top=30, known="keep", untyped=untyped).to_pylist()
        assert [(row["head"], row["relation"], row["tail"]) for row in found] == expected[:30]


def test_what_the_user_names_beats_the_relations_types(cli, trained):
    finished = cli("predict", trained, "--head", "d1", "--relation", "treats", "--type", "gene")
    assert [TYPES[row["tail"]] for row in rows(finished.out)] == ["gene"] * 10
    finished = cli("predict", trained, "--head", "g5", "--relation", "treats", "--top", 99)
    assert [TYPES[row["tail"]] for row in rows(finished.out)] == ["disease"] * 8
    assert "'g5' is of the type 'gene', which is never the head" in finished.err
    for options in ((), ("--best-per-candidate",)):
        finished = cli("predict", trained, "--head", "i1", "--json", *options)
        assert finished.json["predictions"] == []
        assert "--untyped" in finished.err


def test_predict_as_json_has_the_rows_of_the_table(cli, trained, monkeypatch):
    monkeypatch.setattr(search, "_MOST_QUERIES", 7)
    question = "predict", trained, "--relation", "binds", "--per", "head", "--known", "mark", "--top", 45
    kinds = {"score": float, "rank": int, "known": json.loads}
    expected = [{key: kinds.get(key, str)(cell) for key, cell in row.items()} for row in rows(cli(*question).out)]
    assert cli(*question, "--json").json["predictions"] == expected
    assert len(expected) == 12 * 45


def test_score_carries_other_columns_through(cli, trained):
    Path("in.csv").write_text(
        'note,tail,score,head,relation\n007,g1,1e0,d1,binds\nx,who,2,d1,binds\n"a\tb",g2,,d2,binds\n'
    )
    found = rows(cli("score", trained, "in.csv", "--skip-unknown").out)
    assert list(found[0])[3:] == ["score", "head_label", "tail_label", "note", "input_score"]
    assert [(row["tail"], row["note"], row["input_score"]) for row in found] == [
        ("g1", "007", "1e0"),
        ("g2", "a\tb", ""),
    ]
    table = pa.table({"head": ["d1"], "relation": ["binds"], "tail": ["g1"], "papers": [[1, 2]], "year": [None]})
    pq.write_table(table, "in.parquet")
    assert list(rows(cli("score", trained, "in.parquet").out)[0].values())[-2:] == ["[1, 2]", ""]
    Path("guesses.tsv").write_text(cli("predict", trained, "--head", "d1", "--top", 99).out)
    again = rows(cli("score", trained, "guesses.tsv").out)
    assert list(again[0])[3:] == ["score", "head_label", "tail_label", "input_score", "rank"]
    assert all(row["score"] == row["input_score"] for row in again)


@pytest.mark.parametrize("kind", [list, pd.DataFrame, pl.DataFrame, pa.table])
def test_tables_and_lists_work_as_files_do(data, kind):
    def table(split):
        triples = read_tsv(data[0] / f"{split}.tsv")
        heads, relations, tails = map(list, zip(*triples, strict=True))
        return triples if kind is list else kind({"object": tails, "predicate": relations, "subject": heads})

    config = kgtrain.load_config(None, settings(data[1]))
    splits = {split: table(split) for split in ("train", "valid", "test")}
    result, expected = kgtrain.train(config, "run", data=splits), train(data[0], "files", data[1])
    model = kgtrain.load("run")
    assert result["test"]["mrr"] == expected["test"]["mrr"] == model.evaluate(triples=table("test"))["mrr"]
    assert model.score(table("test")).equals(model.score(data[0] / "test.tsv"))
    with pytest.raises(kgtrain.InputError, match="the data has changed"):
        kgtrain.train(config, "run", data=splits | {"test": table("valid")}, resume=True)
    assert kgtrain.train(config, "one", data=table("train"))["test"]["queries"] == 2 * round(0.05 * 380)


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("side", ["both", "tail", "head"])
@pytest.mark.parametrize("relations", [None, ["binds"], ["treats", "causes"]])
@pytest.mark.parametrize("among", [None, list(TYPES)[::2]])
def test_eval_measures_the_chosen_question(trained, among, relations, side, typed):
    slow = SlowModel(trained)
    triples = [each for each in slow.splits["test"] if not relations or slow.relations[each[1]] in relations]

    def competes(answer, other):
        name = slow.entities[other]
        return name in (among or TYPES) and not (typed and TYPES[name] != TYPES[slow.entities[answer]])

    queries = [(end, triple, triple[2 if end == "tail" else 0]) for end in ("tail", "head") for triple in triples]
    is_asked = [side in (end, "both") and competes(answer, answer) for end, _, answer in queries]
    expected = slow.ranks(triples, competes=competes)[is_asked]
    degrees = Counter(end for head, _, tail in slow.splits["train"] for end in (head, tail))
    slow.scores = lambda *_: [degrees[entity] for entity in range(len(TYPES))]
    by_degree = slow.ranks(triples, competes=competes)[is_asked]

    result = kgtrain.load(trained).evaluate(relation=relations, side=side, among=among, typed=typed, ranks="ranks.tsv")
    assert [float(row["rank"]) for row in rows(Path("ranks.tsv").read_text())] == expected.tolist()
    assert (result["mrr"], result["baseline"]["mrr"]) == pytest.approx((np.mean(1 / expected), np.mean(1 / by_degree)))
    protocol = result["protocol"]
    assert (protocol["sides"], protocol["relations"], protocol["among"]) == (side, relations, among and len(among))
    assert protocol["unlisted_answers"] == len(triples) * (1 + (side == "both")) - len(expected)
    assert not protocol["sampled"]


def test_a_run_validates_by_its_question_and_keeps_it(cli, data):
    write_tsv("drugs.txt", [[SHOWN[f"d{n}"]] for n in range(1, 9)])
    question = "eval.relations=binds", "eval.side=head", "eval.among=drugs.txt"
    result = train(data[0], "run", data[1], *question, "train.patience=2")
    flags = "--relation", "binds", "--side", "head", "--among", "drugs.txt"
    best = max(event["mrr"] for event in events("run", "validation"))
    assert cli("eval", "run", "--everything", *flags, "--split", "valid", "--json").json["mrr"] == best
    Path("drugs.txt").unlink()
    assert cli("eval", "run", "--json").json["mrr"] == result["test"]["mrr"]
    text = cli("eval", "run").out
    assert "of 'binds', head side, against the entities of the relation's types in a list of 8" in text
    assert "whose answer is not in the list" in text
    assert cli("eval", "run", "--everything", "--json").json["queries"] == 120
    assert train(data[0], "run", data[1], *question, "train.steps=60", resume=True)["test"]["protocol"]["among"] == 8
    shutil.copytree("run", "damaged")
    Path("damaged/graph/among.npy").unlink()
    assert "checksum of shortlist" in cli("eval", "damaged", status=2).err


def test_a_question_without_triples_is_refused_before_training(cli, data, trained):
    write_tsv("genes.txt", [["g5"]])
    start = "train", "--data", data[0], "--out", "run"
    assert "Did you mean 'binds'" in cli(*start, "eval.relations=bind", status=2).err
    assert "none of the valid" in cli(*start, "eval.relations=treats", "eval.among=genes.txt", status=2).err
    assert not Path("run").exists()
    assert "none of the test" in cli("eval", trained, "--relation", "treats", "--among", "genes.txt", status=2).err


@pytest.mark.parametrize("name", ["complex", "transr"])
def test_a_loaded_model_answers_as_the_command_does(cli, data, name):
    train(data[0], "run", data[1], f"model.name={name}")
    model = kgtrain.load("run")
    for slot, entity in itertools.product(("head", "tail"), ("d3", "g7", "i1", "The gene g9")):
        for known in ("mark", "exclude"):
            printed = cli("predict", "run", f"--{slot}", entity, "--known", known, "--top", 50, "--json")
            found = model.predict(**{slot: entity}, known=known, top=50).drop_columns("score").to_pylist()
            assert found == [{key: row[key] for key in row if key != "score"} for row in printed.json["predictions"]]


def test_a_loaded_model_copies_its_tables_to_a_card_once(trained):
    script = f"""
import kgtrain
model, on_cpu = kgtrain.load({str(trained)!r}, 0), kgtrain.load({str(trained)!r}, "cpu")
first = model.predict("d1", "binds")
tables = dict(model._run.vectors.scorer.tables)
assert all(table.device.type != "cpu" for table in tables.values())
assert first["tail"] == model.predict("d1", "binds")["tail"] == on_cpu.predict("d1", "binds")["tail"]
assert all(model._run.vectors.scorer.tables[name] is table for name, table in tables.items())
assert model.evaluate()["mrr"] == on_cpu.evaluate()["mrr"]
"""
    Path("ask.py").write_text(script)
    run(module=("ask.py",), environment=SIMULATED, fresh=True)
