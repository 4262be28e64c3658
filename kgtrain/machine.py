"""What this process may use: cores and memory, with a container's limits taken into account."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# In v2 and in v1: the files with the limit and the use, and the prefix of the totals in memory.stat.
_MEMORY_FILES = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_own_cores: int | None = None


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's folders in cgroup v2 and v1, and those above them. Any may hold the tightest limit."""
    paths = {"": "", controller: ""}
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()):
            paths |= {name: path.lstrip("/") for name in controllers.split(",") if name in paths}
    for name, path in paths.items():
        folder = root / name / path
        yield from (each for each in (folder, *folder.parents) if each.is_relative_to(root / name))


def limit_cores(count: int) -> None:
    """For a process that shares the machine with others like it."""
    global _own_cores
    _own_cores = count


def usable_cores(cgroups: Path = CGROUPS) -> int:
    """The least of the affinity mask and the CPU quota, which `os.cpu_count` both ignores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _own_cores or cores, *_core_quotas(cgroups))


@cache  # A loaded model asks at every query.
def _core_quotas(cgroups: Path) -> list[int]:
    quotas = (
        _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        for folder in _cgroup_folders(cgroups, "cpu")
    )
    return [max(1, int(quota[0]) // int(quota[1])) for quota in quotas if len(quota) == 2 and quota[0].isdigit()]


def usable_memory(cgroups: Path = CGROUPS) -> int:
    """Bytes that can still be filled without swapping or being killed."""
    meminfo = _words(Path("/proc/meminfo"))
    if "MemAvailable:" in meminfo:
        available = int(meminfo[meminfo.index("MemAvailable:") + 1]) * 1024
    else:
        available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for folder in _cgroup_folders(cgroups, "memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            if (limit := _words(folder / limit_file)) and limit[0].isdigit():
                words = _words(folder / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=False))
                # Cached files count as use, but give way when memory is needed.
                cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                used = max(0, sum(map(int, _words(folder / use_file))) - cached)
                available = min(available, max(0, int(limit[0]) - used))
    return available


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
