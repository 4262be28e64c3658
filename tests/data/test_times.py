"""The column of times, as people write it. The standard library's datetime is the oracle."""

from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from reading_support import FORMS, reading, saved, stored

from kgtrain import InputError

MOMENTS = [datetime(2023, 12, 31, 23, 59), datetime(2024, 2, 1, 0, 5), datetime(2024, 9, 13, 12, 30)]


def times_of(values, *overrides, form="csv.gz"):
    rows = [{"head": f"a{row}", "relation": "r", "tail": "b", "when": value} for row, value in enumerate(values)]
    return reading(stored(rows, form), "data.time=when", *overrides).graph.times.tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.000000000 UTC", "%Y/%m/%d %H:%M", "%Y-%m-%d"),
        *("%d/%m/%Y %H:%M", "%d.%m.%Y", "%-m/%-d/%y %-I:%M %p", "%m-%d-%Y", "%d-%b-%y", "%d %B %Y", "%b %-d, %Y"),
        *("%a, %d %b %Y %H:%M:%S GMT", "%A, %B %-d, %Y at %I:%M%p", "%Y-%m", "%Y%m%dT%H%M%SZ"),
    ],
)
def test_the_usual_spellings(spelling):
    texts = [moment.strftime(spelling) for moment in MOMENTS]
    assert times_of(texts) == [datetime.strptime(text, spelling.replace("%-", "%")) for text in texts]


def test_zones_and_fractions():
    east = timezone(timedelta(hours=5, minutes=30))
    moments = [datetime(2024, 1, 1, 3, 0, 0, 250000, east), datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=-8)))]
    expected = [moment.astimezone(UTC).replace(tzinfo=None) for moment in moments]
    assert times_of([moment.isoformat() for moment in moments]) == expected
    assert times_of([moment.astimezone(east) for moment in moments], form="parquet") == expected


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_table(form):
    dates = [str(moment) if form == "jsonl" else moment for moment in MOMENTS]
    assert times_of(dates, form=form) == MOMENTS
    assert times_of([1700000000, -44, 2], form=form) == [1700000000, -44, 2]


def test_typed_dates_and_gaps():
    assert times_of([date(2024, 1, 2), None], form="parquet") == [datetime(2024, 1, 2), None]
    assert times_of([pd.Timestamp("2024-01-02 03:04:05.000006789"), pd.NaT], form="pandas") == [
        datetime(2024, 1, 2, 3, 4, 5, 6),
        None,
    ]
    np.testing.assert_array_equal(times_of(["1.5e3", "", "NA"]), [1500, np.nan, np.nan])


def test_an_ambiguous_order_is_refused_until_it_is_given():
    with pytest.raises(InputError, match=r"line 3: '01/02/2024' could have the day or the month first.*date_order"):
        times_of(["01/01/2024", "01/02/2024"])
    assert times_of(["01/02/2024"], "data.date_order=dmy") == [datetime(2024, 2, 1)]
    assert times_of(["01/02/2024"], "data.date_order=mdy") == [datetime(2024, 1, 2)]


def test_a_later_file_settles_the_order():
    saved("head,relation,tail,when\na,r,b,01/02/2024\n", "days/part-1.csv")
    saved("head,relation,tail,when\nb,r,c,13/02/2024\n", "days/part-2.csv")
    assert reading("days", "data.time=when").graph.times.tolist() == [datetime(2024, 2, 1), datetime(2024, 2, 13)]


@pytest.mark.parametrize(
    ("values", "overrides", "message"),
    [
        (["13/01/2024", "01/13/2024"], [], r"line 2: '13/01/2024' has the day first, but .*line 3.*month first"),
        (["13/01/2024"], ["data.date_order=mdy"], "has the day first, but data.date_order is mdy"),
        (["2024-01-01", "2023-02-29"], [], "line 3: '2023-02-29' is no number, and no date"),
        (["2024-01-01 25:00"], [], "no date"),
        (["1", "yesterday"], [], "line 3: 'yesterday'"),
        (["inf"], [], "no number"),
        (["2024-01-01", "1700000000"], [], "line 3: '1700000000' is a number, and .*line 2: '2024-01-01' is a date"),
    ],
)
def test_what_is_refused(values, overrides, message):
    with pytest.raises(InputError, match=message):
        times_of(values, *overrides)


def test_the_time_column_is_no_part_of_the_triple():
    pairs = reading(saved("user,ts,item\nu,5,i\nv,6,i\n"), "data.relation=likes", "data.time=ts").graph
    assert (pairs.entities.to_pylist(), pairs.times.tolist()) == (["u", "i", "v"], [5, 6])
    assert reading(saved("a\tr\tb\t1\nb\tr\tc\t0\n"), "data.time=4").graph.times.tolist() == [1, 0]


def test_a_misspelt_column_is_refused(cli):
    saved("head,relation,tail,when\na,r,b,1\n", "e.csv")
    for command in (["inspect", "e.csv"], ["split", "e.csv", "--out", "s"], ["train", "--data", "e.csv"]):
        assert "data.time asks for the column 'wen'" in cli(*command, "data.time=wen", status=2).err
