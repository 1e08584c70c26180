"""Decorators that compile Python loops with numba, always with the same options."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile a function on first use, and cache it on disk. It releases the GIL while it runs.

    fastmath stays off, because results must match the reference implementations to the last bit.
    """
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: Function) -> Function:
    """Compile a helper into each kernel that calls it, so that the kernel's loops can vectorise."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))
