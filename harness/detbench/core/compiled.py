"""One way to compile a kernel."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use and cache on disk. No fastmath: results must match to the last bit."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: Function) -> Function:
    """A helper that is pasted into the kernels that call it, so that their loops vectorise."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))
