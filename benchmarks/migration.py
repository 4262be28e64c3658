"""Coming from DGL-KE, and from last week's model."""

import os
import re
import shlex
from pathlib import Path

import numpy as np
import workload
from common import KGTRAIN, ONE_WORKER, data, dglke_files, dglke_train, main, peer, plain_recipe, report, run, train

STEPS = 2000


def _mrr(text: str) -> float:
    return float(re.findall(r"Test average MRR ?: (\S+)", text)[0])


def recipes() -> None:
    """DGL-KE's FB15k recipes, cut to 2,000 steps, run by both tools on FB15k-237 and ranked by kgtrain."""
    for model, penalty in (("ComplEx", 2e-6), ("TransE_l2", 1e-9)):
        flags = *workload.flags(model), "-rc", penalty, "--max_step", STEPS
        dglke_train(*flags, "--save_path", "theirs", cores=1)
        run([*KGTRAIN, "dglke", "train", *dglke_files(), *flags, "--save_path", "ours"])
        ranked = {
            tool: _mrr(run([*KGTRAIN, "dglke", "eval", *dglke_files(), "--model_path", f"{tool}/{model}_fb_0"]).out)
            for tool in ("theirs", "ours")
        }
        report(model, dglke=ranked["theirs"], kgtrain=ranked["ours"])


def export() -> None:
    """Exports of UMLS models, ranked by the real `dglke_eval`. Its filter leaks, so it may give a little less."""
    for model in ("complex", "rotate", "transe_l1"):
        train(
            "--data", data("umls"), f"model.name={model}", "model.reciprocal=false", "model.dim=64", "train.epochs=10"
        )
        note = run(["sh", "-c", '"$@" 2>&1', "-", *KGTRAIN, "export", "run", "--format", "dglke", "--out", model]).out
        command = [peer("DGLKE_ENV", "dglke_eval"), *shlex.split(re.findall(r"dglke_eval (.*)", note)[0])]
        ours = run([*KGTRAIN, "eval", "run", "--json"]).json["mrr"]
        report(model, kgtrain=ours, dglke_eval=_mrr(run(command, DGLBACKEND="pytorch").out))


def _write_two_weeks(percent: int = 5) -> None:
    """This week adds so many percent to FB15k-237: the triples of a fifth as many entities, and random others."""
    lines = np.array((data("fb15k-237") / "train.txt").read_text().splitlines())
    ends, generator = np.array([line.split("\t")[::2] for line in lines]), np.random.default_rng(0)
    names = np.unique(ends)
    is_new = np.isin(ends, generator.choice(names, len(names) * percent // 500, replace=False)).any(1)
    is_new[
        generator.choice(np.flatnonzero(~is_new), len(lines) * percent // (100 + percent) - is_new.sum(), replace=False)
    ] = True
    Path("before.tsv").write_text("\n".join(lines[~is_new]))
    Path("new.tsv").write_text("\n".join(lines[is_new]))


def update() -> None:
    """`kgtrain update` after FB15k-237 grows by 1%, against a fresh run on the grown graph. Neither has a config."""
    _write_two_weeks(1)
    held_out = [f"data.{split}={data('fb15k-237') / split}.txt" for split in ("valid", "test")]
    train("data.train=before.tsv", *held_out, *ONE_WORKER, "eval.final=false", out="old", cores=1)
    commands = {"fresh": ["train", "--data", data("fb15k-237")], "updated": ["update", "old", "new.tsv"]}
    for name, command in commands.items():
        before = os.times()
        finished = run([*KGTRAIN, *command, "--out", name, *ONE_WORKER, "--json"], cores=1)
        cpu_seconds, result = sum(os.times()[2:4]) - sum(before[2:4]), finished.json
        # An update's own metrics are those of a sample.
        test = run([*KGTRAIN, "eval", name, "--json"], cores=1).json if name == "updated" else result["test"]
        seconds = {"train_seconds": result["train_seconds"], "whole_command": finished.seconds, "its_cpu": cpu_seconds}
        report(name, mrr=test["mrr"], steps=result["steps"], **seconds)


def warm_start() -> None:
    """The same growth with the plain recipe, and `--init-from` on the whole new graph."""
    _write_two_weeks()
    train(*plain_recipe("before.tsv"), "data.split=false", *ONE_WORKER, out="old")
    for name, how in (("fresh", plain_recipe()), ("warm", ["--data", data("fb15k-237"), "--init-from", "old"])):
        result = train(*how, *ONE_WORKER).json
        report(
            name,
            steps=result["steps"],
            mrr=result["test"]["mrr"],
            valid=result["valid"]["mrr"],
            init=result.get("init"),
        )


if __name__ == "__main__":
    main(__doc__, recipes, export, update, warm_start)
