"""Seeded recipes whose losses are stored. As a script it stores them anew, which only a change of the maths should."""

import json
import tempfile
from pathlib import Path

from support import events, planted_triples, train, write_splits

STORED = Path(__file__).with_name("loss_curves.json")
# AVX2 and AVX-512, tuned and reference kernels all agree within 1e-5.
TOLERANCE = 2e-4
# Nothing is left to the defaults, so that those can change.
_COMMON = """
    model.init=0.1 model.gamma=0 model.dropout=0 model.reciprocal=true model.phase_scale=1
    loss.name=softmax loss.adversarial_temperature=0 loss.relation_weight=0 penalty.name=n3 penalty.weight=0.01
    negatives.degree_fraction=0 negatives.in_batch=false negatives.anchors=false negatives.by_relation=false
    train.lr=0.2 train.matrix_lr_share=0.5 train.schedule=linear train.optimizer=adagrad train.precision=fp32
    eval.every=0 eval.final=false
"""
RECIPES = {
    "complex, hard negatives": """
        model.name=complex negatives.in_batch=true negatives.by_relation=true negatives.degree_fraction=0.5
        train.schedule=arch""",
    "complex, all entities": """
        model.name=complex negatives.count=all negatives.chunk=64 model.dropout=0.2 loss.relation_weight=0.5""",
    "distmult, as DGL-KE": """
        model.name=distmult model.reciprocal=false loss.name=logsigmoid loss.adversarial_temperature=1
        penalty.name=lp penalty.distinct=true penalty.negatives=true train.optimizer=row_adagrad
        train.repeats=separate train.schedule=constant""",
    "simple, typed": "model.name=simple data.type_separator=:: model.score_clamp=2 model.dropout=0.1",
    "transe_l2, anchors": "model.name=transe_l2 negatives.anchors=true loss.relation_weight=0.2 model.reciprocal=false",
    "transe_l1, hinge": "model.name=transe_l1 loss.name=hinge loss.pairwise=true loss.margin=4 train.lr=0.02",
    "rotate": """
        model.name=rotate model.gamma=3 model.phase_scale=3 loss.name=logsigmoid loss.adversarial_temperature=1
        train.lr=0.05""",
    "rescal, all entities": "model.name=rescal negatives.count=all negatives.by_relation=true",
    "transr": "model.name=transr negatives.by_relation=true train.lr=0.02",
    "compgcn": "model.name=complex encoder.name=compgcn",
}


def curve(data, out, recipe, *overrides):
    """The loss of every fourth of forty steps."""
    train(data, out, *_COMMON.split(), *RECIPES[recipe].split(), *overrides, overwrite=True)
    return [event["loss"] for event in events(out, "progress")][3::4]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_splits(Path(scratch, "data"), planted_triples())
        curves = {name: [round(loss, 5) for loss in curve(folder, Path(scratch, "run"), name)] for name in RECIPES}
    lines = ",\n".join(f"  {json.dumps(name)}: {losses}" for name, losses in curves.items())
    STORED.write_text(f"{{\n{lines}\n}}\n")
