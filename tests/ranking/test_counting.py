"""Counting ranks block by block: the reference against a slow evaluator, and the Triton kernel against both."""

import importlib.util

import numpy as np
import pytest
import torch
from ranking_cases import CPU, SIZES, compare_with_reference, ranking_case
from support import MODEL_NAMES, run

from kgtrain.kernels import Kernels, select_kernels
from kgtrain.kernels.rank_counter import RankCounter
from kgtrain.models.ensemble import Ensemble, Member, table_name
from kgtrain.ranking.ensemble import EnsembleScorer
from kgtrain.ranking.scorer import Scorer

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
SCRIPT = ("-m", "ranking_cases")


@pytest.mark.parametrize("seed", [1, 3])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_joined_batches_and_pieces_of_several_blocks_give_exact_ranks(name, seed):
    model, tables, evaluation, ranks = ranking_case(name, seed, tested=10)
    counts = evaluation.task.count_ahead(Scorer(model, tables, select_kernels(CPU), SIZES))
    np.testing.assert_array_equal(evaluation.ranks_from(counts), ranks)


@pytest.mark.parametrize("name", ["complex", "transr"])
def test_an_ensemble_of_one_model_twice_ranks_as_that_model(name):
    model, tables, evaluation, ranks = ranking_case(name, 2, tested=10)
    both = {table_name(member, key): table for key, table in tables.items() for member in (0, 1)}
    both["entity"] = tables["entity"].repeat(1, 2)
    scorer = EnsembleScorer(Ensemble([Member(model, 0.5)] * 2), both, Kernels(CPU), SIZES)
    np.testing.assert_array_equal(evaluation.ranks_from(evaluation.task.count_ahead(scorer)), ranks)


def test_more_cells_in_doubt_than_fit_are_counted_once(monkeypatch):
    model, tables, evaluation, _ = ranking_case("distmult", 0, tested=10)
    # Each row is one step of fp32 longer than the last, so all are in doubt, and the order of ids is that of scores.
    tables = {"entity": torch.ones_like(tables["entity"]), "relation": torch.ones_like(tables["relation"])}
    tables["entity"][:, 0] += torch.arange(len(tables["entity"])) * 2.0**-23
    lists, listing = [], RankCounter.cells_in_doubt
    monkeypatch.setattr(RankCounter, "cells_in_doubt", lambda self: lists.append(listing(self)) or lists[-1])
    task, scores = evaluation.task, []
    counts = task.counts(Scorer(model, tables, Kernels(CPU), SIZES), scores.append)
    assert sum(cells is None for cells in lists) == 1
    assert sum(scores) == 20 * 47
    for query, answer in enumerate(task.answers):
        later = np.arange(answer + 1, 47)
        assert counts[query].tolist() == [(~task.excluded.contains(np.full_like(later, query), later)).sum(), 0, 0]


@needs_triton
def test_the_interpreted_kernel_is_exact_and_a_block_takes_two_operations_and_no_wait():
    costs = run("interpret", module=SCRIPT, environment={"TRITON_INTERPRET": "1"}, fresh=True).json
    assert [costs[blocks]["operations"] - costs["1"]["operations"] for blocks in ("4", "12")] == [2 * 3, 2 * 11]
    assert [cost["waits"] for cost in costs.values()] == [1, 1, 1]


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernel_compiles(cache, capability):
    kept = {"TRITON_CACHE_DIR": str(cache.mkdir("triton"))}
    variants = run(capability, module=SCRIPT, environment=kept, fresh=True).json["ptx"]
    assert len(variants) == 6
    assert all(f".target sm_{capability}" in ptx and "atom.global" in ptx for ptx in variants)


@pytest.mark.gpu
def test_the_kernel_on_a_card():
    compare_with_reference(torch.device("cuda", 0))
