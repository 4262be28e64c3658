import itertools
import random
from pathlib import Path

import pytest
from support import planted_triples, read_tsv, saved, settings, train, write_splits, write_tsv

import kgtrain
from kgtrain import load_config
from kgtrain.data.loading import load_graph
from kgtrain.kg import splitting
from kgtrain.runs.folder import RunFolder


def names_in(triples):
    return {(column == 1, name) for triple in triples for column, name in enumerate(triple)}


def named_splits(graph):
    return [list(zip(*(n.to_pylist() for n in graph.names_of(part)), strict=True)) for part in graph.splits.values()]


def split(cli, triples, *options, out="out"):
    finished = cli("split", write_tsv("graph.tsv", triples), "--out", out, *options)
    parts = [read_tsv(f"{out}/{name}.tsv") for name in ("train", "valid", "test")]
    assert sorted(itertools.chain(*parts)) == sorted(triples)
    assert names_in(parts[0]) == names_in(triples)
    return parts, finished.err


def test_a_split_is_seeded_and_is_the_one_that_train_makes(cli):
    first, again, other = (split(cli, planted_triples(), "--seed", seed, out=f"{n}")[0] for n, seed in enumerate("334"))
    assert list(map(len, first)) == [1080, 60, 60]
    assert first == again != other
    train("graph.tsv", "run", "train.seed=3")
    assert named_splits(RunFolder.open("run").graph()) == first
    assert train("graph.tsv", "all", "data.split=false")["test"] is None


def test_a_setting_that_a_split_would_ignore_is_refused(cli):
    file = write_tsv("graph.tsv", planted_triples())
    assert "train.seed has no meaning" in cli("split", file, "--out", "out", "train.seed=3", status=2).err
    assert "model.dim has no meaning" in cli("inspect", file, "model.dim=3", status=2).err


def test_chosen_relations_and_pairs(cli):
    triples = planted_triples()
    triples += [(tail, "back", head) for head, relation, tail in triples if relation == "r0"]
    (training, *held_out), _ = split(cli, triples, "--relation", "r0", "--pairs")
    for part in held_out:
        assert sum(relation == "r0" for _, relation, _ in part) == 15
        assert not {frozenset(triple[::2]) for triple in part} & {frozenset(triple[::2]) for triple in training}


@pytest.mark.parametrize("seed", range(25))
def test_an_impossible_share_gives_about_the_largest_possible(cli, seed):
    chance = random.Random(seed)
    triples = list({(f"e{chance.randrange(8)}", "r", f"e{chance.randrange(8)}"): 0 for _ in range(10)})
    covers = (kept for size in itertools.count(1) for kept in itertools.combinations(triples, size))
    least = len(next(kept for kept in covers if names_in(kept) == names_in(triples)))
    (training, *_), notes = split(cli, triples, "--valid", 0.45, "--test", 0.45)
    assert len(training) <= least + 1
    assert "largest share" in notes


def test_a_star_of_paths_keeps_no_more_than_it_must(cli):
    """Each leaf's triple covers its neighbour too, so a cover needs only those and one triple of the hub."""
    triples = [triple for n in range(50) for triple in (("hub", "r", f"inner{n}"), (f"inner{n}", "r", f"leaf{n}"))]
    (training, *_), _ = split(cli, triples, "--valid", 0.45, "--test", 0.45)
    assert len(training) == 51


def test_a_run_resumes_with_the_split_that_it_has_saved(monkeypatch):
    rows = [(*triple, 1 + number % 3) for number, triple in enumerate(planted_triples())]
    header = "head", "relation", "tail", "weight"
    with monkeypatch.context() as other_version:
        split_graph = splitting.split_graph
        other_version.setattr(splitting, "split_graph", lambda graph, config, seed: split_graph(graph, config, 9))
        train(write_tsv("graph.tsv", [header, *rows]), "run", "train.steps=2")
    before = named_splits(RunFolder.open("run").graph())
    assert before != named_splits(load_graph(load_config(None, (), "graph.tsv").data, 0))

    def resume(rows, *overrides):
        return train(write_tsv("graph.tsv", [header, *rows]), "run", "train.steps=4", *overrides, resume=True)

    for changed in ([rows[:-1]], [[(*row[:3], 2) for row in rows]], [rows, "data.seed=5"]):
        with pytest.raises(kgtrain.InputError, match="the data has changed"):
            resume(*changed)
    resume(rows)
    assert named_splits(RunFolder.open("run").graph()) == before


