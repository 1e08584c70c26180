"""NVIDIA GPUs as their driver sees them, whichever runtime is using them."""

import ctypes
import math
import os
import time
from collections.abc import Callable
from typing import Any

import pynvml

TEXT_BYTES = 128
BUSY_PERCENT = 5
# By heat or the power supply. Not the power cap, at which many GPUs sit whenever they work.
SLOWED = pynvml.nvmlClocksEventReasonHwSlowdown | pynvml.nvmlClocksEventReasonSwThermalSlowdown


def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _of_each_device(question: str) -> dict[str, str]:
    """CUDA numbers its devices in another order than NVML, and may hide some."""
    try:
        driver = _driver()
    except OSError:
        return {}
    count, answers = ctypes.c_int(), {}
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)):
        return {}
    for index in range(count.value):
        getattr(driver, question)(
            text := ctypes.create_string_buffer(TEXT_BYTES), TEXT_BYTES, index
        )
        answers[f"cuda:{index}"] = text.value.decode()
    return answers


def cuda_devices() -> dict[str, str]:
    """The name of each GPU that CUDA offers this process. It needs no framework.

    Example:
        >>> detbench.cuda_devices()
        {'cuda:0': 'NVIDIA L4'}
    """
    return _of_each_device("cuDeviceGetName")


def installed_gpu() -> str:
    """A GPU and its driver, even if nothing can use it. Empty if there is none, or it is hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    try:
        pynvml.nvmlInit()
        name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
        major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
        return f"{name} (driver {pynvml.nvmlSystemGetDriverVersion()}, for CUDA {major}.{minor})"
    except pynvml.NVMLError:
        return ""


class GpuMonitor:
    """Watches a device from before a detector is loaded. What NVML cannot tell is left out."""

    def __init__(self, device: str) -> None:
        self._handle, self._since = None, time.time()
        name = "cuda:0" if device == "cuda" else device
        if device != "cpu" and (bus := _of_each_device("cuDeviceGetPCIBusId").get(name)):
            try:
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(bus)
            except pynvml.NVMLError:
                pass
        self._used_before = self._used()

    def _ask(self, question: Callable[..., Any], *more: Any) -> Any:
        try:
            return None if self._handle is None else question(self._handle, *more)
        except pynvml.NVMLError:
            return None

    def _used(self) -> float:
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        return float(memory.used) if memory else math.nan

    def memory_mb(self) -> float:
        """This process's. In a container NVML has other process ids, so there it is the rise."""
        processes = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()
        own = [process.usedGpuMemory for process in processes if process.pid == os.getpid()]
        used = float(own[0]) if own and own[0] else self._used() - self._used_before
        return used / 2**20 if used > 0 else math.nan

    def flags(self) -> list[str]:
        """Whether another process has used it since the last call, and whether it is slowed."""
        since, self._since = self._since, time.time()
        samples = self._ask(pynvml.nvmlDeviceGetProcessUtilization, int(since * 1e6)) or ()
        working = {sample.pid for sample in samples if sample.smUtil > BUSY_PERCENT}
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        earned = {"busy": len(working) > 1, "throttled": reasons & SLOWED}
        return [flag for flag, is_earned in earned.items() if is_earned]
