"""Query NVIDIA GPUs through the CUDA driver and NVML, without any deep learning framework."""

import ctypes
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

# Set by judgement: the buffer for a device's name or PCI bus id.
TEXT_BYTES = 128
# Set by judgement: a process that uses more of the GPU than this counts as working.
BUSY_PERCENT = 5
# Slowdowns from heat or the power supply. The power cap is left out, because many GPUs sit at that
# cap whenever they work.
THROTTLE_REASONS = (
    pynvml.nvmlClocksEventReasonHwSlowdown | pynvml.nvmlClocksEventReasonSwThermalSlowdown
)


def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _query_cuda_devices(function_name: str) -> dict[str, str]:
    """Call a CUDA driver function that returns text, and return its result for each `cuda:N`.

    NVML cannot be used for this, because CUDA numbers its devices in another order and may hide
    some. The result is empty if there is no working driver.
    """
    try:
        driver = _driver()
    except OSError:
        return {}
    count = ctypes.c_int()
    texts = {}
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)):
        return {}
    for index in range(count.value):
        text = ctypes.create_string_buffer(TEXT_BYTES)
        getattr(driver, function_name)(text, TEXT_BYTES, index)
        texts[f"cuda:{index}"] = text.value.decode()
    return texts


def cuda_devices() -> dict[str, str]:
    """Return the name of each GPU that CUDA offers this process. No framework is needed.

    Example:
        >>> detbench.cuda_devices()
        {'cuda:0': 'NVIDIA L4'}
    """
    return _query_cuda_devices("cuDeviceGetName")


def installed_gpu() -> str:
    """Describe the first GPU and its driver, even if no runtime can use it.

    The text is empty if there is no GPU, or if `CUDA_VISIBLE_DEVICES` hides them all.
    """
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
    """Watches one device's memory use and load. Create it before the detector is loaded.

    On a CPU, or where NVML cannot answer, the memory is NaN and there are no flags.
    """

    def __init__(self, device: str) -> None:
        self._handle = None
        self._since = time.time()
        name = "cuda:0" if device == "cuda" else device
        if device != "cpu" and (bus := _query_cuda_devices("cuDeviceGetPCIBusId").get(name)):
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(bus)
        self._used_bytes_before = self._used_bytes()

    def _query(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call an NVML function on the device, or return `None` if that is not possible."""
        try:
            return None if self._handle is None else function(self._handle, *arguments)
        except pynvml.NVMLError:
            return None

    def _used_bytes(self) -> float:
        memory = self._query(pynvml.nvmlDeviceGetMemoryInfo)
        return float(memory.used) if memory else math.nan

    def memory_mb(self) -> float:
        """Return the GPU memory that this process uses, in MiB.

        In a container NVML reports other process ids, so the result there is the rise in the whole
        device's use since the monitor was created.
        """
        processes = self._query(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()
        own = [process.usedGpuMemory for process in processes if process.pid == os.getpid()]
        used = float(own[0]) if own and own[0] else self._used_bytes() - self._used_bytes_before
        return used / 2**20 if used > 0 else math.nan

    def flags(self) -> list[str]:
        """Return the warnings that apply to timings on this GPU.

        `busy` means that more than one process has used it since the last call, and `throttled`
        that its clock is being slowed now.
        """
        since = self._since
        self._since = time.time()
        samples = self._query(pynvml.nvmlDeviceGetProcessUtilization, int(since * 1e6)) or ()
        working_pids = {sample.pid for sample in samples if sample.smUtil > BUSY_PERCENT}
        reasons = self._query(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        conditions = {"busy": len(working_pids) > 1, "throttled": reasons & THROTTLE_REASONS}
        return [flag for flag, holds in conditions.items() if holds]
