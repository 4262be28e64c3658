"""The search, ensembles and probabilities. The Hetionet sample and CoDEx-S's false triples need BENCHMARK_DATA."""

from itertools import chain, groupby, islice
from operator import itemgetter

from common import KGTRAIN, data, main, report, run, train

import kgtrain

TYPED = "data.type_separator=::"
CPU = "parallel.devices=cpu"


def _tune(name: str, *settings: str) -> None:
    command = [*KGTRAIN, "tune", "--data", data(name), *settings, CPU, "--budget", "10m", "--out", name, "--json"]
    result = (finished := run(command, cores=2)).json
    valid = {"valid": result["valid"]["mrr"], "defaults": result["baseline"]["valid"]["mrr"]}
    costs = {"trials": len(result["trials"]), "seconds": finished.seconds, "busy": result["busy"]}
    report(name, mrr=result["test"]["mrr"], **valid, **costs)


def _seeds(what: str, *how: object) -> None:
    result = (finished := train(*how, CPU, "--seeds", 3, cores=2, out="seeds")).json
    mean, joined, spread = (own["test"]["mrr"] for own in (result["mean"], result, result["spread"]))
    report(what, mean=mean, spread=spread, ensemble=joined, gain=joined - mean, seconds=finished.seconds)


def search() -> None:
    """Ten minutes with no config. Hetionet has few test triples, so its winning config is trained with three seeds."""
    _tune("codex-s")
    _tune("kinship")
    _tune("hetionet-sample", TYPED)
    _seeds("hetionet's winning config", "--config", "hetionet-sample/best.yaml")


def ensembles() -> None:
    """Three seeds with no config."""
    _seeds("hetionet", "--data", data("hetionet-sample"), TYPED)
    _seeds("fb15k-237", "--data", data("fb15k-237"))


def probabilities() -> None:
    """CoDEx-S with no config and its published false triples, by the vectors alone and re-ranked."""
    false = data("codex-s-negatives")
    train("--data", data("codex-s"), CPU, "--rerank")
    run([*KGTRAIN, "calibrate", "run", "--negatives", false / "valid.txt"])
    for what, flags in (("vectors", ["--no-rerank"]), ("re-ranked", [])):
        result = run([*KGTRAIN, "eval", "run", "--negatives", false / "test.txt", *flags, "--json"]).json
        report(what, **{name: result[name] for name in ("accuracy", "f1", "auroc", "brier", "calibration_error")})


def listed_probabilities() -> None:
    """CoDEx-S: the sum of the probabilities in the top ten of all heads, against the test triples among those rows."""
    train("--data", data("codex-s"), CPU, "--rerank")
    kgtrain.calibrate("run")
    model, (seen, test) = kgtrain.load("run", "cpu"), (_triples(*names) for names in (["train", "valid"], ["test"]))
    relations = {relation for _, relation, _ in seen} & {relation for _, relation, _ in test}
    heads = {relation: sorted({head for head, each, _ in seen if each == relation}) for relation in relations}
    for rerank in (False, True):
        rows = {}
        for relation, anchors in heads.items():
            listed = model.predict(anchors, relation, top=100, known="mark", rerank=rerank).to_pylist()
            new = [row for row in listed if (row["head"], relation, row["tail"]) not in seen]
            rows[relation] = [row for _, group in groupby(new, itemgetter("head")) for row in islice(group, 10)]
        for what, chosen in (("P106", rows["P106"]), ("all relations", [*chain(*rows.values())])):
            found = sum((row["head"], row["relation"], row["tail"]) in test for row in chosen)
            report(
                f"{what}, {rerank=}", rows=len(chosen), expected=sum(row["probability"] for row in chosen), found=found
            )


def _triples(*splits: str) -> set[tuple[str, ...]]:
    texts = ((data("codex-s") / f"{split}.txt").read_text() for split in splits)
    return {tuple(line.split("\t")) for text in texts for line in text.splitlines()}


if __name__ == "__main__":
    main(__doc__, search, ensembles, probabilities, listed_probabilities)
