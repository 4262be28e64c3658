"""Run by each of three ranks: the store of an exchange against Adagrad on one whole table."""

import numpy as np
import torch

from kgtrain.kernels import select_kernels
from kgtrain.kernels.trees import unstacked
from kgtrain.kernels.types import RowRules, Uses
from kgtrain.machine import launch
from kgtrain.parallel.cluster.ranks import Ranks
from kgtrain.parallel.shards.exchange import Exchange, ExchangeStore
from kgtrain.tables.store import TableData
from kgtrain.tables.traced import TracedTable

ROWS, WIDTH, STEPS, USES = 11, 4, 6, 7
ranks, cpu = Ranks(launch(), 60), torch.device("cpu")
group, rank, random = ranks.fast_group(cpu), ranks.rank, np.random.default_rng(0)
start = torch.tensor(random.normal(size=(ROWS + 1, WIDTH)), dtype=torch.float32)
ids = torch.tensor(random.integers(0, ROWS, (STEPS, 3, USES)))
ids[1, 2], ids[-1, 1] = 2, 0  # A rank that wants only a row of its own, and one that wants only another's.
grads, lr = torch.tensor(random.normal(size=(STEPS, 3, USES, WIDTH)), dtype=torch.float32), torch.tensor(0.1)

for depth, separate, reference in ((0, False, False), (0, True, True), (2, True, False)):
    kernels, data = select_kernels(cpu, reference=reference), TableData(start[rank::3].clone(), torch.zeros(4, WIDTH))
    store = ExchangeStore(data, kernels, group, depth, separate, None)
    Exchange({"table": store}, group, {"table": ids[:, rank]})
    table = TracedTable(store, kernels, RowRules(square_width=WIDTH * separate))
    weights, totals = start.clone(), torch.zeros_like(start)
    for step, runs in enumerate(unstacked(store.announce(ids[:, rank], lr.expand(STEPS)))):
        uses = Uses(ids[step, rank], lr, torch.tensor(0), runs=runs)
        lookup = table.lookup(uses, uses)
        rows, grad = lookup.take("rows", range(USES), 1)
        if not depth or step == 0:
            torch.testing.assert_close(rows[0], weights[uses.ids])
        lookup.give(range(USES), grad.copy_(grads[step, rank]), False)
        table.update(lookup, uses)
        senders = torch.arange(3)[:, None]
        for row in range(ROWS):  # The owner's own gradient comes first, and then the sum of the others'.
            for which in (senders == row % 3, senders != row % 3):
                parts = grads[step][which & (ids[step] == row)]
                totals[row] += parts.square().sum(0) if separate else parts.sum(0).square()
                weights[row] -= 0.1 * parts.sum(0) / (totals[row].sqrt() + 1e-10)
    torch.testing.assert_close(data.accumulators, totals[rank::3])
    if not depth:
        torch.testing.assert_close(data.weights, weights[rank::3])
ranks.close()
