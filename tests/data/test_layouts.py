"""Graphs in the layouts in which they are published read as the same triples, in every format."""

import json
import random
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading_support import FORMS, named, read, reading, saved, stored
from support import write_tsv

import kgtrain
from kgtrain import InputError, load_config
from kgtrain.data.formats import text
from kgtrain.data.formats.triples import read_triples
from kgtrain.data.reading import read_graph

TRIPLES = [("oak", "hosts", "007"), ("007", "eats", "ivy"), ("ivy", "hosts", "Zoë, B"), ("Zoë, B", "eats", "oak")]
# Each is the layout, the names of the head, the relation and the tail, and the other columns with their values.
HEADERS = [
    ("kgx", "subject predicate object", {"id": "e1", "relation": "RO:1", "category": "biolink:Association"}),
    ("kgtk", "node1 label node2", {"id": "e1", "source": "CN", "node2;wikidatatype": "item"}),
    ("kgtk", "node1 relation node2", {"relation;label": "is a", "relation;dimension": "", "source": "CN"}),
    ("neo4j", ":START_ID :TYPE :END_ID", {"since:int": "1999", "relation": "old"}),
    ("neo4j", "subject:START_ID predicate:TYPE object:END_ID", {"source": "survey"}),
    ("primekg", "x_index relation y_index", {"display_relation": "x", "x_id": "1", "y_id": "1", "x_source": "NCBI"}),
    ("recbole", "head_id:token relation_id:token tail_id:token", {}),
    ("gephi", "Source Label Target", {"Type": "Undirected", "Id": "0", "timeset": ""}),
    ("sssom", "subject_id predicate_id object_id", {"subject_label": "", "object_label": "", "confidence": "0.9"}),
    ("plain", "h r t", {"source": "survey", "label": "some words"}),
    ("plain", "from rel to", {"source": "survey"}),
    ("plain", "source_id type target_id", {"source": "survey"}),
    ("plain", "source type target", {"label": "some words", "id": "4"}),
]


def rows_of(names, triples=TRIPLES, **others):
    return [dict(zip(names.split(), triple, strict=True)) | others for triple in triples]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 512)


@pytest.mark.parametrize(("layout", "names", "others"), HEADERS)
def test_a_layout_reads_in_any_format_and_order(layout, names, others):
    for form in FORMS:
        rows = rows_of(names, **others)
        order = random.Random(form).sample(list(rows[0]), len(rows[0]))
        result = reading(stored([{key: row[key] for key in order} for row in rows], form))
        assert (named(result.graph), result.reports["train"][0].detected["layout"]) == (TRIPLES, layout), form


def test_inspect_names_the_layout(cli):
    path = stored(rows_of("node1 label node2"), "tsv")
    assert "kgtk layout" in cli("inspect", path).out
    assert cli("inspect", path, "--json").json["files"][0]["layout"] == "kgtk"


