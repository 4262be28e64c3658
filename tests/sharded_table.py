"""Run by each of three ranks: the sharded store against Adagrad on one whole table."""

import numpy as np
import torch

from kgtrain.kernels import select_kernels
from kgtrain.machine import launch
from kgtrain.parallel.cluster.ranks import Ranks
from kgtrain.parallel.cluster.store import ShardedStore
from kgtrain.tables.store import TableData

ROWS, WIDTH, STEPS = 11, 4, 6
ranks, cpu = Ranks(launch(), 60), torch.device("cpu")
group, rank, random = ranks.fast_group(cpu), ranks.rank, np.random.default_rng(0)
start = torch.tensor(random.normal(size=(ROWS + 1, WIDTH)), dtype=torch.float32)
# Rank 2 has no ids in step 1, and rank 1 none in the last.
counts = np.full((STEPS, 3), 7)
counts[1, 2] = counts[-1, 1] = 0
ids = [[torch.tensor(random.integers(0, ROWS, count)) for count in step] for step in counts]
grads = [[torch.tensor(random.normal(size=(count, WIDTH)), dtype=torch.float32) for count in step] for step in counts]

for overlap, separate, reference in ((False, False, False), (False, True, True), (True, True, False)):
    kernels, memory = select_kernels(cpu, reference=reference), torch.cat([start[rank::3], torch.zeros(7, WIDTH)])
    data = TableData(memory[:4], torch.zeros(4, WIDTH))
    store = ShardedStore(data, memory, group, kernels, overlap=overlap, separate=separate, frozen=None)
    store.announce([step[rank] for step in ids])
    weights, totals = start.clone(), torch.zeros_like(start)
    for step in range(STEPS):
        source, positions = store.lookup(ids[step][rank])
        if not overlap or step == 0:
            torch.testing.assert_close(source[positions], weights[ids[step][rank]])
        store.apply(kernels.merge(ids[step][rank], grads[step][rank].clone(), WIDTH * separate), 0.1)
        senders = torch.arange(3).repeat_interleave(torch.tensor(counts[step]))
        every_id, every_grad = torch.cat(ids[step]), torch.cat(grads[step])
        for row in range(ROWS):  # The owner's own gradient comes first, and then the sum of the others'.
            for which in (senders == row % 3, senders != row % 3):
                parts = every_grad[which & (every_id == row)]
                totals[row] += parts.square().sum(0) if separate else parts.sum(0).square()
                weights[row] -= 0.1 * parts.sum(0) / (totals[row].sqrt() + 1e-10)
    sent = store.flush()["bytes_sent"]
    torch.testing.assert_close(data.accumulators, totals[rank::3])
    if not overlap:
        torch.testing.assert_close(data.weights, weights[rank::3])
    remote = sum(len({row for row in own.tolist() if row % 3 != n}) for step in ids for n, own in enumerate(step))
    # Each distinct remote row costs its id, the row, and its gradient. Each step also has a count for each rank.
    assert sum(ranks.gather(sent)) == remote * (8 + 4 * WIDTH * (2 + separate)) + STEPS * 9 * 8
ranks.close()
