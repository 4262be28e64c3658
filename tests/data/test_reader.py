"""Files as people save them read like clean ones."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading_support import read
from support import write_tsv

from kgtrain import InputError
from kgtrain.data.formats import fields
from kgtrain.data.formats.lists import read_id_map, read_pairs
from kgtrain.data.formats.vectors import read_vectors

NAMES = [
    "nan",
    "NA",
    "007",
    "7",
    "1e3",
    "New York",
    'the "Mox"',
    "a,b",
    "x;y",
    "p|q",
    "Zoë",
    "東京",
    "🙂",
    "#1",
    "it's",
]
CLEAN = [("a", "likes", "b"), ("b", "likes", "c"), ("c", "hates", "a")]


def read_bytes(content, *overrides, name="graph.txt"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read(name, *overrides)


def in_some_dialect(triples, chance):
    delimiter, ending = chance.choice("\t,;|"), chance.choice(["\n", "\r\n", "\r"])
    rows, has_header = [list(triple) for triple in triples], chance.random() < 0.6
    if has_header:
        order = chance.sample(range(3), 3)
        header = chance.choice([["head", "relation", "tail"], ["Subject", "Predicate", "Object"]])
        rows = [[row[column] for column in order] for row in [header, *rows]]
        if chance.random() < 0.4:
            rows = [[str(number - 1) if number else "", *row] for number, row in enumerate(rows)]
    if chance.random() < 0.3:
        rows = [[*row, ""] for row in rows]
    stream, padding = io.StringIO(newline=""), " " * (chance.random() < 0.3)
    stream.write(f"Exported facts{ending}" * (has_header and chance.random() < 0.3))
    writer = csv.writer(stream, delimiter=delimiter, lineterminator=ending, quoting=chance.choice([0, 1]))
    for row in rows:
        if delimiter == "\t":
            stream.write(f"{padding}\t{padding}".join(row) + ending)
        else:
            writer.writerow(row)
        stream.write(ending * (chance.random() < 0.1))
    text = stream.getvalue().rstrip("\r\n") if chance.random() < 0.3 else stream.getvalue()
    content = text.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"]))
    compress = chance.choice([bytes, bytes, gzip.compress, bz2.compress, lambda raw: pa.compress(raw, "zstd", True)])
    return compress(content)


@pytest.mark.parametrize("seed", range(150))
def test_a_graph_reads_back_from_any_dialect(seed):
    chance = random.Random(seed)
    drawn = [(chance.choice(NAMES), chance.choice(["is in", "r_2"]), chance.choice(NAMES)) for _ in range(25)]
    triples = list(dict.fromkeys(drawn))
    assert read_bytes(in_some_dialect(triples, chance)) == triples


def test_quoted_line_breaks_survive_in_a_file_of_many_blocks(monkeypatch):
    monkeypatch.setattr("kgtrain.data.formats.text.BLOCK_BYTES", 2**14)
    triples = [(f"line {i}\nnext", "r", f"{'x' * 150}{i}") for i in range(2000)]
    with Path("graph.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(triples)
    assert read("graph.csv") == triples


@pytest.mark.parametrize(
    ("content", "overrides"),
    [
        ("a likes b\nb   likes c\n  c hates a\n", []),
        ("a, likes, b\nb, likes, c\nc, hates, a\n", []),
        ("a\tb\tlikes\nb\tc\tlikes\nc\ta\thates\n", ["data.columns=htr"]),
        ("x,y,z,w\n1,a,likes,b\n2,b,likes,c\n3,c,hates,a\n", ["data.columns=y,z,w"]),
        ("1,a,likes,b\n2,b,likes,c\n3,c,hates,a\n", ["data.columns=2,3,4"]),
        ("a\tlikes\tb\na\tlikes\tb\nb\tlikes\tc\nc\thates\ta\n", []),
    ],
)
def test_layouts(content, overrides):
    assert read_bytes(content, *overrides) == CLEAN


@pytest.mark.parametrize("name", ["graph.tsv", "graph.tsv.gz"])
@pytest.mark.parametrize("compression", [None, "gzip", "bz2", "xz", "zstd"])
def test_compression_follows_the_content_and_not_the_name(cli, name, compression):
    packers = {None: bytes, "gzip": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    pack = packers.get(compression, lambda raw: pa.compress(raw, "zstd", True))
    Path(name).write_bytes(pack(b"BZh9\tr\tb\n"))
    result = cli("inspect", name, "--json").json
    assert (result["sample"], result["files"][0]["compression"]) == ([["BZh9", "r", "b"]], compression)


def test_parquet_parts_globs_and_n_triples():
    Path("parts").mkdir()
    for number, (head, relation, tail) in enumerate(CLEAN):
        table = pa.table({"id": [number], "object": [tail], "subject": [head], "predicate": [relation]})
        pq.write_table(table, f"parts/part-{number}.parquet")
    assert read("parts") == read("parts/*.parquet") == CLEAN
    text = '# a comment\n<http://x/a> <http://x/p> "two words"@en .\n_:b <http://x/p> <http://x/a> .\n'
    assert read_bytes(text) == [("_:b", "http://x/p", "http://x/a")]


@pytest.mark.parametrize("order", [1, -1])
def test_id_files_take_names_from_their_maps_in_either_column_order(order):
    Path("data").mkdir()
    write_tsv("data/entities.dict", [pair[::order] for pair in [(2, "a"), (0, "b"), (1, "c")]])
    write_tsv("data/relations.dict", [pair[::order] for pair in enumerate(["hates", "likes"])])
    write_tsv("data/train.txt", [(2, 1, 0), (0, 1, 1), (1, 0, 2)])
    assert read("data") == CLEAN
    write_tsv("data/train.txt", [(2, 1, 0), (0, 1, 3)])
    with pytest.raises(InputError, match="not an id from 0 to 2"):
        read("data")


@pytest.mark.parametrize("ids", ["", "true"])
def test_either_map_can_be_named_alone(ids):
    entities, relations = [(2, "a"), (0, "b"), (1, "c")], list(enumerate(["hates", "likes"]))
    write_tsv("people.tsv", entities)
    write_tsv("feelings.tsv", relations)
    assert read_bytes("2\tlikes\t0\n0\tlikes\t1\n1\thates\t2\n", "data.entities=people.tsv", f"data.ids={ids}") == CLEAN
    assert read_bytes("a\t1\tb\nb\t1\tc\nc\t0\ta\n", "data.relations=feelings.tsv", f"data.ids={ids}") == CLEAN
    Path("data").mkdir()
    write_tsv("data/train.txt", [(2, 1, 0), (0, 1, 1), (1, 0, 2)])
    write_tsv("data/entities.dict", enumerate("xyz"))
    write_tsv("data/relations.dict", relations)
    assert read("data", "data.entities=people.tsv", f"data.ids={ids}") == CLEAN


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a\tr\tb\n\nc\tr\n", "line 3"),
        ("a\tr\tb\nc\tr\td\nc\t\td\n", "line 3"),
        ("a\tr\tb\nc\tr\td\nc\tr\td\te\n", "line 3"),
        ("a,r,b,c\nd,r,e,f\n", "line 1.*data.columns"),
        ("a,b;c,d;e\nf,g;h,i;j\n", "line 1.*data.delimiter"),
        (b"a\tr\tb\nZo\xeb\tr\tb\n", "line 2.*data.encoding"),
        ("head,relation,tail,weight\na,r,b,1\na,r,c,-2\n", "line 3.*data.weight"),
        ('a,r,b\nc,"r,d\ne,r",f,g\n', "line 2"),
        ("", "no triples"),
        (gzip.compress(b"a\tr\tb\n" * 99, mtime=0)[:-12], "graph.txt"),
        ("a\tr\tb\n" + "x" * 2**25, "line 2.*limit"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_read_is_refused_with_its_place(content, expected):
    with pytest.raises(InputError, match=expected) as caught:
        read_bytes(content)
    assert "graph.txt" in str(caught.value)


def test_types_come_from_a_prefix_or_a_file(cli):
    write_tsv("graph.tsv", [("Gene::1", "binds", "Drug::a::b"), ("Gene::2", "binds", "Drug::a::b")])
    write_tsv("types.tsv", [("Gene::1", "Gene"), ("Gene::2", "Gene"), ("Drug::a::b", "Drug")])
    for setting in ("data.type_separator=::", "data.types=types.tsv"):
        assert cli("inspect", "graph.tsv", setting, "--json").json["types"] == {"Gene": 2, "Drug": 1}
    assert "Each needs a type" in cli("inspect", "graph.tsv", "data.type_separator=@", status=2).err


def test_inspect_counts_what_is_there(cli):
    Path("data").mkdir()
    write_tsv("data/train.tsv", [("head", "relation", "tail"), *CLEAN, CLEAN[0], ("a", "likes", "a")])
    write_tsv("data/test.tsv", [CLEAN[1], CLEAN[2][::-1], ("new", "likes", "a")])
    result = cli("inspect", "data", "--json").json
    expected = {"triples": 7, "entities": 4, "relations": 2, "duplicates": 1, "self_loops": 1, "unseen_entities": 1}
    assert result.items() >= expected.items()
    assert (result["leaks"]["test"]["copies"], result["leaks"]["test"]["reverses"]) == (1, 1)
    assert "header" in cli("inspect", "data").err
    write_tsv("swapped.tsv", [(f"a{i}", f"b{i}", "r") for i in range(20)])
    assert "data.columns=htr" in cli("inspect", "swapped.tsv").out


def test_the_reference_cases(cli, reference_data):
    for name, expected in json.loads((reference_data / "input-cases/expected.json").read_text()).items():
        path = reference_data / "input-cases" / name
        if "triples" in expected:
            result = cli("inspect", path, "--json").json
            assert all(result[key] == expected[key] for key in ("triples", "entities", "relations")), name
        else:
            message = cli("inspect", path, status=2).err
            assert all(word in message for word in (name, *expected.get("error_mentions", ()))), name


@pytest.mark.parametrize(("line", "what"), [("", "blank"), (" \t", "blank"), ("# note", "comment")])
def test_a_long_run_of_empty_lines_is_taken_as_one(cli, monkeypatch, line, what):
    Path("graph.tsv").write_text(f"{line}\n" * 10**5 + "a\tr\tb\n" + f"{line}\n" * 10**5 + "b\tr\tc\n")
    made, row = [], fields.TextRow
    monkeypatch.setattr(fields, "TextRow", lambda *values, **more: made.append(1) or row(*values, **more))
    result = cli("inspect", "graph.tsv", "--json").json
    assert (result["triples"], result["files"][0]["counts"]) == (2, {f"{what} lines skipped": 2 * 10**5})
    assert len(made) < 2000  # The delimiter is chosen from samples of 1000 rows.


def test_an_empty_file_and_an_empty_id_are_named(cli):
    Path("data").mkdir()
    write_tsv("data/train.tsv", [("Gene::1", "r", "Gene::"), ("Gene::2", "r", "Gene::1")])
    Path("data/valid.tsv").touch()
    for command in (["inspect", "data"], ["train", "--data", "data", "--dry-run"]):
        finished = cli(*command, "data.type_separator=::")
        assert "valid.tsv holds no triples" in finished.err
        assert "in 1 name: 'Gene::'" in finished.out + finished.err


def test_many_relations_among_few_entities_are_no_swap(cli):
    write_tsv("graph.tsv", [(f"e{n % 5}", f"r{n}", f"e{n % 7}") for n in range(40)])
    assert cli("inspect", "graph.tsv", "--json").json["warnings"] == []


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["a", "Zoë"])
def test_utf_16_without_a_byte_order_mark_needs_the_setting(encoding, name):
    content = f"{name}\tr\tb\n".encode(encoding)
    with pytest.raises(InputError, match=r"data\.encoding.*utf-16-le"):
        read_bytes(content)
    assert read_bytes(content, f"data.encoding={encoding}") == [(name, "r", "b")]


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", "|", " "])
def test_maps_pairs_and_vectors_take_any_delimiter(delimiter):
    names = ["a", "b,c" if delimiter != "," else "b;c", "1", "d" if delimiter == " " else "New York"]

    def written(rows):
        Path("file").write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
        return Path("file")

    assert read_id_map(written((name, n) for n, name in enumerate(names))).names.to_pylist() == names
    assert read_id_map(written(enumerate(names))).names.to_pylist() == names
    vectors = read_vectors(written((name, 0.5, n) for n, name in enumerate(names)))
    assert (vectors.names.to_pylist(), vectors.values.tolist()) == (names, [[0.5, n] for n in range(4)])
    pairs = written((name, "x") for name in names)
    if delimiter == " ":
        with pytest.raises(InputError, match="line 1: expected a name and its type"):
            read_pairs(pairs, "type")
    else:
        assert read_pairs(pairs, "type") == dict.fromkeys(names, "x")


@pytest.mark.parametrize("weights", [("1,200", "2"), ("1.200", "0,25")])
def test_a_weight_that_may_have_a_thousands_separator_is_refused(weights):
    with pytest.raises(InputError, match=r"could be 1\.200 or 1200"):
        read_bytes("head;relation;tail;weight\na;r;b;{}\nb;r;c;{}\n".format(*weights))
