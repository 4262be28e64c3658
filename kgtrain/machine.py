"""What this process may use: cores and memory, with a container's limits taken into account."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

CGROUPS = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """This process's cgroup v2 folder and those above it: any of them may hold the tightest limit."""
    own = next((line[4:] for line in _words(Path("/proc/self/cgroup")) if line.startswith("0::/")), "")
    folder = root / own
    yield folder
    yield from (parent for parent in folder.parents if parent.is_relative_to(root))


def usable_cores(cgroups: Path = CGROUPS) -> int:
    """The least of the affinity mask and the CPU quota, which `os.cpu_count` both ignores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_words(folder / "cpu.max") for folder in _cgroup_folders(cgroups)]
    quotas.append(_words(cgroups / "cpu/cpu.cfs_quota_us") + _words(cgroups / "cpu/cpu.cfs_period_us"))
    for quota in quotas:
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, max(1, int(quota[0]) // int(quota[1])))
    return cores


def usable_memory(cgroups: Path = CGROUPS) -> int:
    """Bytes that can be filled without swapping or being killed."""
    meminfo = _words(Path("/proc/meminfo"))
    if "MemAvailable:" in meminfo:
        available = int(meminfo[meminfo.index("MemAvailable:") + 1]) * 1024
    else:
        available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [_words(folder / "memory.max") for folder in _cgroup_folders(cgroups)]
    limits.append(_words(cgroups / "memory/memory.limit_in_bytes"))
    return min([available, *(int(limit[0]) for limit in limits if limit and limit[0].isdigit())])


class Launch(NamedTuple):
    """This process's place among those that torchrun started."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1


def launch() -> Launch:
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    if not all(name in os.environ for name in (*names[:2], "MASTER_ADDR")):
        return Launch()
    return Launch(*(int(os.environ.get(name, default)) for name, default in zip(names, Launch(), strict=True)))
