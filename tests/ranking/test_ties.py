"""Ranks are those of a float64 evaluator, whatever rows are equal or nearly so, and however the scores are computed."""

import numpy as np
import pytest
import torch
from oracles import query_scores
from support import MODEL_NAMES, planted_triples, settings, write_splits, write_tsv

import kgtrain
from kgtrain.data.lookup import CandidateLists
from kgtrain.kernels import Kernels, select_kernels
from kgtrain.kg.graph import KnowledgeGraph, names_array
from kgtrain.ranking.evaluation import Evaluation, Protocol
from kgtrain.ranking.given import GivenCandidates
from kgtrain.ranking.scorer import BlockSizes, Scorer
from kgtrain.ranking.top import ANCHOR, CANDIDATE, Search
from kgtrain.ranking.vectors import VectorRanker
from kgtrain.training.recipe import build_model

CPU, ENTITIES, RELATIONS = torch.device("cpu"), 47, 3


class UnevenKernels(Kernels):
    """Rounds each cell in its own way, as a BLAS may, so that the tests do not depend on this machine's."""

    def compare(self, comparator, queries, candidates, out):
        super().compare(comparator, queries, candidates, out)
        out.mul_(1 + 2e-7 * torch.randint(-1, 2, out.shape, generator=torch.Generator().manual_seed(0)))


WAYS = [(select_kernels(CPU), None), (select_kernels(CPU), BlockSizes(5, 13, 2000)), (UnevenKernels(CPU), None)]


def random_case(name, seed):
    """A few distinct rows, each with many copies. Some differ from their copies in the last bit of one value."""
    random = np.random.default_rng(seed)
    given = {"model.name": name, "model.dim": int(random.choice([6, 34, 64])), "model.reciprocal": bool(seed % 2)}
    given |= {"model.gamma": float(random.choice([0, 12])), "model.score_clamp": 3.0 if seed == 3 else None}
    config = kgtrain.Config().updated(given | {"model.relation_dim": 5 if name in ("transr", "tucker") else None})
    model = build_model(config)
    shapes = {key: table.shape(ENTITIES, RELATIONS) for key, table in model.tables.items()}
    tables = {key: random.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
    rows = tables["entity"] = tables["entity"][random.integers(0, [1, 4, 12, 30][seed], ENTITIES)]
    for row in random.integers(0, ENTITIES, 2 * seed):
        rows[row, 1] = np.nextafter(rows[row, 1], np.float32(9))
    rows[random.integers(0, ENTITIES, seed)] = 0
    triples = np.unique(random.integers(0, [ENTITIES, RELATIONS, ENTITIES], (90, 3)), axis=0).astype(np.int32)
    return config, model, {key: torch.from_numpy(table) for key, table in tables.items()}, random.permutation(triples)


def exact_scores(config, tables, anchor, relation, head_side):
    """Entity by entity, so that equal rows go through the very same operations."""
    model, wide = config.model.model_dump(), {name: table.double() for name, table in tables.items()}
    row = 2 * relation + head_side if model["reciprocal"] else relation
    _, firsts, copies = np.unique(tables["entity"].numpy(), axis=0, return_index=True, return_inverse=True)
    return query_scores(model, wide, anchor, row, head_side, torch.from_numpy(firsts)).numpy()[copies]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_ranks_are_exact_in_any_order_of_the_entities(name, seed):
    config, model, tables, triples = random_case(name, seed)
    known, test, filtered, raw = set(map(tuple, triples.tolist())), triples[:20], [], []
    for side in (0, 1):
        for head, relation, tail in test.tolist():
            anchor, answer = (tail, head) if side else (head, tail)
            scores = exact_scores(config, tables, anchor, relation, side)
            # Distinct rows can tie too, as the two ends of a translation do. float64 then errs in the last bits.
            gaps = scores - scores[answer]
            ahead = np.where(np.abs(gaps) < 1e-13, 0.5, gaps > 0)
            others = [other for other in range(ENTITIES) if other != answer]
            raw.append(1 + ahead[others].sum())
            filtered.append(1 + sum(ahead[o] for o in others if (anchor, relation, o)[:: 1 - 2 * side] not in known))
    names = names_array([str(number) for number in range(ENTITIES)])
    for number, (kernels, sizes) in enumerate(WAYS):
        new_ids = np.random.default_rng(number).permutation(ENTITIES).astype(np.int32)
        moved = np.stack([new_ids[triples[:, 0]], triples[:, 1], new_ids[triples[:, 2]]], axis=1)
        graph = KnowledgeGraph(names, names[:RELATIONS], moved[20:], test=moved[:20])
        scorer = Scorer(model, tables | {"entity": tables["entity"][np.argsort(new_ids)]}, kernels, sizes)
        lists = CandidateLists(np.arange(21) * ENTITIES, np.tile(np.arange(ENTITIES), 20))
        given = GivenCandidates(graph, graph.test, "test", Protocol(), {"tail": lists, "head": lists})
        for evaluation, expected in ((Evaluation(graph, graph.test, "test", Protocol()), filtered), (given, raw)):
            np.testing.assert_array_equal(evaluation.ranks_from(evaluation.count_ahead(VectorRanker(scorer))), expected)


@pytest.mark.parametrize("seed", [0, 1, 3])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_equal_predictions_follow_the_order_of_the_queries_and_the_entities(name, seed):
    config, model, tables, _ = random_case(name, seed)
    scores = np.stack([exact_scores(config, tables, anchor, 1, False) for anchor in range(9)]).astype(np.float32)
    for kernels, sizes in WAYS:
        for per, listed, axis in ((ANCHOR, "candidates", 1), (CANDIDATE, "queries", 0)):
            search = Search(np.arange(9), np.ones(1, int), None, False, {per}, 3)
            (hits,) = search.run(Scorer(model, tables, kernels, sizes))
            expected = np.argsort(-(scores if axis else scores.T), kind="stable")[:, :3]
            np.testing.assert_array_equal(getattr(hits, listed).reshape(-1, 3), expected)


def test_identical_entities_score_at_chance_and_say_so(cli):
    data, vector = write_splits("data", planted_triples()), np.random.default_rng(0).normal(size=64)
    write_tsv("same.tsv", [(f"g{group}::{member}", *vector) for group in range(12) for member in range(5)])
    options = "--init-vectors", "same.tsv", "--freeze", "entities", "--out", "run", "--json"
    finished = cli("train", "--data", data, *settings("model.name=distmult", "model.dim=64"), *options)
    # Each query has five true answers, of which four are filtered out.
    assert (finished.json["test"]["mr"], finished.json["test"]["tied"]) == ((1 + 56) / 2, 1)
    assert "does not beat the baseline" in finished.err
    assert "tied: in 100.00% of the queries" in cli("eval", "run").out
