from collections import Counter

import numpy as np
import pytest
import torch
from steps import make_sampler
from support import planted_triples, write_splits, write_tsv

from kgtrain.training.sampler import Sampler


def examples_of(sampler, steps):
    """(head, relation, tail, side) of each example that is not padding."""
    for batch in sampler.batches(steps):
        parts = (part.flatten().tolist() for part in (batch.anchors, batch.relations, batch.answers, batch.present))
        for anchor, row, answer, is_present in zip(*parts, strict=True):
            if is_present:
                yield (answer, row // 2, anchor, 1) if row % 2 else (anchor, row // 2, answer, 0)


@pytest.mark.parametrize("overrides", [[], ["model.name=transr"], ["data.type_separator=::"], ["train.batch_size=35"]])
def test_an_epoch_is_each_training_triple_once_on_each_side(small_data, overrides):
    sampler, plan = make_sampler(small_data, *overrides)
    steps = plan.steps_per_epoch
    first, second = (list(examples_of(sampler, range(start, start + steps))) for start in (0, steps))
    expected = Counter((*triple, side) for triple in plan.graph.train.tolist() for side in (0, 1))
    assert Counter(first) == Counter(second) == expected
    assert first != second


@pytest.mark.parametrize("triples", [3, 1080])
@pytest.mark.parametrize(
    "mode", ["parallel.ranks=2", "parallel.ranks=32", "parallel.workers=5 parallel.partition_relations=true"]
)
def test_an_epoch_is_the_same_where_each_worker_pads_its_own_chunks(tmp_path, mode, triples):
    write_tsv(tmp_path / "train.tsv", planted_triples()[:triples])
    _, plan = make_sampler(tmp_path, "negatives.by_relation=true", "negatives.in_batch=true", *mode.split())
    samplers = [Sampler(share, plan.config, plan.model) for share in plan.division.shares(plan.graph)]
    steps = plan.steps_per_epoch // len(samplers)
    drawn = Counter(example for sampler in samplers for example in examples_of(sampler, range(steps, 2 * steps)))
    assert drawn == Counter((*triple, side) for triple in plan.graph.train.tolist() for side in (0, 1))


def test_a_batch_depends_on_its_step_alone(small_data):
    sampler, _ = make_sampler(small_data)
    torch.testing.assert_close(list(sampler.batches(range(30)))[17], next(sampler.batches(range(17, 90, 5))))


@pytest.mark.parametrize(("fraction", "in_batch"), [(0, False), (0.5, False), (1, False), (0, True)])
def test_negatives_are_drawn_as_often_as_the_correction_says(tmp_path, fraction, in_batch):
    write_tsv(tmp_path / "train.tsv", [(f"e{i % 3}", "r", f"e{i}") for i in range(3, 18)])
    sampler, _ = make_sampler(
        tmp_path, "negatives.count=8", f"negatives.degree_fraction={fraction}", f"negatives.in_batch={in_batch}"
    )
    batches = list(sampler.batches(range(2000)))
    ids, log_draws = (torch.cat([getattr(b, name) for b in batches]) for name in ("candidate_ids", "log_draws"))
    stated = torch.zeros(18).index_put_((ids.flatten(),), log_draws.flatten().exp())
    np.testing.assert_allclose(ids.flatten().bincount() / len(ids), stated, rtol=0.12)


@pytest.mark.parametrize("source", ["in_batch", "anchors"])
@pytest.mark.parametrize("grouping", ["model.name=rescal", "negatives.by_relation=true"])
def test_the_correction_holds_for_each_relation_where_a_chunk_has_only_one(tmp_path, grouping, source):
    triples = [(f"e{i % 3}", "r", f"e{i}") for i in range(3, 18)] + [("e4", "s", f"e{i}") for i in range(3)]
    write_tsv(tmp_path / "train.tsv", triples)
    chosen = grouping, "negatives.count=8", "negatives.degree_fraction=0.25", f"negatives.{source}=true"
    batches = list(make_sampler(tmp_path, *chosen)[0].batches(range(6000)))
    rows, ids, log_draws = (
        torch.cat([getattr(b, name) for b in batches]) for name in ("relations", "candidate_ids", "log_draws")
    )
    for own in (rows[:, 0] == row for row in range(4)):
        stated = torch.zeros(18).index_put_((ids[own].flatten(),), log_draws[own].flatten().exp())
        np.testing.assert_allclose(ids[own].flatten().bincount() / own.sum(), stated, rtol=0.15)


def test_an_entity_outside_training_is_never_a_negative(tmp_path):
    folder = write_splits(tmp_path, [("stranger", "r0", "g0::0"), *planted_triples()])
    for count in (50, "all"):
        sampler, plan = make_sampler(folder, f"negatives.count={count}")
        stranger = plan.graph.entities.to_pylist().index("stranger")
        assert all(stranger not in batch.ids("entity") for batch in sampler.batches(range(50)))


def test_typed_negatives_have_the_type_of_the_answer(small_data):
    sampler, plan = make_sampler(small_data, "data.type_separator=::")
    names = plan.graph.entities.to_pylist()
    for batch in sampler.batches(range(40)):
        for answers, candidates in zip(batch.answers, batch.candidate_ids, strict=True):
            assert len({names[entity].partition("::")[0] for entity in (*answers, *candidates)}) == 1


def test_a_chunk_can_lend_its_answers_and_anchors_as_negatives(small_data):
    sampler, plan = make_sampler(small_data, "negatives.in_batch=true", "negatives.anchors=true")
    batch = next(sampler.batches(range(1)))
    assert torch.equal(batch.candidate_ids[:, 7:], torch.cat([batch.answers, batch.anchors], 1))
    shares = plan.graph.degrees[batch.candidate_ids] / plan.graph.degrees.sum()
    np.testing.assert_allclose(batch.log_draws.exp(), 7 / 60 + 10 * shares, rtol=1e-5)


@pytest.mark.parametrize("unseen", [False, True])
def test_entities_outside_training_are_drawn_only_on_request(unseen):
    data = write_splits("data", [("stranger", "r0", "g0::0"), *planted_triples()])
    sampler, plan = make_sampler(data, f"negatives.unseen={unseen}")
    drawn = torch.cat([batch.candidate_ids.flatten() for batch in sampler.batches(range(50))])
    assert ("stranger" in plan.graph.entities.take(drawn.numpy()).to_pylist()) == unseen