def test_two_layouts_that_fit_are_refused_until_one_is_chosen():
    path = stored(rows_of("subject predicate object", node1="a", relation="r", node2="b"), "tsv")
    with pytest.raises(InputError, match=r"subject, predicate, object, node1.*kgx.*kgtk.*data\.layout"):
        read(path)
    assert (read(path, "data.layout=kgx"), read(path, "data.layout=kgtk")) == (TRIPLES, [("a", "r", "b")])
    assert read(saved("source,target,type,label\na,b,directed,r\n"), "data.layout=gephi") == [("a", "r", "b")]
    for wrong, words in (("gephi", "does not fit"), ("kgz", "should be one of")):
        with pytest.raises(InputError, match=words):
            read(path, f"data.layout={wrong}")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("source,target,combined_score\na,b,700\n", r"no column holds a relation.*data\.relation"),
        ("source,target,foo\na,b,0.5\nb,c,1\n", r"'foo' holds decimal numbers.*data\.relation"),
        (",source,target,foo\n0,a,b,0.5\n1,b,c,1\n", r"'foo' holds decimal numbers"),
        ("Source,Target,Type,Weight\na,b,Undirected,1\n", r"holds directions.*data\.relation"),
        ("Source,Target,Type,Label\na,b,treats,some words\n", r"line 2.*data\.columns"),
        (":START_ID,:END_ID,since:int\na,b,1999\n", r"data\.relation"),
        ("a\tb\nb\tc\n", r"data\.relation"),
        ("a b\nb c\n", r"data\.relation"),
        ("drug,relation,target,source\na,r,b,survey\n", r"ambiguous.*data\.columns"),
        ("source,source_type,relation,target,target_type\n1,x,r,1,y\n", r"'1' has the types.*data\.layout=typed"),
        ("subject,predicate,object,negated\na,r,b,\na,r,c,maybe\n", r"line 3.*'maybe'.*data\.truth"),
        ("head,relation,tail,label\na,r,b,1\na,r,c,0\na,r,d,\n", r"data\.truth=label"),
        ("head,interaction,tail,label\na,r,b,1\na,r,c,0\n", r"marks of true and false.*data\.truth=label"),
        ("predicate,object,negated\nr,b,false\n", "needs a head"),
        ("source,target,type,label\na,b,directed,r\n", r"data\.layout=gephi"),
        ("a b\nb c d\nc a b d\nd a b c e\n", "adjacency list"),
        ("a,r,b\nb,r,c,since,May\n", r"qualifiers.*data\.columns=1,2,3"),
        ("a,r,b,since,May\n", r"qualifiers.*data\.columns=1,2,3"),
        ("format-version: 1.4\n[Term]\n", "OBO"),
        ('<?xml version="1.0"?>\n<rdf:RDF>\n', "RDF/XML"),
        ('[\n  {"head": "a", "relation": "r", "tail": "b"}\n]\n', "one object on each line"),
        ('[{"head": "a", "relation": "r", "tail": "b"}]', "one object on each line"),
        ('{"h": "a", "r": "r", "t": "b"}\n\n{"h": "a", "r": "r"}\n', "line 3: t is empty"),
        ('{"h": "a", "r": "r", "t": "b"}\n{"h": "a", "r": \n', "line 2"),
        ('{"h": "a", "r": "r", "t": {"id": 1}}\n', "line 1: t holds a list or an object"),
        ('{"h": "a", "r": "r", "t": "\\ud800"}\n', "line 1.*surrogate"),
        ('{"h": ' + "[" * 10**5 + "]" * 10**5 + "}\n", "nested too deeply"),
        ("".join(f'{{"h": 1, "r": 1, "t": 1, "k{n}": 1}}\n' for n in range(2000)), "limit of 1,000"),
    ],
    ids=lambda value: value[:30],
)
def test_what_could_be_misread_is_refused(content, words):
    with pytest.raises(InputError, match=words):
        read(saved(content))


@pytest.mark.parametrize(
    ("content", "overrides"),
    [
        ("a\tb\nb\tc\n", []),
        ("a b\nb c\n", []),
        ("# A graph of 3 nodes\n# FromNodeId\tToNodeId\na\tb\nb\tc\n", []),
        ("target,score,source\nb,0.5,a\nc,0.1,b\n", []),
        ("a,b,0.5\nb,c,2\n", ["data.weight=3"]),
        ("Source,Target,Type,Id,Label\na,b,Directed,0,\nb,c,Directed,1,\n", []),
        ("x;drug;disease\n1;a;b\n2;b;c\n", ["data.columns=drug,disease"]),
        ("source,target,label\na,b,1\na,c,0\nb,c,1\n", []),
    ],
)
def test_pairs_train_as_one_relation(content, overrides):
    assert read(saved(content), "data.relation=links", *overrides) == [("a", "links", "b"), ("b", "links", "c")]


