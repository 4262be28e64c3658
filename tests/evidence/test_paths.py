"""Paths, rules and explanations, against a plain enumeration."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from support import read_tsv, train, workplace_triples, write_splits, write_tsv

import kgtrain
from kgtrain.evidence.adjacency import Adjacency
from kgtrain.evidence.connections import Meeting, connect
from kgtrain.evidence.walking import Tree, Walk, follow


def every_path(triples, start, longest):
    """(steps, stops) of each path that visits no entity twice. A step is (relation, is it walked backwards)."""
    edges = defaultdict(set)
    for head, relation, tail in triples:
        edges[head].add(((relation, False), tail))
        edges[tail].add(((relation, True), head))
    level, found = [((), (start,))], []
    for _ in range(longest):
        level = [
            ((*steps, step), (*stops, end))
            for steps, stops in level
            for step, end in edges[stops[-1]]
            if end not in stops
        ]
        found += level
    return found


def numbered(steps):
    return tuple(2 * relation + is_back for relation, is_back in steps)


def random_triples(seed, entities=11):
    """With loops, repeats and an entity that has no edge."""
    return np.random.default_rng(seed).integers([entities - 1, 3, entities - 1], size=(30, 3)).astype(np.int32)


def listed(meeting, count):
    lengths = (meeting.steps[:count] >= 0).sum(1)
    return [
        (tuple(meeting.steps[path, :length]), tuple(meeting.stops[path, : length + 1]))
        for path, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_the_paths_between_two_entities_are_all_found_once(seed):
    triples = random_triples(seed)
    graph, meeting = Adjacency.of(triples, 11), Meeting.room_for(11, 1 + seed, 10**4, 10**5)
    for start in range(11):
        paths = every_path(triples.tolist(), start, 1 + seed)
        for end in range(11):
            count, is_whole = connect(graph, start, end, meeting)
            assert is_whole
            assert sorted(listed(meeting, count)) == sorted((numbered(s), e) for s, e in paths if e[-1] == end)


@pytest.mark.parametrize("seed", range(5))
def test_a_walk_counts_each_rules_paths_to_each_entity(seed):
    triples, generator = random_triples(seed), np.random.default_rng(seed)
    steps = generator.integers(6, size=(150, 4))
    rules = np.unique(np.where(np.arange(4) < generator.integers(1, 5, size=(150, 1)), steps, -1), axis=0)
    rules = generator.permutation(rules).astype(np.int32)
    numbers = {tuple(rule[rule >= 0]): number for number, rule in enumerate(rules)}
    graph, walk = Adjacency.of(triples, 11), Walk.room_for(11, 4, 1000, len(rules))
    for anchor in range(11):
        count = follow(graph, Tree.of(rules), anchor, walk)[0]
        arrivals = [(walk.rules[n], walk.entities[n], walk.paths[n]) for n in range(count)]
        paths = [(numbered(steps), stops[-1]) for steps, stops in every_path(triples.tolist(), anchor, 4)]
        expected = Counter((numbers[steps], end) for steps, end in paths if steps in numbers)
        assert sorted(arrivals) == sorted((*cell, times) for cell, times in expected.items())


def test_a_search_through_hubs_is_cut_short_says_so_and_lists_only_real_paths():
    triples = [(hub, hub, spoke) for hub in range(3) for spoke in range(3, 60)]
    graph, meeting = Adjacency.of(np.array(triples, np.int32), 60), Meeting.room_for(60, 4, 20, 10)
    count, is_whole = connect(graph, 3, 4, meeting)
    assert not is_whole
    assert count > 3
    assert set(listed(meeting, count)) <= {(numbered(s), e) for s, e in every_path(triples, 3, 4) if e[-1] == 4}


@pytest.fixture(scope="module")
def workplaces(tmp_path_factory):
    """A run that was never re-ranked, and its training triples."""
    folder = tmp_path_factory.mktemp("workplaces")
    data = write_splits(folder / "data", [*workplace_triples(), ("far", "knows", "away")])
    train(data, folder / "run", "rerank.longest=3")
    return folder / "run", set(read_tsv(data / "train.tsv"))


def steps_of(rule):
    atoms = re.findall(r"(?:<=|,) ([a-z ]+)\((.), (.)\)", rule)
    stops = "X" + "ABCDEFG"[: len(atoms) - 1]
    return tuple((relation, first != stop) for (relation, first, _), stop in zip(atoms, stops, strict=True))


@pytest.mark.parametrize("side", ["tail", "head"])
def test_explanations_have_training_triples_and_the_counts_of_a_plain_enumeration(workplaces, side):
    run, triples = workplaces
    model, facts = kgtrain.load(run), sorted(triple for triple in triples if triple[1] == "based in")
    pairs = {fact[::2] if side == "tail" else fact[::-2] for fact in facts}
    tries = defaultdict(set)
    for anchor in {anchor for anchor, _ in pairs}:
        for steps, stops in every_path(triples, anchor, 3):
            tries[steps if side == "tail" else tuple((r, not back) for r, back in steps[::-1])].add((anchor, stops[-1]))
    for head, relation, tail in facts[:6]:
        result = model.explain(head, relation, tail, top=1000, side=side)
        paths = {steps_stops for steps_stops in every_path(triples, head, 3) if steps_stops[1][-1] == tail}
        assert result["searched_all"]
        assert len(result["paths"]) == result["paths_found"] == len(paths) - 1  # One of them is the triple itself.
        for path in result["paths"]:
            assert set(map(tuple, path["triples"])) <= triples - {(head, relation, tail)}
            tried = tries[steps_of(path["rule"])]
            assert (path["tries"], path["support"]) == (len(tried), len(tried & pairs))
            assert path["confidence"] == pytest.approx(len(tried & pairs) / (len(tried) + 5))


def test_a_planted_rule_comes_first(cli, workplaces):
    run, triples = workplaces
    homes = {head: tail for head, relation, tail in triples if relation == "based in"}
    person, firm = min((head, tail) for head, relation, tail in triples if relation == "works at" and tail in homes)
    best = cli("explain", run, person, "lives in", homes[firm], "--json").json["paths"][0]
    assert best["rule"] == "lives in(X, Y) <= works at(X, A), based in(A, Y)"
    assert best["triples"] == [[person, "works at", firm], [firm, "based in", homes[firm]]]
    assert 0.8 < best["confidence"] < 0.95
    assert best["rule"] in cli("explain", run, person, "lives in", homes[firm]).out
    rows = cli(
        "predict", run, "--head", person, "--relation", "lives in", "--evidence", "--known", "keep", "--top", 999
    )
    assert f"\t{person} -[works at]-> {firm} -[based in]-> {homes[firm]}\t{best['confidence']:.4g}\n" in rows.out
    assert re.search(r"\tfar\t[^\t]+\t\d+\t\t\n", rows.out)


@pytest.mark.parametrize("triple", [("far", "knows", "away"), ("far", "knows", "p::1"), ("p::1", "knows", "p::1")])
def test_with_no_path_it_says_so(cli, workplaces, triple):
    assert "There is no path" in cli("explain", workplaces[0], *triple).out
    assert cli("explain", workplaces[0], *triple, "--json").json["paths"] == []


def test_an_unknown_name_gets_a_suggestion(cli, workplaces):
    assert "'knows'" in cli("explain", workplaces[0], "far", "knowz", "away", status=2).err


def test_names_stay_text_in_an_explanation_and_in_the_report(cli):
    odd = {"works at": "<script>$x$", "t::3": "\x1b[2J$\\frac{"}
    write_tsv("odd.tsv", triples := [[odd.get(name, name) for name in triple] for triple in workplace_triples()])
    train("odd.tsv", "run", "rerank.longest=2")
    firm = next(head for head, relation, tail in triples if relation == "based in" and tail == odd["t::3"])
    assert "\x1b" not in cli("explain", "run", firm, "based in", odd["t::3"]).out
    text = Path(cli("report", "run").out.strip()).read_text(encoding="utf-8")
    assert "<script" not in text
    assert "lives in(X, Y) &lt;= &lt;script&gt;$x$(X, A), based in(A, Y)" in text
