"""The manual's examples run as they are written, and its generated parts are current."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from support import ROOT

import kgtrain
from kgtrain.models import MODELS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_the_commands_run(cli, page):
    """kgtrain runs in this process, which saves its start. The shell gets the rest of a line."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("kgtrain") and not set(line) & set("|>"):
            assert cli(*shlex.split(line, comments=True)[1:]).out
        else:
            first, rest = re.fullmatch(r"(kgtrain[^|>]*)?(.*)", line).groups()
            printed = cli(*shlex.split(first)[1:]).out if first else ""
            subprocess.run(["bash", "-c", f"cat {rest}" if first else line], input=printed, text=True, check=True)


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


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [title.lower().replace(" ", "-") for title in titles], (page, anchor)


def test_the_slurm_script_gives_each_rank_cores_and_runs_one_agent_a_node():
    (script,) = (block for block in blocks(ROOT / "docs/parallel.md", "text") if "#SBATCH" in block)
    options = dict(re.findall(r"^#SBATCH --([\w-]+)=?(\S*)", script, re.MULTILINE))
    assert script.startswith("#!/bin/bash\n#SBATCH")
    assert int(options["cpus-per-task"]) >= int(options["gpus-per-node"]) > int(options["ntasks-per-node"]) == 1
    stand_ins = 'scontrol() { printf "a\\nb\\n"; }; srun() { echo "$@"; }; SLURM_NNODES=4 SLURM_CPUS_PER_TASK=32\n'
    command = subprocess.check_output(["bash", "-c", stand_ins + script], text=True)
    assert command.startswith(f"--cpus-per-task=32 torchrun --nnodes 4 --nproc-per-node {options['gpus-per-node']} ")
    assert "--rdzv-endpoint a:29400" in command


def test_the_reference_of_settings_is_current(cli):
    assert cli("settings").out == (ROOT / "docs/settings.md").read_text()


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda file: file.name)
def test_every_config_trains(file, small_data):
    config = kgtrain.load_config(file, ["train.steps=2", "model.dim=8", "parallel.devices=cpu"], small_data)
    assert kgtrain.train(config, Path("run"))["steps"] == 2
