"""The manual's examples run as they are written, and its generated parts are current."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

import kgtrain
from kgtrain.models import MODELS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def check_result(words, finished):
    """An example must show the command at its best: no warning, and as many rows as it asks for."""
    assert "warning:" not in finished.err
    if "--out" in words and "--dry-run" not in words:
        assert Path(words[words.index("--out") + 1]).exists()
    if words[0] in ("predict", "similar") and "--json" not in words:
        top = int(words[words.index("--top") + 1]) if "--top" in words else 10
        assert len(finished.out.splitlines()) == 1 + top
    if words[0] in ("train", "update", "eval", "ensemble") and "--dry-run" not in words:
        assert float(re.search(r"^test: MRR (\S+)", finished.out, re.MULTILINE)[1]) > 0.1  # Chance is 0.003.


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_the_commands_run(cli, page):
    """kgtrain runs in this process, which saves its start. The shell gets the rest of a line."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        command, rest = re.fullmatch(r"(?:kgtrain([^|>]*))?(.*)", line).groups()
        printed = ""
        if command:
            words = shlex.split(command, comments=True)
            check_result(words, finished := cli(*words))
            printed, rest = finished.out, rest and f"cat {rest}"
        subprocess.run(["bash", "-e", "-o", "pipefail", "-c", rest], input=printed, text=True, check=True)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page):
    built_in = set(MODELS)
    try:
        for block in blocks(page, "python"):
            assert "assert" in block
            exec(block, {"__name__": "__main__"})
    finally:
        for name in set(MODELS) - built_in:
            del MODELS[name]


def test_the_nightly_script_serves_only_what_passes_the_gate(cli):
    page = ROOT / "docs/production.md"
    *making, training = blocks(page, "sh")[0].splitlines()
    subprocess.run(["bash", "-e", "-c", "\n".join(making)], check=True)
    cli(*training.split()[1:])
    (script,) = blocks(page, "bash")
    Path("bin").mkdir()
    for name, text in (("nightly.sh", script), ("kgtrain", f'#!/bin/sh\nexec {sys.executable} -m kgtrain "$@"\n')):
        Path("bin", name).write_text(text)
        Path("bin", name).chmod(0o755)
    for link in ("latest", "live"):
        Path(link).symlink_to("monday")
    Path("users.txt").write_text("u1\nu7\nu9\n")
    events = Path("all.csv").read_text().splitlines()

    def night(name, rows, erased, *settings):
        """Its exit status, and then where the links lead."""
        Path(name).mkdir()
        Path(name, "events.csv").write_text("\n".join(["user,item,day", *rows]))
        Path(name, "erased.txt").write_text(erased)
        path = f"{Path('bin').absolute()}:{os.environ['PATH']}"
        status = subprocess.run(["nightly.sh", name, *settings], env=os.environ | {"PATH": path}).returncode
        return status, Path("latest").resolve().name, Path("live").resolve().name

    assert night("tue", events[3000:3150], "u7\n") == (0, "tue", "tue")
    lists = Path("lists.tsv").read_text()
    assert [line.split("\t")[0] for line in lists.splitlines()[1:]] == ["u1"] * 20 + ["u9"] * 20
    assert night("wed", ["u1,i1,soon"], "") == (2, "tue", "tue")
    assert night("thu", events[3150:], "", "--afresh", "train.steps=1") == (3, "thu", "tue")
    assert Path("lists.tsv").read_text() == lists


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [title.lower().replace(" ", "-") for title in titles], (page, anchor)


def test_torchrun_and_kgtrain_accept_what_the_slurm_script_passes_them(cli, small_data):
    from torch.distributed.run import config_from_args, get_args_parser

    (script,) = (block for block in blocks(ROOT / "docs/parallel.md", "text") if "#SBATCH" in block)
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=?(\S*)", script, re.MULTILINE))
    slurm = f"SLURM_NNODES={asked['nodes']} SLURM_CPUS_PER_TASK=32 SLURM_JOB_ID=7 SLURM_JOB_NODELIST=ab"
    stand_ins = f'scontrol() {{ printf "a\\nb\\n"; }}; srun() {{ shift 2; echo "$@"; }}; {slurm}\n'
    words = subprocess.check_output(["bash", "-eu", "-c", stand_ins + script], text=True).split()
    launch, _, arguments = config_from_args(get_args_parser().parse_args(words))
    assert (launch.min_nodes, launch.nproc_per_node) == (int(asked["nodes"]), int(asked["gpus-per-node"]))
    assert (launch.rdzv_endpoint, launch.run_id, asked["ntasks-per-node"]) == ("a:29400", "7", "1")
    Path("run.yaml").write_text(f"data: {{path: {small_data}}}\nnegatives: {{count: 8}}\n")
    ranks = launch.min_nodes * launch.nproc_per_node
    of_kgtrain = [word.replace("/shared/", "") for word in arguments[arguments.index("kgtrain") + 1 :]]
    assert f"by {ranks} ranks" in cli(*of_kgtrain, f"parallel.ranks={ranks}", "--dry-run").err


def test_the_reference_of_settings_is_current(cli):
    assert cli("settings").out == (ROOT / "docs/settings.md").read_text()


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda file: file.name)
def test_every_config_trains(file, small_data):
    config = kgtrain.load_config(file, ["train.steps=2", "model.dim=8", "parallel.devices=cpu"], small_data)
    assert kgtrain.train(config, Path("run"))["steps"] == 2