@pytest.mark.parametrize("content", ["a\tr\tb\n", "head,relation,tail\na,r,b\n"])
def test_triples_are_not_taken_for_pairs(content):
    with pytest.raises(InputError, match=r"data\.columns"):
        read(saved(content), "data.relation=links")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("column", "true", "false"), [("negated", False, True), ("predicate_modifier", "", "Not"), ("label", 1, 0)]
)
def test_false_rows_are_left_out_unless_all_are_wanted(form, column, true, false):
    rows = rows_of("subject predicate object", **{column: true})
    rows[1][column] = false
    source = stored(rows, form)
    assert read(source) == [TRIPLES[0], *TRIPLES[2:]]
    assert read(source, "data.truth=none") == TRIPLES
    (batch,) = read_triples(source, load_config().data, keep_others=True)[0]
    assert [str(mark).lower() for mark in batch.others[column].to_pylist()] == [str(r[column]).lower() for r in rows]


def test_a_mark_that_first_turns_up_late_counts(small_blocks):
    kept = [(f"e{n}", "r", "x") for n in range(200)]
    lines = [json.dumps(row) for row in rows_of("h r t", kept) + rows_of("h r t", [("a", "r", "b")], negated=True)]
    path = saved("\n".join(lines))
    assert read(path) == kept
    batches = list(read_triples(path, load_config().data, keep_others=True)[0])
    assert pa.concat_tables(rows.others for rows in batches)["negated"].to_pylist() == [None] * 200 + ["true"]
    signed = [*((*triple, 1) for triple in kept), ("a", "r", "b", -1)]
    assert read(write_tsv("signed.tsv", signed), "data.columns=1,2,3") == kept
    with pytest.raises(InputError, match=r"line 402.*data\.truth=none"):
        read(write_tsv("signed.tsv", [*signed, *signed[:-1], ("a", "r", "c", 7)]), "data.columns=1,2,3")


def test_a_fourth_column_of_zeros_and_ones_needs_a_setting():
    path = write_tsv("edges.tsv", [(*triple, n % 2) for n, triple in enumerate(TRIPLES)])
    with pytest.raises(InputError, match=r"data\.truth=4"):
        read(path, "data.columns=1,2,3")
    assert read(path, "data.truth=4") == TRIPLES[1::2]
    with pytest.raises(InputError, match=r"data\.truth asks for the column 'lable'"):
        read(path, "data.truth=lable", "data.columns=1,2,3")
    assert read(saved("head,verb,tail,label\na,r,b,1\na,r,c,0\n"), "data.truth=label") == [("a", "r", "b")]
    times = write_tsv("times.tsv", [(*triple, n) for n, triple in enumerate(TRIPLES)])
    assert read(times, "data.columns=1,2,3") == TRIPLES


def test_sssom_metadata_of_any_length_is_skipped():
    metadata = "#curie_map:\n" + "".join(f"#  p{n}: a, b\tc\td\te\tf\n" for n in range(50))
    rows = rows_of("subject_id predicate_id object_id", predicate_modifier="", subject_label="some words")
    assert read(saved(metadata + stored(rows, "tsv").read_text(encoding="utf-8"))) == TRIPLES


@pytest.mark.parametrize("form", FORMS)
def test_ids_that_count_in_each_type_are_different_entities(form):
    rows = rows_of("head relation tail", [(0, "r", 0), (1, "r", 0)], head_type="drug", tail_type="gene")
    graph = reading(source := stored(rows, form)).graph
    assert named(graph) == [("drug::0", "r", "gene::0"), ("drug::1", "r", "gene::0")]
    assert [graph.types.names[n] for n in graph.types.ids] == ["drug", "gene", "drug"]
    assert read(source, "data.layout=plain") == [("0", "r", "0"), ("1", "r", "0")]
    assert next(read_triples(stored(rows[1:], form), load_config().data)[0]).heads.to_pylist() == ["drug::1"]


