"""Describe this machine, set it up for timing, and measure how busy it is."""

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

_TRIM_THRESHOLD = -1  # M_TRIM_THRESHOLD in glibc's malloc.h
_MMAP_MAX = -4  # M_MMAP_MAX in glibc's malloc.h
_CGROUP_STATS = Path("/sys/fs/cgroup/cpu.stat")
_THERMAL_MS = Path("/sys/devices/system/cpu/cpu0/thermal_throttle/package_throttle_total_time_ms")
# The shortest time over which load is judged.
# Set by judgement: the system counts processor time in ticks of 10 ms.
LOAD_WINDOW_S = 0.25


class Machine(msgspec.Struct, frozen=True):
    """The hardware and system that a measurement ran on. `cores` counts usable logical cores."""

    cpu: str
    cores: int
    memory_gb: int
    system: str

    @property
    def name(self) -> str:
        return f"{self.cpu}, {self.cores} cores"


def this_machine() -> Machine:
    """Describe this machine, with trademark signs and filler words removed from the CPU's name."""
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
    """Return one thread for each physical core that this process may use."""
    return min(psutil.cpu_count(logical=False) or usable_cores(), usable_cores())


def keep_freed_memory() -> str:
    """Make glibc keep freed memory. Returning it to the system costs page faults on every call.

    Every process that detbench times does this. Call it once in yours to get the same latency.

    Returns:
        The allocator's state, as the `allocator` column of the results shows it.

    Example:
        >>> detbench.keep_freed_memory()
        'glibc, freed memory kept'
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_MMAP_MAX, 0) and mallopt(_TRIM_THRESHOLD, 2**31 - 1):
            return "glibc, freed memory kept"
    return "system default"


def peak_memory_mb() -> float:
    """Return the most resident memory that this process has held, in MiB."""
    if sys.platform == "linux":  # getrusage would count the parent's peak too
        # Some sandboxes keep no peak. A worker keeps freed memory, so what it has now is close.
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(peak[1]) / 1024 if peak else psutil.Process().memory_info().rss / 2**20
    if sys.platform == "win32":
        return float(psutil.Process().memory_info().peak_wset / 2**20)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class Load(msgspec.Struct):
    """Running totals of time. The difference of two shows what disturbed a timing between them."""

    seconds: float = 0.0
    """Wall-clock time."""
    others_s: float = 0.0
    """Processor time that went to other processes, or to other virtual machines."""
    throttled_s: float = 0.0
    """Time for which a container's CPU quota or overheating held the processor back."""

    @classmethod
    def now(cls) -> "Load":
        """Read the totals from the operating system."""
        times = psutil.cpu_times()
        busy = sum(getattr(times, kind, 0) for kind in ("user", "nice", "system", "steal"))
        throttled_s = 0.0
        if _CGROUP_STATS.exists():
            quota_us = re.search(r"throttled_usec (\d+)", _CGROUP_STATS.read_text())
            throttled_s += int(quota_us[1]) / 1e6 if quota_us else 0
        if _THERMAL_MS.exists():
            throttled_s += int(_THERMAL_MS.read_text()) / 1e3
        return cls(time.monotonic(), busy - time.process_time(), throttled_s)

    def since(self, start: "Load") -> "Load":
        """Return how much each total has grown since `start`."""
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(start), strict=True)
        return Load(*(now - then for now, then in pairs))
