"""What machine a row ran on, how it is set up for timing, and how busy it was."""

import ctypes
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import psutil

from detbench.core.threads import usable_cores

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # glibc's numbers for mallopt
LOAD_WINDOW_S = 0.25  # chosen: the system counts processor time in ticks of 10 ms


class Machine(msgspec.Struct, frozen=True):
    cpu: str
    cores: int
    memory_gb: int
    system: str

    @property
    def name(self) -> str:
        return f"{self.cpu}, {self.cores} cores"


def this_machine() -> Machine:
    name = platform.processor() or platform.machine()
    if sys.platform == "darwin":
        name = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    elif sys.platform == "linux":
        fields = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M))
        name = fields.get("model name", name)
        if "model" in fields and not re.search(r"\d{3}", name):  # clouds hide the part number
            name += f" (family {fields.get('cpu family')} model {fields['model']})"
    name = " ".join(re.sub(r"\((R|TM)\)|Processor|CPU", "", name).split())
    memory_gb = round(psutil.virtual_memory().total / 2**30)
    return Machine(name, usable_cores(), memory_gb, f"{platform.system()} {platform.machine()}")


def default_threads() -> int:
    """One per physical core that this process may use."""
    return min(psutil.cpu_count(logical=False) or usable_cores(), usable_cores())


def keep_freed_memory() -> str:
    """Stop glibc from giving large blocks back, which costs page faults on every call.

    Every timed worker does this. Call it once in your own process to get the same latency.

    Returns:
        The allocator's state, as the `allocator` column words it.

    Example:
        >>> detbench.keep_freed_memory()
        'glibc, freed memory kept'
    """
    if platform.libc_ver()[0] != "glibc":
        return "system default"
    mallopt = ctypes.CDLL(None).mallopt
    kept = mallopt(_MMAP_MAX, 0) and mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    return "glibc, freed memory kept" if kept else "system default"


def peak_memory_mb() -> float:
    """The most resident memory that this process has held."""
    if sys.platform == "linux":  # getrusage would count the parent's peak too
        # Some sandboxes keep no peak. A worker keeps freed memory, so what it has now is close.
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(peak[1]) / 1024 if peak else psutil.Process().memory_info().rss / 2**20
    if sys.platform == "win32":
        return float(psutil.Process().memory_info().peak_wset / 2**20)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class Load(msgspec.Struct):
    """Running totals. The difference of two says what else happened between them."""

    seconds: float = 0.0
    others_s: float = 0.0
    """Processor time that went to other processes, or to other virtual machines."""
    throttled_s: float = 0.0

    @classmethod
    def now(cls) -> "Load":
        times = psutil.cpu_times()
        busy = sum(getattr(times, kind, 0) for kind in ("user", "nice", "system", "steal"))
        quota = Path("/sys/fs/cgroup/cpu.stat")
        held = re.search(r"throttled_usec (\d+)", quota.read_text()) if quota.exists() else None
        heat = Path("/sys/devices/system/cpu/cpu0/thermal_throttle/package_throttle_total_time_ms")
        throttled = (int(held[1]) / 1e6 if held else 0) + (
            int(heat.read_text()) / 1e3 if heat.exists() else 0
        )
        return cls(time.monotonic(), busy - time.process_time(), throttled)

    def since(self, start: "Load") -> "Load":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(start), strict=True)
        return Load(*(now - then for now, then in pairs))
