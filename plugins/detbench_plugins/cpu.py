"""Find out which instruction sets this machine's CPU has."""

from functools import cache
from pathlib import Path


@cache
def cpu_flags() -> frozenset[str]:
    """Return the words that /proc/cpuinfo has for the first core, such as `avx2`.

    The set is empty on a system without that file.
    """
    cpuinfo = Path("/proc/cpuinfo")
    return frozenset(cpuinfo.read_text().partition("\n\n")[0].split() if cpuinfo.exists() else ())


def has_bf16() -> bool:
    """Return whether the CPU has bfloat16 instructions, on x86 or on Arm."""
    return not cpu_flags().isdisjoint({"avx512_bf16", "amx_bf16", "bf16"})