def test_awkward_names_and_weights_read_back_from_a_split(cli):
    rows = [f'"a\tb {i % 5}",r," ""q"" {i // 5}",{i + 0.5}\n' for i in range(40)]
    Path("graph.csv").write_text("head,relation,tail,weight\n" + "".join(rows))
    cli("split", "graph.csv", "--out", "out")
    direct, written = (load_graph(load_config(None, (), path).data, 0) for path in ("graph.csv", "out"))
    assert named_splits(direct) == named_splits(written)
    assert direct.weights.tolist() == written.weights.tolist()


def stored_twice(kind):
    """A random graph, and the fact that each triple stands for."""
    chance, facts = random.Random(kind), {}
    for number, (head, tail) in enumerate(chance.sample(list(itertools.combinations(range(60), 2)), 400)):
        head, relation, tail = f"a::{head}" if head < 9 else f"b::{head}", f"r{number % 4}", f"b::{tail}"
        copies = {
            "inverse": [(tail, f"{relation} by", head)],
            "symmetric": [(tail, relation, head)],
            "one symmetric": [(tail, relation, head)] * (relation == "r0"),
            "contained": [(head, "special", tail)] * (number % 20 == 0),
            "noisy chain": [(head, f"{relation} too", tail), (tail, f"{relation} by", head)],
        }[kind]
        kept = [copy for copy in [(head, relation, tail), *copies] if kind != "noisy chain" or chance.random() < 0.9]
        facts |= dict.fromkeys(kept, number)
    return facts


@pytest.mark.parametrize("kind", ["inverse", "symmetric", "one symmetric", "contained", "noisy chain"])
@pytest.mark.parametrize(
    "how", [[], ["data.folds=3"], ["data.split_relations=r0"], ["data.split_type=a", "data.split_relations=r0"]]
)
def test_every_split_holds_a_fact_out_with_all_its_copies(kind, how):
    facts = stored_twice(kind)
    options = ["data.type_separator=::", "data.valid_share=0.2", *how]
    parts = named_splits(load_graph(load_config(None, options, write_tsv("graph.tsv", list(facts))).data, 0))
    assert sorted(itertools.chain(*parts)) == sorted(facts)
    assert all(parts)
    for one, other in itertools.combinations(parts, 2):
        assert not {facts[triple] for triple in one} & {facts[triple] for triple in other}


def test_twins_are_named_and_counted(cli):
    triples = list(stored_twice("one symmetric"))
    assert "'r0' is symmetric" in split(cli, triples)[1]
    assert cli("inspect", "out", "--json").json["given_away"] == {"valid": 0, "test": 0}
    write_splits("theirs", random.Random(0).sample(triples, len(triples)))
    training = set(read_tsv("theirs/train.tsv"))
    result = cli("inspect", "theirs", "--json").json
    assert result["twins"] == [{"relations": ["r0", "r0"], "opposite": True}]
    assert result["given_away"]["test"] == sum(triple[::-1] in training for triple in read_tsv("theirs/test.tsv")) > 0
    assert "r0 (reversed)" in cli("inspect", "theirs").out


def test_a_run_that_split_twins_apart_resumes_with_that_split(monkeypatch):
    file = write_tsv("graph.tsv", list(stored_twice("inverse")))
    with monkeypatch.context() as other_version:
        other_version.setattr(splitting, "units_of", lambda triples, ties, twins: splitting.first_equal(triples))
        train(file, "run", "train.steps=2")
    before = named_splits(RunFolder.open("run").graph())
    train(file, "run", "train.steps=4", resume=True)
    assert named_splits(RunFolder.open("run").graph()) == before


def test_no_input_or_request_is_dropped_in_silence(cli, small_data):
    assert "more than once" in cli("train", "--data", "a", "--data", "b", status=2).err
    assert "more than once" in cli("predict", "run", "--heads", "a", "--heads", "b", status=2).err
    command = "train", "--data", small_data, *settings(), "--json"
    assert "data.test is ignored" in cli(*command, "data.test=other.tsv").err
    assert "data.test_share has no effect" in cli(*command, "data.test_share=0.3").err
    everything = cli(*command, "data.split=false").json
    assert (len(RunFolder.open(everything["run"]).graph().train), everything["test"]) == (1200, None)


