"""Count the cores that this process may use, and spread work over them with threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Return how many logical cores this process may use, within any container's CPU quota."""
    # Neither os nor psutil reads the quota. joblib's cpu_count does, but joblib is installed only
    # with optional packages, and every worker process would pay for importing it.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([cores or 1, *_cpu_quotas(CGROUPS, MEMBERSHIP)])))


@cache
def _cpu_quotas(root: Path, membership: Path) -> list[float]:
    """Return the CPU quotas, in cores, of this process's Linux control group and its ancestors.

    `root` is where the groups are mounted, and the file `membership` names this process's groups.
    """
    lines = membership.read_text().splitlines() if membership.exists() else []
    quotas = []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        # A line with no controllers is from cgroup v2. Version 1 has a line for each hierarchy.
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "cpu" if controllers else root
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for ancestor in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # no such group here, or no limit
                folder = mount / ancestor.relative_to("/")
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                quotas.append(int(quota) / int(period))
    return [quota for quota in quotas if quota > 0]


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `work(item)` for each item, in order, computed in a pool of threads.

    Unlike numba's pool, plain threads are safe beside torch and after a fork.
    """
    if len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(min(len(items), usable_cores())) as pool:
        return list(pool.map(work, items))


def in_blocks(work: Callable[[Item], Result], items: Sequence[Item], size: int) -> list[Result]:
    """Work like `in_threads` for many small items, giving a thread `size` items at a time."""
    blocks = [items[start : start + size] for start in range(0, len(items), size)]
    block_results = in_threads(lambda block: [work(item) for item in block], blocks)
    return [result for block in block_results for result in block]
