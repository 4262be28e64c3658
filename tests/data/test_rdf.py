"""N-Triples, N-Quads, Turtle, TriG and JSON-LD."""

import gzip
import json
import random
from pathlib import Path

import pytest
from reading_support import named, read, reading, saved

from kgtrain import InputError
from kgtrain.data.formats import text

RDF_TYPE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#type"


@pytest.mark.parametrize("seed", range(4))
def test_one_graph_in_each_syntax(seed, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 512)
    chance = random.Random(seed)
    drawn = [(f"e{chance.randrange(30)}", f"r{chance.randrange(3)}", f"é{chance.randrange(30)}") for _ in range(99)]
    triples = [tuple(f"http://x/{name}" for name in triple) for triple in dict.fromkeys(drawn)]
    lines = ["<{}> <{}> <{}>".format(*triple) for triple in triples]
    short = [
        f':{head} :note """two\nlines""" ;\n  :{relation} :{tail} .' for head, relation, tail in dict.fromkeys(drawn)
    ]
    syntaxes = [
        ("n-triples", ["# a comment", *(f"{line} ." for line in lines), '<http://x/e1> <http://x/p> "7"^^<int> .']),
        ("n-quads", [f"{line} <http://x/graph> ." for line in lines]),
        ("turtle", ["PREFIX : <http://x/>", *short]),
        ("turtle", [*(f"{line} ." for line in lines[:50]), "@prefix : <http://x/> .", *short[50:]]),
    ]
    for name, statements in syntaxes:
        Path("graph").write_bytes(gzip.compress(chance.choice(["\n", "\r\n", "\r"]).join(statements).encode()))
        result = reading("graph")
        assert (named(result.graph), result.reports["train"][0].detected["format"]) == (triples, name)


@pytest.mark.parametrize(
    ("line", "triple"),
    [
        ("_:s<p>_:o.#comment", ("_:s", "p", "_:o")),
        ('_:0a\t<p>\t_:a.b\t. # a comment, with " and <', ("_:0a", "p", "_:a.b")),
        ("<a\\u00e9\\u0020> <p> <x\u3000y> .", ("aé ", "p", "x\u3000y")),
        ('_:a:b/c <p> <C:\\dir{"}> .', ("_:a:b/c", "p", 'C:\\dir{"}')),
    ],
)
def test_names_are_as_written_even_beside_what_breaks_the_standard(line, triple):
    assert read(saved(line, "graph.nt")) == [triple]
    assert read(saved(f'<a> <p> "a bad \\escape"@en_GB .\n{line}\n', "graph.nt")) == [triple]


def test_blank_nodes_without_labels_have_repeatable_names_in_each_file():
    label = "_:" + "ab" * 16
    for split in ("train", "test"):
        saved(f"@prefix : <#> .\n:{split} :p [ a :c ], {label}, <> .", f"data/{split}.ttl")
    graph = reading("data").graph
    nameless = named(graph)[0][0]
    assert nameless.startswith("_:") and nameless != named(graph, "test")[0][0]
    assert named(graph) == [(nameless, RDF_TYPE, "#c"), *(("#train", "#p", tail) for tail in (nameless, label, "<>"))]
    assert reading("data").graph.entities == graph.entities


def test_statements_about_triples_are_counted():
    result = reading(saved("<a> <p> <b> .\n<r> <reifies> <<( <a> <p> <b> )>> .\n"))
    assert result.reports["train"][0].counts == {"statements about triples skipped": 1}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("graph.nt", "<a> <p> <b> .\n<a> <p> <c>\n<a> <p> <d> .\n", "line 2"),
        ("graph.nt", "<a> <p> <b> .\n<a> <p\n<c> <d> .\n", "line 2"),
        ("graph.nt", "<a> <p> <b> .\n<a> <p> <c d> .\n", "line 2"),
        ("graph.nt", '<a> <p> <b> .\n<a> <p> "open .\n', "line 2"),
        ("graph.jsonld", '{"@context": "context.jsonld", "@id": "a"}', "remote @context"),
        ("graph.jsonld", '{"@id": "a",\n"x:p": }', "line 2: this is not JSON-LD"),
        ("graph.jsonld", '{"x:p": ' * 50000 + "1" + "}" * 50000, "nested deeper"),
        ("graph.ttl", "<a> <p> <b> .\n\n<a> <p> <c> ;\n  x:p <d> .\n", "line 4.*prefix"),
        ("graph.ttl", "@prefix : <x:> .\n:a :p <b .\n:c :p <d> .\n", "closing"),
        ("graph.ttl", "@prefix : <x:> .\n:a :p " + "<<( :a :p " * 50000 + ":b" + " )>>" * 50000, "nested deeper"),
        ("graph.ttl", "@prefix : <x:> .\n" + ":a :p :b .\n" * 10**5 + ":a :p :" + "b" * 2**21, "line 100002.*limit"),
        ("graph.ttl", '@prefix : <x:> .\n:a :p """' + ("x" * 999 + "\n") * 20000, "16 MiB"),
    ],
    ids=lambda value: value[-16:],
)
def test_refusals(name, content, words):
    with pytest.raises(InputError, match=words):
        read(saved(content, name))


def test_names_in_angle_brackets_are_still_text():
    assert read(saved("<a>\t<p>\t<b>\n")) == read(saved("<a> <p> <b> <g> .\n"), "data.columns=1,2,3")
    assert read(saved("<a>\t<p>\t<b>\n")) == [("<a>", "<p>", "<b>")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("graph.trig", "{\n<x:a> <x:p> <x:b> .\n}\n"),
        ("graph.trig", "GRAPH <x:g> { <x:a> <x:p> <x:b> }\n"),
        ("graph", 'VERSION "1.2"\n<x:a> <x:p> <x:b> .\n'),
        ("graph.json", json.dumps({"@context": {"@vocab": "x:"}, "@id": "x:a", "p": [{"@id": "x:b"}, "{["]}, indent=1)),
        ("graph.jsonld", json.dumps([{"@id": "x:a", "x:p": {"@id": "x:b"}}])),
    ],
)
def test_other_ways_to_start(name, content):
    assert read(saved(content, name)) == [("x:a", "x:p", "x:b")]


def test_json_ld_may_nest_up_to_its_limit():
    assert len(read(saved('{"x:p": ' * 99 + "{}" + "}" * 99, "graph.jsonld"))) == 99


def test_relative_iris_stay_as_written():
    names = ["x", "../x", "../../x", "/x", "//host/x", "#x", "a/x"]
    content = f"<a> <p> {', '.join(f'<{name}>' for name in names)} ."
    assert read(saved(content, "graph.ttl")) == [("a", "p", name) for name in names]


def test_a_blank_nodes_label_holds_within_its_file():
    saved("_:b <p> <x> .\n", "parts/1.nt")
    saved("_:b <p> <x> .\n_:c <p> _:b .\n", "parts/2.nt")
    assert read("parts") == [("_:b", "p", "x"), ("_:b@2", "p", "x"), ("_:c", "p", "_:b@2")]
    saved("_:b <p> <x> .\n", "cut/train.nt")
    saved("<x> <p> _:b .\n", "cut/test.nt")
    assert named(reading("cut").graph, "test") == [("x", "p", "_:b")]
