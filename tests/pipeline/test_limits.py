"""Real processes under a cap on their memory."""

import gzip
import resource
from pathlib import Path

import pytest
from support import run, settings

# Each thread of a library has buffers of its own, so without this the need would depend on the machine.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def run_capped(megabytes, *arguments, status=0):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (megabytes * 10**6,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (120, 120))

    return run(*arguments, status=status, preexec_fn=cap, environment=ONE_THREAD)


def test_the_libraries_leave_room_for_a_run(small_data):
    """benchmarks/scale.py has a disk table that is twice the cap."""
    arguments = "train", "--data", small_data, *settings("parallel.table=disk"), "--json"
    assert run_capped(950, *arguments).json["test"]["queries"] == 120


@pytest.mark.parametrize(("flag", "words"), [("--data", "line is longer than the limit"), ("--config", "the limit")])
def test_an_endless_file_is_refused_before_it_is_held(flag, words):
    if flag == "--data":
        Path("endless").write_bytes(gzip.compress(b"x" * 2**24) * 1000)
    else:
        with Path("endless").open("wb") as stream:
            stream.truncate(2**34)
    assert words in run_capped(950, "train", flag, "endless", "parallel.devices=cpu", status=2).err