def test_data_seed_fixes_the_split_while_train_seed_varies(cli):
    expected, _ = split(cli, planted_triples(), "--seed", 3)
    for seed in (0, 1):
        train("graph.tsv", f"run{seed}", "data.seed=3", f"train.seed={seed}")
        assert named_splits(RunFolder.open(f"run{seed}").graph()) == expected
    assert (saved("run0")["entity"] != saved("run1")["entity"]).all()
    assert split(cli, planted_triples(), "data.seed=3", out="by-setting")[0] == expected
    assert split(cli, planted_triples(), "data.seed=3", "--seed", 0, out="zero")[0] != expected


def folds(cli, triples, count, *options):
    result = cli("split", write_tsv("graph.tsv", triples), "--out", "out", "--folds", count, *options, "--json").json
    parts = [[read_tsv(f"{fold['out']}/{name}.tsv") for name in ("train", "valid", "test")] for fold in result["folds"]]
    assert len(parts) == count
    assert all(sorted(itertools.chain(*fold)) == sorted(triples) for fold in parts)
    return parts


def test_folds_test_each_triple_once_and_train_makes_the_same(cli):
    parts = folds(cli, planted_triples(), 5)
    assert [list(map(len, fold)) for fold in parts] == [[900, 60, 240]] * 5
    assert sorted(triple for fold in parts for triple in fold[2]) == sorted(planted_triples())
    train("graph.tsv", "run", "data.folds=5", "data.fold=4")
    assert named_splits(RunFolder.open("run").graph()) == parts[3]
    assert (
        "data.test_share cannot" in cli("split", "graph.tsv", "--out", "b", "--folds", 2, "--test", 0.2, status=2).err
    )


@pytest.mark.parametrize("seed", range(12))
def test_in_a_sparse_graph_every_fold_keeps_every_name_in_training(cli, seed):
    chance, pairs = random.Random(seed), ["--pairs"] * (seed % 2)
    triples = list(
        {(f"e{chance.randrange(40)}", f"r{chance.randrange(9)}", f"e{chance.randrange(40)}"): 0 for _ in range(70)}
    )
    parts = folds(cli, triples, 3 + seed % 3, "--seed", seed, *pairs)
    tested = [triple for fold in parts for triple in fold[2]]
    assert len(set(tested)) == len(tested)
    for training, *held_out in parts:
        assert names_in(training) == names_in(triples)
        linked = {frozenset(triple[::2]) for triple in training}
        assert not (pairs and any(frozenset(triple[::2]) in linked for triple in itertools.chain(*held_out)))
    needed = [triple for triple in triples if names_in(set(triples) - {triple}) != names_in(triples)]
    assert pairs or len(tested) >= len(triples) - len(needed) - 1


@pytest.mark.parametrize("relation", [None, "r1"])
def test_whole_entities_are_held_out(cli, relation):
    triples = [*planted_triples(), ("g0::0", "r1", "g0::1"), ("g0::2", "r1", "g0::3")]
    options = "--type", "g0", "data.type_separator=::", "--valid", 0.2, *(["--relation", relation] if relation else [])

    def seen(part):
        return {end for triple in part if relation in (None, triple[1]) for end in triple[::2] if end.startswith("g0")}

    tested = []
    for training, valid, test in folds(cli, triples, 5, *options):
        (for_test,), (for_valid,) = seen(test) - seen(training + valid), seen(valid) - seen(training)
        assert all(for_test in triple for triple in test)
        assert all(for_valid in triple for triple in valid)
        assert not relation or {triple[1] for triple in valid + test} == {relation}
        tested.append(for_test)
    assert sorted(tested) == [f"g0::{n}" for n in range(5)]
    finished = cli("split", "graph.tsv", "--out", "once", *options, "--test", 0.4)
    assert len(seen(read_tsv("once/train.tsv"))) == 2
    assert ("only be ranked by chance" in finished.err) == (not relation)
    assert "data.nodes" in cli("split", "graph.tsv", "--out", "untyped", "--type", "g0", status=2).err


def test_a_folder_is_split_anew_only_into_folds_or_by_entity(cli, small_data):
    assert "of its own" in cli("split", small_data, "--out", "plain", status=2).err
    result = cli("split", small_data, "--out", "out", "--folds", 4, "--json").json
    assert [fold["test"] for fold in result["folds"]] == [300] * 4