def test_types_and_labels_come_from_the_edges():
    graph = reading(
        saved("relation,x_index,x_type,x_name,y_index,y_type,y_name\nr,5,a,Oak,6,b,\nr,6,b,Ivy,7,a,\n")
    ).graph
    assert (graph.entities.to_pylist(), graph.labels.to_pylist()) == (["5", "6", "7"], ["Oak", "Ivy", ""])
    assert (graph.types.names, graph.types.ids.tolist()) == (["a", "b"], [0, 1, 0])
    assert read(saved(":START_ID(Person),:END_ID(Film),:TYPE\n1,1,IN\n")) == [("Person::1", "IN", "Film::1")]
    assert read(saved("head,head_type,relation,tail,tail_type\nG::1,G,r,G::2,G\n")) == [("G::1", "r", "G::2")]
    path = saved("source,source_type,relation,target,target_type\na,x,r,b,y\n")
    assert (read(path), reading(path).graph.types) == ([("a", "r", "b")], None)
    assert read(path, "data.layout=typed") == [("x::a", "r", "y::b")]


@pytest.mark.parametrize("header", [",0,1,2", '"","V1","V2","V3"', "0,1,2", "column_1,column_2,column_3"])
def test_numbers_for_column_names_are_a_header(header):
    row = "0,a,r,b" if header.count(",") == 3 else "a,r,b"
    assert read(saved(f"{header}\n{row}\n")) == [("a", "r", "b")]


def test_a_first_triple_of_ids_is_no_header():
    assert read(saved("0,1,2\n2,1,0\n")) == [("0", "1", "2"), ("2", "1", "0")]


def test_rows_may_be_ragged_only_where_the_positions_are_given():
    path = saved("a,r,b\nb,r,c,since,May\nc,r,a\n")
    assert read(path, "data.columns=1,2,3") == [("a", "r", "b"), ("b", "r", "c"), ("c", "r", "a")]
    (batch,) = read_triples(path, load_config(None, ["data.columns=1,2,3"]).data, keep_others=True)[0]
    assert batch.others.to_pydict() == {"column_4": ["", "since", ""], "column_5": ["", "May", ""]}
    for overrides in ([], ["data.columns=hrt"]):
        with pytest.raises(InputError, match=r"line 2.*data\.columns=1,2,3"):
            read(path, *overrides)


def test_json_names_stay_as_written():
    content = '{"h": 1.10, "r": "2020-01-01", "t": 12345678901234567890123}\n{"t": "7", "h": 7, "r": true}\n'
    assert read(saved(content)) == [("1.10", "2020-01-01", "12345678901234567890123"), ("7", "true", "7")]
    assert read(saved('["a", "r", "b"]\n')) == [("a", "r", "b")]
    assert read(saved('{"a": 1}\t[r]\tb\n')) == [('{"a": 1}', "[r]", "b")]


@pytest.mark.parametrize("start", ["score", "side\trank"])
def test_kgtrains_output_reads_back_whatever_follows(start):
    more = {"known": "false", "negated": "true", "subject": "x", "predicate": "y", "object": "z", "relation": "q"}
    more |= {"head_type": "a", "tail_type": "b"}
    header = ["head", "relation", "tail", *start.split(), *more]
    rows = [(*triple, *[1] * len(start.split()), *more.values()) for triple in [*TRIPLES, ('" a"', "r", "b")]]
    assert read(write_tsv("scored.tsv", [header, *rows])) == [*TRIPLES, (" a", "r", "b")]


@pytest.mark.parametrize(
    "names",
    [
        ("train.tsv", "val.tsv", "test.tsv"),
        ("FB15k-237_train.txt", "FB15k-237_valid.txt", "FB15k-237_test.txt"),
        ("mtr100-train.txt", "mtr100-dev.txt", "mtr100-test.txt"),
        ("train_triples.csv", "validation_triples.csv", "test_triples.csv"),
        ("wn.train", "wn.valid", "wn.test"),
        ("train-00000-of-00001.tsv", "validation-00000-of-00001.tsv", "test-00000-of-00001.tsv"),
        ("split=train/part-0.tsv", "split=valid/part-0.tsv", "split=test/part-0.tsv"),
    ],
)
def test_common_names_of_splits(names):
    for name, triple in zip((*names, "test_negatives.txt"), TRIPLES, strict=True):
        saved("\t".join(triple), f"data/{name}")
    result = reading("data")
    assert [named(result.graph, split) for split in result.graph.splits] == [[triple] for triple in TRIPLES[:3]]
    assert not result.is_unsplit


