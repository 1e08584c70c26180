"""What the processor can compute."""

from functools import cache
from pathlib import Path


@cache
def cpu_flags() -> frozenset[str]:
    """What the processor says that it has. Empty where the system does not say."""
    about = Path("/proc/cpuinfo")
    return frozenset(about.read_text().partition("\n\n")[0].split() if about.exists() else ())


def has_bf16() -> bool:
    return not cpu_flags().isdisjoint({"avx512_bf16", "amx_bf16", "bf16"})
