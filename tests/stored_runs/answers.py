"""What a stored run answers, through the public API alone, so that an old release can give it too.

To store another run, let the release that wrote it run `python answers.py FOLDER`. That writes `FOLDER.json`.
"""

import json
import sys
from pathlib import Path

import numpy as np

import kgtrain


def answers(folder):
    model = kgtrain.load(folder, "cpu")
    # Releases differ on whether they list a self-loop or an untrained row, so neither is a candidate.
    trained = np.unique(np.load(min(Path(folder).rglob("graph/train.npy")))[:, ::2])
    head, *others, tail = (model.entities[each] for each in trained)
    relation = model.relations[0]
    triples = [(entity, relation, tail) for entity in model.entities[:3]]
    found = {"reranked": model.reranked, "similar": model.similar(head, top=2).to_pylist()}
    for name, rerank in {"vectors": False, "reranked": True}.items():
        if rerank and not model.reranked:
            continue
        for split in ("valid", "test"):
            metrics = model.evaluate(split, rerank=rerank)
            found[f"{name} {split}"] = {key: metrics[key] for key in ("mrr", "mr", "hits@3", "queries", "reranked")}
        found[f"{name} tails"] = model.predict(head, relation, others, top=3, rerank=rerank).to_pylist()
        found[f"{name} heads"] = model.predict(others, relation, tail, top=3, known="mark", rerank=rerank).to_pylist()
        is_calibrated = "probability" in found[f"{name} tails"][0]
        for side in ("tail", "head"):
            scores = model.score(triples, side=side, probability=is_calibrated, rerank=rerank)
            found[f"{name} {side} scores"] = scores.to_pylist()
    explanation = model.explain(head, relation, found["vectors tails"][0]["tail"], top=1)
    found["explanation"] = {key: explanation[key] for key in ("score", "rank", "paths_found")}
    found["rules"] = [path["rule"] for path in explanation["paths"]]
    return found


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in answers(folder).items())
        Path(f"{folder}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
