"""Slow, direct statements of the maths, in float64. They share no code with the package."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
import yaml
from support import saved


def _complex(row):
    return torch.complex(*row.chunk(2, -1))


def _simple(h, r, t):
    (h1, h2), (r1, r2), (t1, t2) = h.chunk(2, -1), r.chunk(2, -1), t.chunk(2, -1)
    return (h1 * r1 * t2 + t1 * r2 * h2).sum(-1) / 2


def triple_score(model, h, r, t, projection=None, core=None):
    """`model` holds the `model` settings. Rows broadcast, but a relation that is a matrix is a single row."""
    gamma, dim = model["gamma"], model["dim"]
    score = {
        "transe_l1": lambda: gamma - (h + r - t).abs().sum(-1),
        "transe_l2": lambda: gamma - (h + r - t).norm(dim=-1),
        "transr": lambda: gamma - ((h - t) @ projection.view(dim, -1) + r).abs().sum(-1),
        "rescal": lambda: torch.einsum("...i,...ij,...j->...", h, r.view(*r.shape[:-1], dim, dim), t),
        "tucker": lambda: torch.einsum("...i,k,kij,...j->...", h, r, core.view(-1, dim, dim), t),
        "distmult": lambda: (h * r * t).sum(-1),
        "complex": lambda: (_complex(h) * _complex(r) * _complex(t).conj()).real.sum(-1),
        "rotate": lambda: gamma - (_complex(h) * (1j * r * model["phase_scale"]).exp() - _complex(t)).abs().sum(-1),
        "simple": lambda: _simple(h, r, t),
    }[model["name"]]()
    return score.clamp(-bound, bound) if (bound := model.get("score_clamp")) else score


def query_scores(model, tables, anchor, row, head_side, candidates):
    """The scores of candidate entities, given the anchor and the relation's row."""
    known, others = tables["entity"][anchor], tables["entity"][candidates]
    head, tail = (others, known) if head_side and not model["reciprocal"] else (known, others)
    projection = tables["projection"][row] if "projection" in tables else None
    return triple_score(model, head, tables["relation"][row], tail, projection, tables.get("core"))


def example_loss(loss, positive, negatives, log_draws):
    """For the `loss` settings, and the unmasked negatives of one example."""
    if loss["name"] == "softmax" and not loss["pairwise"]:
        return -torch.cat([positive[None], negatives - log_draws]).log_softmax(0)[0]

    def cost(score):
        return (loss["margin"] - score).clamp(min=0) if loss["name"] == "hinge" else -score.sigmoid().log()

    shares = (loss["adversarial_temperature"] * negatives.detach()).softmax(0)
    if loss["pairwise"]:
        return shares @ cost(positive - negatives)
    return (cost(positive) + shares @ cost(-negatives)) / 2


def row_penalty(penalty, row, is_complex):
    if penalty["name"] == "n3":
        return ((_complex(row) if is_complex else row).abs() ** 3).sum()
    return (row.abs() ** penalty["p"]).sum() * (penalty["name"] == "lp")


class SlowModel:
    """A run folder, read with general-purpose libraries and ranked one query at a time."""

    def __init__(self, run):
        run = Path(run)
        self.model = yaml.safe_load((run / "config.yaml").read_text())["model"]
        self.tables = {name: torch.tensor(array).double() for name, array in saved(run).items()}
        self.entities, self.relations = (
            pq.read_table(run / f"graph/{name}.parquet")["name"].to_pylist() for name in ("entities", "relations")
        )
        self.splits = {name: np.load(run / f"graph/{name}.npy").tolist() for name in ("train", "valid", "test")}
        self.known = {tuple(triple) for triples in self.splits.values() for triple in triples}

    def scores(self, anchor, relation, head_side):
        row = 2 * relation + head_side if self.model["reciprocal"] else relation
        return query_scores(self.model, self.tables, anchor, row, head_side, slice(None)).numpy()

    def ranks(self, triples, *, filtered=True, tie_share=0.5, competes=lambda answer, other: True, typed=False):
        """Of the tail queries, and then of the head queries. A type is the part of a name before `::`."""
        types = [name.partition("::")[0] for name in self.entities]
        ranks = []
        for head_side in (False, True):
            for head, relation, tail in triples:
                anchor, answer = (tail, head) if head_side else (head, tail)
                scores, rank = self.scores(anchor, relation, head_side), 1.0
                usual = {types[h if head_side else t] for h, r, t in self.splits["train"] if r == relation}
                for other, score in enumerate(scores):
                    if typed and types[other] not in usual:
                        continue
                    triple = (other, relation, tail) if head_side else (head, relation, other)
                    if other != answer and competes(answer, other) and not (filtered and triple in self.known):
                        rank += (score > scores[answer]) + tie_share * (score == scores[answer])
                ranks.append(len(scores) if typed and types[answer] not in usual else rank)
        return np.array(ranks)
