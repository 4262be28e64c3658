import random
from collections import defaultdict

import numpy as np
import pytest

from kgtrain.kg import graph, twins
from kgtrain.kg.twins import Twins


def noise(relation, count, seed=0, entities=400):
    chance = random.Random(f"{relation} {seed}")
    return [(chance.randrange(entities), relation, chance.randrange(entities)) for _ in range(count)]


def copied(triples, relation, *, opposite=False):
    return [(tail, relation, head) if opposite else (head, relation, tail) for head, _, tail in triples]


def array(triples):
    return np.array(triples, np.int32).reshape(-1, 3)


BASE = noise(0, 200)
PARENTS = BASE + noise(1, 200)
FAMILY = PARENTS + [(child, 2 + number // 2 % 2, parent) for number, (parent, _, child) in enumerate(PARENTS)]
LOOPS = [(entity, 0, entity) for entity in range(50)]


@pytest.mark.parametrize(
    ("triples", "expected"),
    [
        pytest.param([], [], id="empty"),
        pytest.param(BASE + noise(1, 200) + BASE, [], id="repeats"),
        pytest.param(LOOPS, [], id="self-loops"),
        pytest.param(BASE + copied(BASE, 0, opposite=True), [(0, 0, True)], id="symmetric"),
        pytest.param(BASE + copied(BASE, 1, opposite=True), [(0, 1, True)], id="inverse"),
        pytest.param(BASE[40:] + copied(BASE[:-40], 1), [(0, 1, False)], id="noisy"),
        pytest.param(BASE + copied(BASE[:80], 1) + noise(1, 120), [], id="partial"),
        pytest.param(BASE + noise(0, 20_000) + copied(BASE[:4], 1), [(0, 1, False)], id="contained"),
        pytest.param(FAMILY, [(0, 2, True), (0, 3, True), (1, 2, True), (1, 3, True)], id="reversed together"),
        pytest.param(FAMILY[:400] + FAMILY[400::2] + noise(2, 200) + noise(3, 200), [], id="half reversed together"),
        pytest.param(BASE + copied(BASE[:2], 1), [], id="coincidence"),
        pytest.param(BASE + copied(BASE[:1], 1) * 5000 + noise(1, 9), [], id="one triple again and again"),
    ],
)
def test_which_relations_are_twins(triples, expected):
    assert Twins.of(array(triples)).pairs == expected
    assert Twins.of(array(triples[::-2]), array(triples[-2::-2])).pairs == expected


@pytest.mark.parametrize("seed", range(8))
def test_triples_are_tied_as_a_search_over_sets_ties_them(seed, monkeypatch):
    for module in (graph, twins):
        monkeypatch.setattr(module, "TRIPLES_PER_PIECE", 64)
    chance, triples = random.Random(seed), noise(0, 80, seed, 40) + noise(1, 80, seed, 40)
    for _ in range(5):
        source, share = chance.choice(triples)[1], chance.choice([0.3, 0.7, 1])
        some = [triple for triple in triples if triple[1] == source and chance.random() < share]
        triples += copied(some, chance.randrange(7), opposite=chance.random() < 0.5)
    chance.shuffle(triples)
    facts, found = set(triples), Twins.of(array(triples))

    def image(triple, relation, opposite):
        return {*copied([triple], relation, opposite=opposite)} - {triple}

    links = defaultdict(set)
    for relation in range(7):
        members = [triple for triple in facts if triple[1] == relation]
        shared = {way: {each for each in members if image(each, *way) & facts} for way in np.ndindex(7, 2)}
        ways = [way for way in shared if len(shared[way]) >= max(3, 0.6 * len(members))]
        parts = [way for way in shared if way[1] and len(shared[way]) >= max(3, 0.1 * len(members))]
        if len(set().union(*map(shared.get, parts))) >= 0.9 * len(members):
            ways += parts
        for other, opposite in ways:
            links[relation].add((other, opposite))
            links[other].add((relation, opposite))

    def twins_of(triple):
        return {twin for link in links[triple[1]] for twin in image(triple, *link)} & facts

    assert found.given_away(array(triples[:99]), array(triples[99:])).tolist() == [
        bool(twins_of(triple) & {*triples[99:]}) for triple in triples[:99]
    ]
    for triple, first in zip(triples, found.groups(array(triples)), strict=True):
        group = {triple}
        while more := {twin for member in group for twin in twins_of(member)} - group:
            group |= more
        assert first == min(map(triples.index, group))
