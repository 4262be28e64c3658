"""Numbering names and finding repeated triples, against dictionaries, also where many hashes collide."""

import random

import numpy as np
import pytest

from kgtrain.kg import duplicates, name_table
from kgtrain.kg.graph import names_array


@pytest.mark.parametrize("hash_bits", [32, 3])
@pytest.mark.parametrize("columns", [1, 2])
def test_names_are_numbered_in_order_of_first_appearance(monkeypatch, hash_bits, columns):
    whole = name_table._hashes
    monkeypatch.setattr(name_table, "_hashes", lambda names: whole(names) >> (64 - hash_bits) << (64 - hash_bits))
    generator, table, expected = random.Random(hash_bits), name_table.NameTable(), {}
    pool = ["".join(generator.choices("aé7 ", k=generator.randrange(40))) for _ in range(300)]
    for size, variety in ((1, 1), (200, 5), (200, 9), (0, 1), (500, 150), (30, 300), (900, 300)):
        rows = [generator.choices(pool[:variety], k=columns) for _ in range(size)]
        ids = table.add(*(names_array(["cut off", *(row[n] for row in rows)])[1:] for n in range(columns)))
        assert ids.tolist() == [[expected.setdefault(name, len(expected)) for name in row] for row in rows]
    assert table.names().to_pylist() == list(expected)


@pytest.mark.parametrize("hash_bits", [32, 3])
def test_repeated_triples_merge_into_the_first(monkeypatch, hash_bits):
    whole = duplicates._hashes
    monkeypatch.setattr(duplicates, "_hashes", lambda rows: whole(rows) >> (32 - hash_bits) << (32 - hash_bits))
    monkeypatch.setattr("kgtrain.kg.graph.TRIPLES_PER_PIECE", 64)
    generator, expected = np.random.default_rng(0), {}
    triples, weights = generator.integers(0, 9, (700, 3), np.int32), generator.integers(1, 9, 700).astype(np.float32)
    for triple, weight in zip(map(tuple, triples.tolist()), weights.tolist(), strict=True):
        expected[triple] = expected.get(triple, 0) + weight
    triples, weights = duplicates.merge_repeats(triples, weights, duplicates.find_repeats(triples))
    assert list(zip(map(tuple, triples.tolist()), weights.tolist(), strict=True)) == list(expected.items())
