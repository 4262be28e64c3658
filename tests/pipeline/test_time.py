"""Holding out the latest triples, and moving that window. Plain sorting of the rows is the oracle."""

from pathlib import Path

import numpy as np
import pytest
from reading_support import named
from support import ON_CPU, read_tsv, settings, write_tsv

import kgtrain
from kgtrain import InputError, load_config
from kgtrain.data.loading import load_graph
from kgtrain.runs.folder import RunFolder

HEADER = ("head", "relation", "tail", "day")
QUICK = settings("train.steps=10")


def events(count=1000, per_day=10, seed=0):
    """Distinct triples in the order of their days."""
    pairs = np.random.default_rng(seed).permutation(40 * 60)[:count]
    return [(f"u{pair // 60}", "buys", f"i{pair % 60}", row // per_day) for row, pair in enumerate(pairs)]


def file_of(rows, name="events.tsv"):
    return write_tsv(name, [HEADER, *(rows[row] for row in np.random.default_rng(0).permutation(len(rows)))])


def split(rows, *overrides):
    return sets(load_graph(load_config(None, ["data.time=day", *overrides], file_of(rows)).data, 0))


def sets(graph):
    return [set(named(graph, name)) for name in ("train", "valid", "test")]


def of_run(run):
    return sets(RunFolder.open(run).graph())


def between(rows, *days):
    return [
        {row[:3] for row in rows if first <= row[3] < stop}
        for first, stop in zip((0, *days), (*days, 1e9), strict=True)
    ]


def test_the_latest_are_held_out_in_whole_moments():
    assert split(events()) == between(events(), 90, 95)
    rows = events(per_day=35)  # The last day has 20.
    assert split(rows) == between(rows, 26, 27)
    assert split(rows, "data.valid_share=0") == between(rows, 27, 27)
    with pytest.raises(InputError, match="2 distinct times"):
        split(events(per_day=500))


@pytest.mark.parametrize("duplicates", ["merge", "keep"])
def test_a_repeat_or_a_twin_of_an_earlier_triple_is_not_held_out(duplicates):
    rows = events()
    late = [(tail, "bought by", head, max(day, 99 * (row % 7 == 0))) for row, (head, _, tail, day) in enumerate(rows)]
    repeats = [(*row[:3], 99) for row in rows[::9]]
    train, valid, test = split(repeats + late + rows, f"data.duplicates={duplicates}")
    for part in (train, valid, test):
        assert {(t, "bought by", h) for h, r, t in part if r == "buys"} == {each for each in part if each[1] != "buys"}
    bought = [{each for each in part if each[1] == "buys"} for part in (train, valid, test)]
    assert bought == between(rows, 90, 95)


def test_side_facts_are_trained_on_unless_they_lie_in_the_future(cli):
    rows, views = events(), [(f"u{day % 40}", "views", f"page{day}", day) for day in range(100)]
    facts = [(f"i{item}", "is a", f"kind{item % 3}") for item in range(60)]
    file_of(rows + views), write_tsv("facts.tsv", facts)
    data = "data.train=[events.tsv,facts.tsv]", "data.time=day", "data.split_relations=buys"
    assert "10 triples of other relations" in cli("train", *data, "--out", "run", *QUICK).err
    train, valid, test = between(rows, 90, 95)
    assert of_run("run") == [train | between(views, 90)[0] | set(facts), valid, test]
    cli("update", "run", file_of(events(1200)[1000:], "new.tsv"), "--out", "next", "train.steps=5")
    assert of_run("next")[0] >= between(views)[0]


def test_split_writes_the_same_triples(cli):
    cli("split", file_of(events()), "--out", "parts", "--test", 0.1, "data.time=day")
    parts = [read_tsv(f"parts/{name}.tsv") for name in ("train", "valid", "test")]
    assert {part[0] for part in parts} == {("head", "relation", "tail", "day")}
    assert [{row[:3] for row in part[1:]} for part in parts] == between(events(), 85, 90)
    assert {row for part in parts for row in part[1:]} == {(*row[:3], str(row[3])) for row in events()}


def test_the_files_of_a_split_by_dates_give_the_same_run(cli):
    rows = [(*row[:3], np.datetime64("2024-01-01T08:30") + np.timedelta64(row[3], "D")) for row in events()]
    file = file_of([*rows, ("u1", "likes", "i1", "")])
    cli("split", file, "--out", "parts", "data.time=day")
    for data, out in ((file, "whole"), ("parts", "split")):
        cli("train", "--data", data, "data.time=day", "--out", out, *QUICK)
    for name in ("times", "pending_times"):
        np.testing.assert_array_equal(*(np.sort(np.load(f"{run}/graph/{name}.npy")) for run in ("whole", "split")))
    cli("train", "--data", "parts", "--out", "timeless", *QUICK)
    assert not Path("timeless/graph/weights.npy").exists()


def test_entities_that_appear_only_later_are_counted(cli):
    rows = [*events(996), ("new", "buys", "i1", 99), ("new", "buys", "i2", 99), ("u1", "buys", "novel", 99)]
    done = cli("train", "--data", file_of(rows), "--out", "run", "data.time=day", "eval.side=tail", *QUICK)
    assert "2 entities appear only later" in done.err
    result = cli("eval", "run", "--json", "--at", 5, "--ranks", "ranks.tsv").json
    assert result["later"] == {"entities": 2, "queries_left_out": 2, "answers": 1}
    assert (result["window"], result["lists_refused"]) == (["95", "99"], 0)
    assert {row[:3] for row in read_tsv("ranks.tsv")[1:]} == {
        row[:3] for row in rows if row[3] >= 95 and row[0] != "new"
    }
    cli("report", "run")
    for text in (done.out, Path("run/report.html").read_text()):
        assert "2 entities that training never saw; 2 queries that start from one are left out" in text


def test_updates_move_the_window_as_a_fresh_run_would_cut_it(cli):
    rows = [(*row, 1 + number % 5) for number, row in enumerate(events(1400))]
    weights = {row[:3]: row[4] for row in rows}
    for name, part in (("0", rows[:1000]), ("1", rows[1000:1020]), ("2", rows[900:1400])):
        write_tsv(f"{name}.tsv", [(*HEADER, "weight"), *part])
    cli("train", "--data", "0.tsv", "--out", "run0", "data.time=day", *QUICK)
    first = cli("update", "run0", "1.tsv", "--out", "run1", "train.steps=5", "--json").json
    assert of_run("run1") == between(rows[:1020], 92, 97)
    assert first["init"]["triples"] == {"kept": 900, "added": 20, "known": 0, "held_out": 20, "released": 20}
    assert (first["test"]["left_out"], first["test"]["window"]) == (0, ["97", "101"])
    assert first["comparison"]["queries"] == 100
    cli("update", "run1", "2.tsv", "--out", "run2", "train.steps=5")
    assert of_run("run2") == between(rows, 126, 133)
    graph = RunFolder.open("run2").graph()
    assert graph.weights.tolist() == [weights[triple] for triple in named(graph)]
    cli("update", "run1", "2.tsv", "--out", "run2", "train.steps=8", "--resume")


def test_the_window_never_moves_back(cli):
    """Many old triples would make a share of all reach back to what was learned or validated on."""
    rows = events(2000)
    cli("train", "--data", file_of(rows[:1000]), "--out", "run", "data.time=day", *QUICK)
    backfill = [(*row[:3], row[3] % 80) for row in rows[1000:]]
    cli("update", "run", file_of(backfill, "old.tsv"), "--out", "next", "train.steps=5")
    assert of_run("next")[1:] == of_run("run")[1:]


def test_an_update_needs_times_of_the_same_kind(cli):
    cli("train", "--data", file_of(events()), "--out", "run", "data.time=day", *QUICK)
    for rows, message in (
        ([("u1", "buys", "novel")], "'buys' have times, and the new ones have none"),
        ([HEADER, ("u1", "buys", "novel", "2024-01-01")], "the new times are dates, and the run's are numbers"),
    ):
        assert message in cli("update", "run", write_tsv("new.tsv", rows), "--out", "next", status=2).err
    cli("update", "run", write_tsv("facts.tsv", [("i1", "is a", "kind")]), "--out", "next", "train.steps=5")
    assert of_run("next") == [of_run("run")[0] | {("i1", "is a", "kind")}, *of_run("run")[1:]]


def test_an_update_reads_dates_in_the_order_that_the_run_found(cli):
    rows = [(*row[:3], f"{1 + row[3] // 4:02}/01/2024") for row in events()]
    cli("train", "--data", file_of(rows), "--out", "run", "data.time=day", *QUICK)
    new = [(*row[:3], f"0{1 + row[3] % 2}/02/2024") for row in events(1100)[1000:]]
    result = cli("update", "run", file_of(new, "new.tsv"), "--out", "next", "train.steps=5", "--json").json
    assert result["test"]["window"] == ["2024-02-02", "2024-02-02"]


def test_a_warm_start_splits_by_time_and_counts_nothing_that_chose_its_source(cli):
    rows = events(1200)
    cli("train", "--data", file_of(rows[:1000]), "--out", "run", "data.time=day", *QUICK)
    cli("train", "--data", file_of(rows), "--init-from", "run", "--out", "grown", *QUICK)
    assert of_run("grown") == between(rows, 108, 114)
    result = cli(
        "train",
        "--data",
        file_of(rows[:1000]),
        "--init-from",
        "run",
        "--out",
        "wide",
        "--json",
        "data.test_share=0.12",
        *QUICK,
    ).json
    assert of_run("wide")[2] == between(rows[:1000], 88)[1]
    assert (result["test"]["protocol"]["triples"], result["test"]["left_out"], result["valid"]) == (50, 70, None)


def test_damaged_times_are_refused(cli):
    cli("train", "--data", file_of(events()), "--out", "run", "data.time=day", *QUICK)
    np.save("run/graph/pending_times.npy", np.load("run/graph/pending_times.npy")[::-1])
    assert "checksum of pending" in cli("eval", "run", status=2).err


def test_a_frozen_update_dates_a_new_entitys_triples_back_and_later_ones_still_need_times(cli):
    cli("train", "--data", file_of(events()), "data.time=day", *QUICK, "--out", "old")
    write_tsv("new.tsv", [HEADER, ("newcomer", "buys", "i1", 100)])
    assert "Known at once" in cli("update", "old", "new.tsv", "--freeze", "all", "--out", "frozen", *ON_CPU).err
    graph = RunFolder.open("frozen").graph()
    assert dict(zip(named(graph, "train"), graph.times, strict=True))["newcomer", "buys", "i1"] == 89
    write_tsv("timeless.tsv", [("newcomer", "buys", "i2")])
    assert "have times" in cli("update", "frozen", "timeless.tsv", "--out", "refused", status=2).err


def test_a_resumed_update_notices_a_corrected_time(cli):
    cli("train", "--data", file_of(events()), "data.time=day", *QUICK, "--out", "old")
    for day, status in ((100, 0), (100, 0), (10, 2), (1000, 2)):
        write_tsv("new.tsv", [HEADER, ("newcomer", "buys", "i1", day)])
        finished = cli("update", "old", "new.tsv", "--out", "new", "--resume", *ON_CPU, status=status)
        assert ("in its weights or times" in finished.err) == bool(status)


def test_the_runs_own_kind_of_file_is_excluded_and_may_be_empty_beside_a_removal(cli):
    rows = [("user", "item", "day"), *((user, item, day) for user, _, item, day in events())]
    cli("train", "--data", write_tsv("all.tsv", rows), "data.relation=buys", "data.time=day", *QUICK, "--out", "old")
    model = kgtrain.load("old")
    best = model.predict("u1", "buys", top=4)["tail"].to_pylist()
    for lines in ([rows[0], ("u1", best[0], 7)], [("u1", best[0])], [("u1", "buys", best[0])], [best[:1]]):
        assert model.predict("u1", "buys", top=3, exclude=write_tsv("hide.tsv", lines))["tail"].to_pylist() == best[1:]
    assert (
        model.predict(
            "u1", "buys", top=4, exclude=write_tsv("hide.tsv", [["Blade Runner"], ["Alien"]]), skip_unknown=True
        )["tail"].to_pylist()
        == best
    )
    for number, lines in enumerate(([], rows[:1])):
        command = "update", "old", write_tsv("quiet.tsv", lines), "--out", f"new-{number}", "--resume", *ON_CPU
        assert "holds no triples" in cli(*command, status=2).err
        for _ in range(2):
            cli(*command, "--remove-entities", write_tsv("erased.txt", [["u1"]]))
        assert "u1" not in kgtrain.load(f"new-{number}").entities
