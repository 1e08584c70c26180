"""Spread work over the cores that this process may use."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """The logical cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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
