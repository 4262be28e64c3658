"""The search of many queries on a CPU gives the lists of a float64 evaluator."""

import numpy as np
import pytest
import torch
from oracles import query_scores

import kgtrain
from kgtrain.devices.processor import threads
from kgtrain.kernels import select_kernels
from kgtrain.kg.known import KnownAnswers
from kgtrain.ranking import sweeping
from kgtrain.ranking.scorer import BlockSizes, NonFiniteScoreError, Scorer
from kgtrain.ranking.top import ANCHOR, Nonsense, Search, TypeFilter
from kgtrain.training.recipe import build_model

ENTITIES, ANCHORS = 700, 40


@pytest.fixture(autouse=True)
def _small_sweeps(monkeypatch):
    monkeypatch.setattr(sweeping, "_LEAST_SCORES", 1)
    monkeypatch.setattr(sweeping, "_BLOCK_SCORES", 16 * 150)


def case(name):
    """Some rows have a few copies, and some have more than a sweep has spare places for."""
    random, config = np.random.default_rng(0), kgtrain.Config(model={"name": name, "dim": 12, "reciprocal": False})
    model = build_model(config)
    tables = {
        key: torch.from_numpy(random.normal(size=table.shape(ENTITIES, 2)).astype(np.float32))
        for key, table in model.tables.items()
    }
    tables["entity"][400:] = tables["entity"][np.append(random.integers(0, 8, 150), random.integers(8, 400, 150))]
    return config, Scorer(model, tables, select_kernels(torch.device("cpu")), BlockSizes(16, 300, 1000)), random


@pytest.mark.parametrize(
    ("name", "top", "are_listed"),
    [("complex", 7, False), ("transe_l2", 7, True), ("transr", 1, False), ("distmult", 250, True)],
)
def test_lists_are_exact(name, top, are_listed):
    config, scorer, random = case(name)
    known, kinds = random.integers(0, [ANCHORS, 2, ENTITIES], (9000, 3)), random.integers(0, 3, ENTITIES)
    takes, hidden = np.array([[True, True, False], [False, True, False]]), np.arange(5, ENTITIES, 9)
    candidates = random.permutation(ENTITIES)[:500] if are_listed else None
    rules = TypeFilter(kinds, None, takes), Nonsense(hidden, np.array([True, False]))
    search = Search(
        np.arange(ANCHORS),
        np.arange(2),
        candidates,
        False,
        {ANCHOR, "relation"},
        top,
        lambda queries: KnownAnswers.find(queries, [known], ENTITIES),
        *rules,
    )
    assert sweeping.can_sweep(scorer, 2 * ANCHORS, 500, top)
    with threads(2):
        (hits,) = search.run(scorer)
    wide = {key: table.double() for key, table in scorer.tables.items()}
    _, firsts, copies = np.unique(scorer.tables["entity"].numpy(), axis=0, return_index=True, return_inverse=True)
    for number in range(0, 2 * ANCHORS, 3):
        anchor, relation = divmod(number, 2)
        scores = (
            query_scores(config.model.model_dump(), wide, anchor, relation, False, torch.from_numpy(firsts))
            .float()
            .numpy()[copies]
        )
        barred = {*hidden, *known[(known[:, :2] == (anchor, relation)).all(1), 2], *[anchor][relation:]}
        allowed = set(range(ENTITIES) if candidates is None else candidates) - barred
        expected = sorted(
            (each for each in allowed if takes[relation, kinds[each]]), key=lambda each: (-scores[each], each)
        )[:top]
        assert hits.candidates[hits.queries == number].tolist() == expected


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_is_an_error(value):
    _, scorer, _ = case("distmult")
    scorer.tables["entity"].abs_()[200, 0] = value
    scorer.tables["relation"].abs_()
    with pytest.raises(NonFiniteScoreError):
        list(Search(np.arange(80), np.zeros(1, int), None, False, {ANCHOR}, 3).run(scorer))
