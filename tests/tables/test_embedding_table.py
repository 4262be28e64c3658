"""`torch.nn.Embedding` and `torch.optim.Adagrad` are the oracles."""

import pytest
import torch
from torch.testing import assert_close

from kgtrain import EmbeddingTable

LOOKUPS = [torch.tensor([[1, 4, 4], [0, 2, 1]]), torch.tensor(4), torch.tensor([7, 2, 2], dtype=torch.int32)]


def pair(**options):
    torch.manual_seed(0)
    oracle = torch.nn.Embedding(
        9, 5, **{k: v for k, v in options.items() if k in ("padding_idx", "scale_grad_by_freq")}
    )
    return EmbeddingTable.from_pretrained(oracle.weight, **options), oracle


def backward(table):
    sum((table(ids) * torch.arange(1.0, 6)).sin().sum() for ids in LOOKUPS).backward()


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"padding_idx": -5}, {"scale_grad_by_freq": True}])
def test_gradients_and_updates_match_torch(options, kernels):
    table, oracle = pair(optimizer="adagrad", kernels=kernels, **options)
    optimizer = torch.optim.Adagrad(oracle.parameters(), lr=0.1, eps=1e-10)
    for _ in range(3):
        optimizer.zero_grad()
        backward(table)
        backward(oracle)
        assert_close(table.gradient().to_dense(), oracle.weight.grad, atol=1e-4, rtol=1e-4)
        assert_close(table.gradient().to_sparse().to_dense(), table.gradient().to_dense())
        table.update(0.1)
        optimizer.step()
        assert_close(table.weight, oracle.weight.detach())


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(("repeats", "accumulated"), [("sum", (4**2 + 6**2) / 2), ("separate", (1 + 4 + 9 + 16) / 2)])
def test_row_wise_adagrad_by_hand(repeats, accumulated, kernels):
    table = EmbeddingTable.from_pretrained(torch.zeros(3, 2), repeats=repeats, kernels=kernels)
    table([1, 1]).backward(torch.tensor([[1.0, 2], [3, 4]]))
    table.update(0.5)
    assert_close(table.accumulator, torch.tensor([[0], [accumulated], [0]]))
    assert_close(table.weight, torch.tensor([[0, 0], [-2, -3], [0, 0]]) / accumulated**0.5)


def test_an_untraced_lookup_notes_nothing_and_an_update_clears_the_trace():
    table, _ = pair()
    assert not table([1], trace=False).requires_grad
    backward(table)
    table.update(0.1)
    weight = table.weight.clone()
    table.update(0.1)
    assert torch.equal(table.weight, weight)
    assert not len(table.gradient().ids)


@pytest.mark.parametrize(
    "index",
    [
        4,
        -2,
        3,
        (4, 1),
        (4, -1),
        (3, 0),
        (4, slice(1, 3)),
        slice(1, 5),
        slice(5, 2),
        (slice(None), 2),
        (slice(-6, None), slice(None, 2)),
        (slice(0, 99), slice(3, 3)),
    ],
)
def test_row_gradients_index_like_the_dense_gradient(index):
    table, oracle = pair()
    backward(table)
    backward(oracle)
    assert_close(table.gradient()[index].to_dense(), oracle.weight.grad[index])


@pytest.mark.parametrize(
    ("index", "message"),
    [(slice(0, 4, 2), "step"), ((1, 1, 1), "3 indices"), ([1], "list"), (1.0, "float"), (9, "out of range")],
)
def test_other_indices_are_clear_errors(index, message):
    with pytest.raises((IndexError, TypeError), match=message):
        pair()[0].gradient()[index]


@pytest.mark.parametrize(("ids", "error"), [([9], IndexError), ([-1], IndexError), ([1.5], TypeError)])
def test_bad_ids_are_refused(ids, error):
    with pytest.raises(error):
        pair()[0](ids)


def test_a_step_allocates_nothing_that_grows_with_the_table():
    table = EmbeddingTable(2_000_000, 4, padding_idx=0)
    with torch.profiler.profile(profile_memory=True) as profile:
        table([5, 1_999_999]).sum().backward()
        assert table.gradient()[1_000_000:, 1:3].shape == (1_000_000, 2)
        table.update(0.1)
    assert max(event.cpu_memory_usage for event in profile.events()) < 10_000
