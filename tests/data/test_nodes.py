"""A node table gives entities their labels and types."""

import csv
import gzip
from pathlib import Path

import pytest
from reading_support import reading, saved, stored

from kgtrain import InputError

NODES = [("3", "", "Gene"), ("9", "Unused", "Gene"), ("007", 'the "Mox", too', "Drug"), ("7", "Zoë", "Gene")]
EXPECTED = {"007": ('the "Mox", too', "Drug"), "7": ("Zoë", "Gene"), "3": ("", "Gene")}


def described(nodes, *overrides, edges="007\tr\t7\n7\tr\t3\n"):
    graph = reading(saved(edges), f"data.nodes={nodes}", *overrides).graph
    nothing = [None] * len(graph.entities)
    labels = nothing if graph.labels is None else graph.labels.to_pylist()
    types = nothing if graph.types is None else [graph.types.names[number] for number in graph.types.ids]
    return dict(zip(graph.entities.to_pylist(), zip(labels, types, strict=True), strict=True))


@pytest.mark.parametrize("form", ["tsv", "csv.gz", "parquet", "jsonl"])
@pytest.mark.parametrize(
    ("names", "others"),
    [
        ("id name kind", {}),
        ("Id Label Type", {"timeset": ""}),
        ("id name category", {"type": "SO:1", "provided_by": "x"}),
        ("key:ID name :LABEL", {"born:int": "1"}),
        ("node_index node_name node_type", {"node_id": "1", "node_source": "NCBI"}),
    ],
)
def test_known_headers_in_any_format(form, names, others):
    rows = [others | dict(zip(names.split()[::-1], node[::-1], strict=True)) for node in [*NODES, NODES[0]]]
    assert described(stored(rows, form, "nodes")) == EXPECTED


@pytest.mark.parametrize(
    ("content", "overrides", "expected"),
    [
        ("Id,Label\n7,Seven\n", [], ("Seven", None)),
        ('id,name\n7," "\n', [], ("", None)),
        ("id,name\n7,a\tb\n3,c\n", [], ("a\tb", None)),
        ("Nodes of May\n\nid;type\n7;a\n3;a\n007;b\n", [], (None, "a")),
        ('id\tname\tkind\n7\t"S"\t"a"\n3\t"T"\t"a"\n"007"\t"B"\t"b"\n', [], ("S", "a")),
        ("7\tSeven\n3\n", ["data.node_columns=1,2"], ("Seven", None)),
        ("x,key,y\nSeven,7,a\n", ["data.node_columns=key,x,_"], ("Seven", None)),
        ("id,name,category\n7,S,a|c\n3,T,a\n007,B,b\n", [], ("S", "a")),
        ("".join(f'{{"id": "{n}", "category": ["a", "c"]}}\n' for n in EXPECTED), [], (None, "a")),
    ],
)
def test_other_shapes(content, overrides, expected):
    assert described(saved(content, "nodes.txt"), *overrides)["7"] == expected


def test_lists_of_types_in_parquet_and_other_encodings():
    rows = [{"id": name, "name": label, "category": [kind, "Thing"]} for name, label, kind in NODES]
    assert described(stored(rows, "parquet", "nodes")) == EXPECTED
    for encoding, overrides in (("utf-16", []), ("latin-1", ["data.encoding=latin-1"])):
        Path("nodes.csv").write_text("id,name\n7,Zoë\n", encoding=encoding)
        assert described("nodes.csv", *overrides)["7"] == ("Zoë", None)


def test_ids_that_count_in_each_type_find_their_rows():
    edges = "head_type,head,relation,tail_type,tail\ndrug,0,r,gene,0\n"
    nodes = saved("id,name,type\n0,Aspirin,drug\n0,TP53,gene\n", "nodes.csv")
    assert described(nodes, edges=edges) == {"drug::0": ("Aspirin", "drug"), "gene::0": ("TP53", "gene")}
    nodes, edges = (
        saved(":ID(P),name,:LABEL\n1,Ada,Person;Poet\n", "nodes.csv"),
        ":START_ID(P),:END_ID(P),:TYPE\n1,1,r\n",
    )
    assert described(nodes, edges=edges) == {"P::1": ("Ada", "Person")}


def test_an_entity_without_a_row_has_the_type_in_its_name_if_all_others_do():
    edges = "a::1\tr\tb::2\n"
    assert described(saved("id,name,kind\na::1,One,a\n", "nodes.csv"), edges=edges)["b::2"] == ("", "b")
    with pytest.raises(InputError, match="1 of the entities have no type"):
        described(saved("id,name,kind\na::1,One,x\n", "nodes.csv"), edges=edges)


def test_types_from_the_names_win():
    nodes = saved("id,name,kind\na:1,One,x\n", "nodes.csv")
    assert described(nodes, "data.type_separator=:", edges="a:1\tr\tb:2\n") == {"a:1": ("One", "a"), "b:2": ("", "b")}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("id,name,kind\n7,S,a\n3,T,\n", r"2 of the entities have no type.*'007', '3'.*data\.node_columns"),
        ("id,name\n7,S\n3,T\n7,Z\n", "'7' has rows with the labels 'S' and 'Z'"),
        ("id,name,label\n7,S,Person\n", r"id, name, label.*data\.node_columns"),
        ("7,S,a\n", r"no header.*data\.node_columns"),
        ("id,name\nx,S\n", "no id in .*nodes.csv"),
        ("id,name\n7,S\n,T\n", "line 3: the id is empty"),
        ("id,name\n7,S, the first\n3,T\n", "line 2: 3 fields"),
        ("", "no rows"),
    ],
)
def test_refusals(content, words):
    with pytest.raises(InputError, match=words):
        described(saved(content, "nodes.csv"))


def test_a_node_table_in_the_folder_is_only_mentioned(cli):
    saved("subject\tpredicate\tobject\na\tr\tb\n", "data/merged-kg_edges.tsv")
    nodes = saved("id\tname\na\tAda\nz\tZoe\n", "data/merged-kg_nodes.tsv")
    without = cli("inspect", "data", "--json")
    assert (without.json["labels"], f"data.nodes={Path(nodes).absolute()}" in without.err) == (None, True)
    used = cli("inspect", "data", f"data.nodes={nodes}", "--json")
    assert (used.json["labels"], "no triple has their id: 1" in used.err) == (1, True)


def test_hetionet(reference_data):
    folder = reference_data / "datasets/hetionet-sample"
    with gzip.open(folder / "nodes.tsv.gz", "rt", encoding="utf-8") as stream:
        expected = {row["id"]: (row["name"].strip(), row["kind"]) for row in csv.DictReader(stream, delimiter="\t")}
    graph = reading(folder, f"data.nodes={folder / 'nodes.tsv.gz'}").graph
    found = zip(graph.labels.to_pylist(), (graph.types.names[number] for number in graph.types.ids), strict=True)
    assert list(found) == [expected.get(name, ("", name.split("::")[0])) for name in graph.entities.to_pylist()]