def test_two_families_of_splits_are_refused_and_a_lone_file_is_unsplit():
    saved("a\tr\tb\n", "data/a_train.txt")
    assert reading("data").is_unsplit
    for name in ("a_test", "b_train", "b_test"):
        saved("a\tr\tb\n", f"data/{name}.txt")
    with pytest.raises(InputError, match=r"a_train\.txt and b_train\.txt"):
        reading("data")


@pytest.mark.parametrize(
    ("name", "ids", "content"),
    [
        ("train2id.txt", (0, 1, 2, 0), "2\n0 2 0\n2 1 0\n"),
        ("train.txt", (0, 1, 2, 0), "0\t2\t0\n2\t1\t0\n"),
        ("train.txt", (0, 1, 2, 0), "0\t0\t2\n2\t0\t1\n"),
        ("train.txt", (10, 25, 30, 1), "10\t1\t30\n30\t1\t25\n"),
    ],
)
def test_ids_are_read_in_the_order_that_fits_their_maps(name, ids, content):
    saved("3\na\t{}\nb\t{}\nc\t{}\n".format(*ids), "data/entity2id.txt")
    saved(f"r\t{ids[3]}\n", "data/relation2id.txt")
    saved(content, f"data/{name}")
    assert read("data") == [("a", "r", "c"), ("c", "r", "b")]


@pytest.mark.parametrize("folder", ["data", "data/train"])
def test_a_column_may_stand_in_the_names_of_folders(folder):
    triples = [("a", "is a/b", "c"), ("c", "r", "a")]
    pq.write_to_dataset(pa.Table.from_pylist(rows_of("head relation tail", triples)), folder, ["relation"])
    assert read("data") == triples


def test_the_reference_layouts(cli, reference_data):
    for name, expected in json.loads((reference_data / "real-layouts/expected.json").read_text()).items():
        arguments = "inspect", reference_data / "real-layouts" / name, *expected.get("args", ())
        if "triples" in expected:
            result = cli(*arguments, "--json").json
            assert all(result[key] == expected[key] for key in ("triples", "entities", "relations")), name
        else:
            message = cli(*arguments, status=2).err.replace(name, "")
            assert all(word in message for word in expected["error_mentions"]), name


