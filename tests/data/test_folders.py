"""Folders as other tools lay them out."""

import pytest
from reading_support import named, read, reading, saved

from kgtrain import InputError

TRIPLES = [("a", "r", "b"), ("b", "q", "c")]


def folder(files):
    for name, content in files.items():
        saved(content, f"data/{name}")
    return "data"


@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": "a\tr\tb\n", "facts.txt": "b\tq\tc\n"},
        {
            "train.del": "0\t0\t1\n1\t1\t2\n",
            "train_sample.del": "0\t0\t1\n",
            "entity_ids.del": "0\ta\n1\tb\n2\tc\n",
            "relation_ids.del": "0\tr\n1\tq\n",
        },
        {
            "train.txt": "0\t0\t1\n1\t1\t2\n",
            "entity2id.txt": "a\t0\t1901-##\t1975-##\nb\t1\t1902-##\t1976-##\nc\t2\t1903-##\t1977-##\n",
            "relation2id.txt": "r\t0\nq\t1\n",
        },
        {"triples.txt": "2\tr\t1\n1\tq\t0\n", "entity2id.txt": "c\t0\nb\t1\na\t2\n"},
        {"train.txt": "a\t1\tb\nb\t0\tc\n", "relations.dict": "0\tq\n1\tr\n"},
        {"train.txt": "a\tr\tb\nb\tq\tc\n", "entities.dict": "0\tx\n"},
        {"edges.csv": "a,b,r\nb,c,q\n", "edges_header.csv": ":START_ID,:END_ID,:TYPE\n"},
        {"edges-part1.csv": "a,b,r\n", "edges-part2.csv": "b,c,q\n", "edges-header.csv": ":START_ID,:END_ID,:TYPE"},
        {"relation=r/0.csv": "tail,head\nb,a\n", "relation=q/0.csv": "tail,head\nc,b\n"},
        {"relation=r/0.csv": "a,b\n", "relation=q/0.csv": "b,c\n"},
        {"relation=r/0.csv": "head,tail,note\na,b,x\n", "relation=q/0.jsonl": '{"head": "b", "tail": "c"}\n'},
        {"type=x/0.csv": "head,verb,tail\na,r,b\n", "type=y/0.tsv": "b\tq\tc\n"},
    ],
    ids=" ".join,
)
def test_a_folder_reads_whole(files):
    assert sorted(read(folder(files))) == TRIPLES


def test_a_header_apart_serves_a_glob_and_keeps_the_numbers_of_lines():
    folder({"edges.csv": "a,b,r\n", "edges_header.csv": ":START_ID,:END_ID,:TYPE\n"})
    assert read("data/*.csv") == read("data/edges.csv") == TRIPLES[:1]
    with pytest.raises(InputError, match=r"edges\.csv, line 2"):
        read(folder({"edges.csv": "a,b,r\nb,,q\n"}))


def test_an_inductive_benchmark_is_named(cli):
    folder({"train.txt": "a\tr\tb\n", "inference.txt": "x\tr\ty\n", "inference_test.txt": "y\tr\tx\n"})
    assert named(reading("data").graph) == TRIPLES[:1]
    assert "inference.txt is its second graph" in cli("inspect", "data").err
