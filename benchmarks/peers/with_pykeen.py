"""For PyKEEN's environment: `rank DATA` times its ranking; `train DATA SECONDS...` saves ComplEx at each time."""

import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import ComplEx
from pykeen.training import LCWATrainingLoop, TrainingCallback
from pykeen.triples import TriplesFactory

folder = Path(sys.argv[2])
splits = {
    name: np.array([line.split() for line in (folder / f"{name}.txt").open()]) for name in ("train", "valid", "test")
}
whole = TriplesFactory.from_labeled_triples(np.concatenate(list(splits.values())))
maps = {"entity_to_id": whole.entity_to_id, "relation_to_id": whole.relation_to_id}


class Saver(TrainingCallback):
    """At each time, saves the rows as [real half, imaginary half] and a few scores. Ends the process after the last."""

    def __init__(self, times: list[float]) -> None:
        super().__init__()
        self.times, self.started = times, time.perf_counter()

    def post_batch(self, *_: object, **__: object) -> None:
        if (seconds := time.perf_counter() - self.started) < self.times[0]:
            return
        tables = self.model.entity_representations[0]().detach(), self.model.relation_representations[0]().detach()
        entities, relations = (torch.cat([rows.real, rows.imag], 1).numpy() for rows in tables)
        names = {"entities": list(whole.entity_to_id), "relations": list(whole.relation_to_id)}
        sample = torch.as_tensor(whole.map_triples(splits["valid"][:50]))
        scores = {
            "tail": self.model.predict_t(sample[:, :2]).gather(1, sample[:, 2:]).detach().flatten(),
            "head": self.model.predict_h(sample[:, 1:]).gather(1, sample[:, :1]).detach().flatten(),
        }
        arrays = {"entity": entities, "relation": relations, "sample": whole.label_triples(sample), **names, **scores}
        np.savez(f"pykeen-{self.times.pop(0):g}.npz", seconds=seconds, **arrays)
        self.model.train()
        self.started = time.perf_counter() - seconds
        if not self.times:
            sys.exit()


if sys.argv[1] == "rank":
    train, valid, test = (
        TriplesFactory.from_labeled_triples(triples, **maps).mapped_triples for triples in splits.values()
    )
    model, started = ComplEx(triples_factory=whole, embedding_dim=200, random_seed=0), time.perf_counter()
    RankBasedEvaluator().evaluate(
        model, test[:1024], 32, additional_filter_triples=[train, valid, test], use_tqdm=False
    )
    print(json.dumps({"queries_per_second": 2048 / (time.perf_counter() - started)}))
else:
    # Its best kind of recipe for ComplEx: reciprocal relations, a softmax over all entities, and Adagrad.
    factory = TriplesFactory.from_labeled_triples(splits["train"], create_inverse_triples=True, **maps)
    model = ComplEx(
        triples_factory=factory,
        embedding_dim=100,
        loss="crossentropy",
        regularizer=None,
        regularizer_kwargs=None,
        random_seed=0,
        entity_initializer=partial(torch.nn.init.normal_, std=0.02),
        relation_initializer=partial(torch.nn.init.normal_, std=0.02),
    )
    loop = LCWATrainingLoop(
        model=model, triples_factory=factory, optimizer=torch.optim.Adagrad(model.parameters(), 0.1)
    )
    loop.train(factory, 1000, batch_size=256, callbacks=[Saver(list(map(float, sys.argv[3:])))], use_tqdm=False)
