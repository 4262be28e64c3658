"""What pandas does to ids: it turns whole numbers into floats, and keeps a column as the index."""

from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from reading_support import named, read, reading, saved

from kgtrain import InputError


def test_a_whole_number_written_as_a_float_is_the_same_name(cli):
    path = saved("head,relation,tail\n1,r,2.0\n2,r,3.0\n")
    graph = reading(path).graph
    assert (named(graph), graph.entities.to_pylist()) == ([("1", "r", "2"), ("2", "r", "3")], ["1", "2", "3"])
    assert "such as 2.0 and 2" in cli("inspect", path).err
    assert read(path, "data.ids=false") == [("1", "r", "2.0"), ("2", "r", "3.0")]
    saved("a\t7\tb\n", "data/train.tsv")
    saved("b\t7.0\ta\n", "data/test.tsv")
    assert named(reading("data").graph, "test") == [("b", "7", "a")]


@pytest.mark.parametrize("triples", [[("1", "r", "2.0")], [("Web", "has", "2.0"), ("2", "is", "even")]])
def test_other_names_with_a_decimal_point_stay(triples):
    assert read(triples) == triples


@pytest.mark.parametrize("tails", [[12345678901234.0, 7.0], [Decimal("12345678901234.00"), Decimal("7.00")]])
def test_typed_columns_name_whole_numbers_alike(tails):
    table = pa.table({"head": [7, 12345678901234], "relation": [0.5, 0.5], "tail": tails})
    assert read(table) == [("7", "0.5", "12345678901234"), ("12345678901234", "0.5", "7")]


@pytest.mark.parametrize("tails", [pa.array([2.0**53]), pa.array([2.0**24], pa.float32())])
def test_floats_that_may_have_lost_digits_are_refused(tails):
    with pytest.raises(InputError, match=r"row 1: tail .* integers or text"):
        read(pa.table({"head": [1], "relation": ["r"], "tail": tails}))


@pytest.mark.parametrize("names", ["head relation tail", "drug effect gene", "drug relation tail"])
@pytest.mark.parametrize("heads", [["a", "b"], [0, 1]])
@pytest.mark.parametrize("levels", [1, 2])
def test_a_named_index_is_a_column(names, heads, levels):
    rows = [(heads[0], "r", "x"), (heads[1], "q", "y")]
    frame = pd.DataFrame(rows, columns=names.split()).set_index(names.split()[:levels])
    frame.to_parquet("frame.parquet", index=True)
    assert read(frame) == read("frame.parquet") == [tuple(map(str, row)) for row in rows]


def test_an_index_beside_other_columns():
    frame = pd.DataFrame([("a", "r", "b", "seen")], columns=["head", "relation", "tail", "note"])
    assert read(frame.set_index("head")) == read(frame.set_index("note")) == [("a", "r", "b")]
    assert read(frame.set_axis([*"wxyz"], axis=1).set_index("z")) == [("a", "r", "b")]
    frame = frame.rename(columns={"head": "drug"}).set_index("drug")
    with pytest.raises(InputError, match=r"ambiguous.*data\.columns"):
        read(frame)
    assert read(frame, "data.columns=drug,relation,tail") == [("a", "r", "b")]


@pytest.mark.parametrize("heads", [["a", "b", "c"], pd.RangeIndex(5, 8)])
@pytest.mark.parametrize("more", [{}, {"source": ["db1", "db2", "db1"]}])
def test_an_index_named_head_wins_over_a_column_of_sources(heads, more):
    frame = pd.DataFrame({"relation": "r", "tail": [*"xyz"], **more}, index=heads).rename_axis("head")
    frame.to_parquet("frame.parquet")
    assert (
        read(frame)
        == read("frame.parquet")
        == [(str(head), "r", tail) for head, tail in zip(heads, "xyz", strict=True)]
    )


@pytest.mark.parametrize(("columns", "index"), [("drug relation disease", "id"), ("source relation target", "subject")])
def test_named_row_numbers_in_parquet_are_no_column(columns, index):
    pd.DataFrame([("a", "r", "b")], columns=columns.split()).rename_axis(index).to_parquet("frame.parquet")
    assert read("frame.parquet") == [("a", "r", "b")]
