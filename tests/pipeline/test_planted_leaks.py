"""On a random graph only a leak can score. Leaks are planted at random, and sent through random chains of commands.

KGTRAIN_LEAK_SEEDS=100:200 hunts among other seeds.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from support import ON_CPU, write_tsv

ENTITIES, RELATIONS, FACTS = 120, 4, 700
MEMORISING = [*ON_CPU, "model.dim=48", "train.batch_size=256", "train.epochs=12", "train.lr=0.5", "eval.every=0"]
PLANTED = {
    "nothing": lambda head, relation, tail: (head, relation, tail),
    "reversed": lambda head, relation, tail: (tail, relation, head),
    "inverse": lambda head, relation, tail: (tail, f"{relation} back", head),
    "alias": lambda head, relation, tail: (head, f"{relation} too", tail),
}
SEEDS = range(*map(int, os.environ.get("KGTRAIN_LEAK_SEEDS", "0:8").split(":")))


class Chain:
    """Each step takes the last run, and makes or changes one."""

    def __init__(self, cli, seed):
        self.cli, self.random, self.names = cli, np.random.default_rng(seed), (f"n{n}" for n in range(99))
        self.twin_of = PLANTED[self.choice(list(PLANTED))]
        self.twinned = [f"r{n}" for n in range(self.random.integers(1, RELATIONS + 1))]
        self.triples = self.drawn(FACTS)
        self.is_users_split, self.run = False, None

    def choice(self, options):
        return options[self.random.integers(len(options))]

    def drawn(self, count):
        ids = self.random.integers([ENTITIES, RELATIONS, ENTITIES], size=(count, 3))
        facts = [(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in ids if head != tail]
        return facts + [self.twin_of(*fact) for fact in facts if fact[1] in self.twinned]

    def data(self):
        """The graph as one file, as `split` divides it, or as a careless user does."""
        triples = [self.triples[n] for n in self.random.permutation(len(self.triples))]
        file, folder = write_tsv(f"{next(self.names)}.tsv", triples), Path(next(self.names))
        how = self.choice(["file", "file", "split", "user"])
        # To `train`, a folder is the user's, and an earlier run may know the twins of its triples.
        self.is_users_split = how == "user" or (how == "split" and self.run is not None)
        if how == "file":
            return [file, *self.choice([[], [f"data.seed={self.random.integers(99)}", "data.test_share=0.2"]])]
        if how == "split":
            self.cli("split", file, "--out", folder, f"data.seed={self.random.integers(99)}", "data.test_share=0.2")
            return [folder]
        folder.mkdir()
        for split, part in {"valid": triples[:90], "test": triples[70:300], "train": triples[250:]}.items():
            write_tsv(folder / f"{split}.tsv", part)
        return [folder]

    def made(self, *arguments):
        result = self.cli(*arguments, "--out", next(self.names), "--json").json
        self.run = result["run"]
        return result

    def train(self):
        return self.made("train", "--data", *self.data(), *MEMORISING, f"train.seed={self.random.integers(99)}")

    def tune(self):
        return self.made("tune", "--data", *self.data(), *MEMORISING[:-1], "--trials", 1)

    def warm_start(self):
        self.triples += self.drawn(self.choice([0, 200]))
        return self.made("train", "--data", *self.data(), "--init-from", self.run, *ON_CPU, "train.epochs=3")

    def update(self):
        """With all of the graph again, and so with the held-out triples and their twins."""
        self.triples += self.drawn(100)
        return self.made("update", self.run, write_tsv(f"{next(self.names)}.tsv", self.triples), *ON_CPU)

    def ensemble(self):
        earlier, was_users = self.run, self.is_users_split
        self.train()
        self.is_users_split |= was_users
        return self.made("ensemble", self.run, earlier)

    def rerank(self):
        """It is refused where the model has learned all validation triples."""
        if self.cli("train", "--out", self.run, "--resume", "--json").json["valid"]:
            self.cli("rerank", self.run, "rerank.hidden=0", "rerank.longest=2", "rerank.effort=0.05")
        return self.cli("train", "--out", self.run, "--resume", "--json").json


def assert_at_chance(result, is_users_split):
    measured = result["without_twins"] if is_users_split else result
    if queries := measured["queries"]:
        reciprocals = 1 / np.arange(1, ENTITIES - 5)
        # A triple and its twin give four queries that are alike.
        assert measured["mrr"] < reciprocals.mean() + 4 * reciprocals.std() / np.sqrt(queries / 4), result


@pytest.mark.parametrize("seed", SEEDS)
def test_no_chain_of_commands_lets_a_leak_score(cli, seed):
    chain = Chain(cli, seed)
    middle = [chain.choice(["warm_start", "warm_start", "update", "rerank"]) for _ in range(2)]
    for step in ["tune" if seed % 8 == 7 else "train", *middle, chain.choice(["ensemble", "update", "rerank"])]:
        result = getattr(chain, step)()
        for split in ("valid", "test"):
            if result[split]:
                assert_at_chance(result[split], chain.is_users_split)
                assert_at_chance(cli("eval", chain.run, "--split", split, "--json").json, chain.is_users_split)
    # A leak would have shown.
    assert cli("eval", chain.run, "--split", "train", "--no-rerank", "--json").json["mrr"] > 0.3
