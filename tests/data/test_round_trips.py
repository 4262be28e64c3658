"""What one command writes, the command that takes that kind of file reads back unchanged, for any names."""

import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read_tsv, train, write_tsv

import kgtrain
from kgtrain.data.formats.vectors import read_vectors
from kgtrain.data.loading import load_graph
from kgtrain.kg.graph import names_array

FRAGMENTS = [
    *'\t\n\r"",,;| \xa0\ufeff\u3000\x0b\x85\0#%=\\',
    "%20",
    "'",
    "'=",
    "a",
    "b",
    "007",
    "nan",
    "head",
    "tail",
    "東",
    "<a>",
]
LOOKALIKES = {
    "header": ("head", "relation", "tail"),
    "n-triples": ("<a>", "<b>", "<c> ."),
    "bz2": ("BZh91AY&SY", "r", "b"),
    "excel": ("sep=", "r", "b"),
    "rows in a name": ("a,b,c\nd,e,f", "r", "b"),
    "zero": ("a\0b", "r", "b"),
}


def write_parquet(triples):
    pq.write_table(pa.table(list(zip(*triples, strict=True)), names=["head", "relation", "tail"]), "graph.parquet")
    return "graph.parquet"


def random_graph(seed):
    chance = random.Random(seed)
    names = sorted({"".join(chance.choices(FRAGMENTS, k=chance.randint(1, 4))) for _ in range(14)})
    triples = {(chance.choice(names), chance.choice(names[:3]), chance.choice(names)) for _ in range(80)}
    return write_parquet(sorted(triples))


def named_splits(path):
    graph = load_graph(kgtrain.load_config(None, (), path).data, 0)
    return [[names.to_pylist() for names in graph.names_of(triples)] for triples in graph.splits.values()]


@pytest.mark.parametrize("seed", range(12))
def test_any_names(cli, seed):
    graph = random_graph(seed)
    cli("split", graph, "--out", "split")
    assert named_splits("split") == named_splits(graph)

    train(graph, "run", "train.steps=2", "eval.every=0")
    model = kgtrain.load("run")
    Path("predicted.tsv").write_bytes(cli("predict", "run", "--top", 300).out.encode())
    Path("scored.tsv").write_bytes(cli("score", "run", "predicted.tsv").out.encode())
    scored, predicted = model.score("scored.tsv"), model.predict(top=300)
    assert scored.select(["head", "relation", "tail", "score"]) == predicted.drop_columns("rank")
    carried = {"input_score": "score", "input_input_score": "score", "rank": "rank"}
    assert sorted(scored.column_names[4:]) == sorted(carried)
    for name, source in carried.items():
        assert scored[name].cast(predicted[source].type).to_pylist() == predicted[source].to_pylist()
    result = model.evaluate(ranks="ranks.tsv")
    assert model.evaluate(triples="ranks.tsv")["mrr"] == pytest.approx(result["mrr"])

    formats = "npy", "tsv", "parquet", "word2vec"
    for format in formats:
        model.export(format, format)
        vectors = read_vectors(Path(format))
        assert vectors.names_for(names_array(model.entities)).to_pylist() == list(model.entities)
        np.testing.assert_array_equal(vectors.values, model.entity_vectors())
    train(graph, "warm", f"init.vectors={formats[seed % 4]}", "init.freeze=entities", "train.steps=1", "eval.every=0")
    np.testing.assert_array_equal(kgtrain.load("warm").entity_vectors(), model.entity_vectors())


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_a_split_whose_first_triple_looks_like_something_else(cli, kind):
    graph = write_parquet([LOOKALIKES[kind], *((f"e{a}", "r", f"e{b}") for a in range(7) for b in range(7))])
    cli("split", graph, "--out", "split")
    assert named_splits("split") == named_splits(graph)


@pytest.mark.parametrize(("name", "suffix"), [('"Heroes"', ".tsv"), ("a\tb", ".parquet"), (" a", ".parquet")])
def test_a_split_is_plain_text_unless_a_name_rules_that_out(cli, name, suffix):
    cli("split", write_parquet([(f"e{n}", "r", name) for n in range(9)]), "--out", "split")
    assert {path.suffix for path in Path("split").iterdir()} == {suffix}


def test_quotes_that_kgtrain_would_not_have_written_stay_part_of_the_name(cli):
    write_tsv("scored.tsv", [("head", "relation", "tail", "score"), ('"Heroes"', '"x"@en', '" a"', 1)])
    assert cli("inspect", "scored.tsv", "--json").json["sample"] == [['"Heroes"', '"x"@en', " a"]]


def test_parquet_has_the_limit_of_a_line(cli):
    assert (
        "row 2: the triple is longer" in cli("inspect", write_parquet(["arb", ("x" * 2**20, "r", "b")]), status=2).err
    )


CELLS = {
    '=HYPERLINK("x")': '\'=HYPERLINK("x")',
    "@SUM(A1)": "'@SUM(A1)",
    "-2+3": "'-2+3",
    "=1+1": "'=1+1",
    "'=1+1": "''=1+1",
    "''+a": "'''+a",
    **{name: name for name in ("-7", "'-7", "'s-Hertogenbosch", "-", "plain")},
}


def test_results_guard_the_names_that_a_spreadsheet_would_run(cli):
    graph = write_tsv("graph.tsv", [(a, "+r", b) for a in CELLS for b in CELLS])
    train(graph, "run", "train.steps=2")
    model, question = kgtrain.load("run"), ("predict", "run", "--known", "keep", "--top", 999)
    assert set(model.entities) == {row["head"] for row in cli(*question, "--json").json["predictions"]} == set(CELLS)
    Path("predicted.tsv").write_text(cli(*question).out)
    Path("similar.tsv").write_text(cli("similar", "run", "plain", "--top", 99).out)
    assert {row[1] for row in read_tsv("similar.tsv")[1:]} == set(CELLS.values()) - {"plain"}
    assert {row[:2] for row in read_tsv("predicted.tsv")[1:]} == {(cell, "'+r") for cell in CELLS.values()}
    read_back = load_graph(kgtrain.load_config(data="predicted.tsv").data, 0)
    assert (set(read_back.entities.to_pylist()), read_back.relations.to_pylist()) == (set(CELLS), ["+r"])
    for format, file in (("tsv", "tsv"), ("npy", "npy/entities.tsv")):
        assert cli("export", "run", "--format", format, "--out", format).err == ""
        assert not any(row[0].lstrip('"').startswith(("=", "@", "-2")) for row in read_tsv(file))
        assert read_vectors(Path(format)).names.to_pylist() == model.entities

    write_tsv("cut.tsv", [("'@SUM(A1)", "'+r", "'s-Hertogenbosch", "=2+2")])
    scored = cli("score", "run", "cut.tsv", "data.columns=1,2,3").out.splitlines()[1].split("\t")
    assert scored[:3] + scored[4:] == ["'@SUM(A1)", "'+r", "'s-Hertogenbosch", "'=2+2"]
    for command in (("split", graph), ("export", "run", "--format", "dglke")):
        assert "a spreadsheet would run 5 names" in cli(*command, "--out", command[0]).err
