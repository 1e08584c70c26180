"""Spread work over the cores that this process may use."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The logical cores that this process may run on, or fewer under a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([cores or 1, *_cpu_quotas(CGROUPS, MEMBERSHIP)])))


@cache
def _cpu_quotas(root: Path, membership: Path) -> list[float]:
    """In cores, of this process's control group and those above it, in either version."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    quotas = []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        top = root / "cpu" if controllers else root
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for place in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # no such group here, or no limit
                folder = top / place.relative_to("/")
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                quotas.append(int(quota) / int(period))
    return [quota for quota in quotas if quota > 0]


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map over plain threads, which, unlike numba's pool, are safe beside torch and after fork."""
    if len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(min(len(items), usable_cores())) as pool:
        return list(pool.map(work, items))


def in_blocks(work: Callable[[Item], Result], items: Sequence[Item], size: int) -> list[Result]:
    """`in_threads` for many small items, which threads take `size` at a time."""
    blocks = [items[start : start + size] for start in range(0, len(items), size)]
    done = in_threads(lambda block: [work(item) for item in block], blocks)
    return [result for block in done for result in block]