class TestTablesInMemory:
    def test_an_index_is_no_column_and_categories_and_integers_are_names(self):
        frame = pd.DataFrame({0: [1, 2, 3], 1: pd.Categorical(["r", "q", "r"]), 2: ["x", "y", "z"]}, index=[*"abc"])
        expected = [("1", "r", "x"), ("2", "q", "y"), ("3", "r", "z")]
        polars = pl.DataFrame(expected, orient="row").cast({"column_0": pl.Int8, "column_1": pl.Categorical})
        batch = pa.record_batch(list(zip(*expected, strict=True)), names=[*"abc"])
        for source in (frame, polars, batch, iter(expected), pd.Series(expected), pd.DataFrame(expected).to_numpy()):
            assert read(source) == expected

    @pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
    @pytest.mark.parametrize("tails", [["a", None], [1.0, float("nan")], ["a", ""]])
    def test_a_gap_is_refused_with_its_row(self, make, tails):
        with pytest.raises(InputError, match="row 2: tail is empty"):
            read(make({"head": ["a", "b"], "relation": ["r", "r"], "tail": tails}))

    @pytest.mark.parametrize(
        ("source", "words"),
        [
            ([("a", "r")], "three names"),
            (["abc"], "three names"),
            ([("a", "r", 1)], "three names"),
            ([("a", "r", "")], "empty name"),
            (7, "a file, a table or a list"),
            (pd.DataFrame({"h": ["a", 1], "r": "r", "t": "b"}), "column h"),
            (pl.LazyFrame({"h": ["a"]}), "LazyFrame"),
            (pa.table({"h": [["a"]], "r": ["r"], "t": ["b"]}), "holds list"),
        ],
    )
    def test_what_is_no_table_of_names_is_refused(self, source, words):
        with pytest.raises(InputError, match=words):
            read(source)

    def test_columns_of_any_type_may_stand_beside_the_triple(self):
        frame = pl.DataFrame(rows_of("h r t", note="x", kind="y", label=["a", "b"])).cast({"kind": pl.Categorical})
        assert read(frame) == TRIPLES
        (batch,) = read_triples(frame.drop("label"), load_config().data, keep_others=True)[0]
        assert batch.others.take([0]).to_pylist() == [{"note": "x", "kind": "y"}]

    def test_splits_share_their_ids(self):
        weighted = pl.DataFrame(rows_of("head relation tail", TRIPLES[:2], weight=2))
        result = read_graph(load_config().data, {"train": weighted, "test": TRIPLES[2:]})
        assert (named(result.graph), named(result.graph, "test")) == (TRIPLES[:2], TRIPLES[2:])
        assert (len(result.graph.entities), result.graph.weights.tolist(), result.is_unsplit) == (4, [2, 2], False)
        assert reading(weighted).is_unsplit

    @pytest.mark.parametrize("form", FORMS)
    def test_other_columns_are_carried(self, form):
        rows = rows_of("head relation tail", note="007", weight=2)
        (batch,) = read_triples(stored(rows, form), load_config().data, keep_others=True)[0]
        weight = "2" if form in ("tsv", "csv.gz", "jsonl") else 2
        assert batch.others.to_pylist() == [{"note": "007", "weight": weight}] * 4
        for source in (TRIPLES, write_tsv("plain.tsv", TRIPLES)):
            assert next(read_triples(source, load_config().data, keep_others=True)[0]).others.shape == (4, 0)


def test_ids_that_never_repeat_across_types_keep_their_names(cli):
    Path("edges.csv").write_text("head,relation,tail,head_type,tail_type\na,r,b,drug,gene\nc,r,b,drug,gene\n")
    for how, names, types in (
        ([], "a b c", None),
        (["data.layout=typed"], "drug::a drug::c gene::b", {"drug", "gene"}),
    ):
        cli("train", "--data", "edges.csv", "--out", "run", "--overwrite", "data.split=false", "train.steps=1", *how)
        model = kgtrain.load("run")
        assert (sorted(model.entities), model.types and set(model.types)) == (names.split(), types)
        assert len(model.score("edges.csv")) == 2


def test_a_first_triple_with_the_words_of_a_header():
    triples = [("source", "feeds", "target"), ("target", "feeds", "sea"), ("rain", "fills", "source")]
    assert read(write_tsv("all.tsv", triples)) == triples
    path = write_tsv("unclear.tsv", triples[:2])
    with pytest.raises(InputError, match=r"'feeds' is a relation too.*data\.header"):
        read(path)
    assert (read(path, "data.header=false"), read(path, "data.header=true")) == (triples[:2], triples[1:2])
    assert read(write_tsv("header.tsv", [("source", "relation", "target"), *triples])) == triples


def test_the_note_counts_the_false_rows():
    result = reading(saved("a\tr\tb\t1\na\tr\tc\t-1\na\tr\td\t1\n"), "data.truth=4")
    assert result.reports["train"][0].counts == {"rows marked false left out (data.truth)": 1}


@pytest.mark.parametrize("form", ["tsv", "parquet"])
def test_two_columns_that_differ_in_a_word_for_from_and_to(form):
    assert read(stored(rows_of("src_key relation dst_key", from_date="May", to_date="June"), form)) == TRIPLES
    with pytest.raises(InputError, match=r"data\.columns"):
        read(stored(rows_of("drug relation gene", from_date="May", to_date="June"), form))


def test_recboles_users_are_not_its_items():
    path = saved("user_id:token\titem_id:token\trating:float\n3\t3\t5\n")
    assert read(path, "data.relation=rated") == [("user::3", "rated", "item::3")]
    assert read(path) == [("user::3", "interacts", "item::3")]
