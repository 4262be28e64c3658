import gc
import json
import logging
import os
import sys
from pathlib import Path

import pytest
import torch
from forked import fork_children
from support import Finished, planted_triples, write_splits

from kgtrain.cli import main
from kgtrain.console import log


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test works in a folder of its own, and can reach neither the user's cache nor a remote server."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KGTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KGTRAIN_MIRROR", (tmp_path / "no-mirror").as_uri())
    torch.set_num_threads(1)
    yield
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


def pytest_collection_finish():
    """The libraries' objects would otherwise be searched for garbage again and again."""
    fork_children()
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")


@pytest.fixture(scope="session")
def reference_data():
    """The folder with `datasets`, `dglke-checkpoints` and `input-cases`."""
    if not (path := os.environ.get("KGTRAIN_TEST_DATA")):
        pytest.skip("KGTRAIN_TEST_DATA does not name the folder of reference data")
    return Path(path)


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("small"), planted_triples())


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process, and check its exit status. `--json` output is parsed."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["kgtrain", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exited:
            main()
        out, err = capsys.readouterr()
        assert exited.value.code == status, err
        return Finished(status, out, err, json.loads(out) if "--json" in arguments and out else None)

    return run
