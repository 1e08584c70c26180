"""A made-up driver, with two GPUs that CUDA numbers the other way round from NVML."""

import math
import os
from pathlib import Path
from types import SimpleNamespace as Record

import pynvml
import pytest

import detbench
from detbench.core import gpus, machine
from detbench.runs.workers import executor, process
from detbench.runs.workers.probe import probe
from detbench_plugins.lazy import lazy

MB = 2**20


class Driver:
    def cuInit(self, flags):
        return 0

    def cuDeviceGetCount(self, count):
        count[0] = 2

    def cuDeviceGetName(self, text, room, index):
        text.value = [b"Big", b"Small"][index]

    def cuDeviceGetPCIBusId(self, text, room, index):
        text.value = [b"0000:02:00.0", b"0000:01:00.0"][index]


@pytest.fixture
def big(monkeypatch):
    card = Record(name="Big", used=900 * MB, processes=[], samples=[], reasons=0)

    def samples(handle, since):
        if not handle.samples:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return handle.samples

    for name, answer in {
        "Init": lambda: None,
        "SystemGetDriverVersion": lambda: "550.54",
        "SystemGetCudaDriverVersion": lambda: 12040,
        "DeviceGetHandleByIndex": lambda index: card,
        "DeviceGetHandleByPciBusId": {"0000:02:00.0": card}.__getitem__,
        "DeviceGetName": lambda handle: handle.name,
        "DeviceGetMemoryInfo": lambda handle: Record(used=handle.used),
        "DeviceGetComputeRunningProcesses": lambda handle: handle.processes,
        "DeviceGetProcessUtilization": samples,
        "DeviceGetCurrentClocksEventReasons": lambda handle: handle.reasons,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.setattr(gpus, "_driver", Driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return card


def test_memory_is_the_processs_own_or_in_a_container_the_rise(big):
    assert detbench.cuda_devices() == {"cuda:0": "Big", "cuda:1": "Small"}
    monitor = gpus.GpuMonitor("cuda")
    big.used, big.processes = 1400 * MB, [Record(pid=-1, usedGpuMemory=1400 * MB)]
    assert monitor.memory_mb() == 500
    big.processes.append(Record(pid=os.getpid(), usedGpuMemory=450 * MB))
    assert monitor.memory_mb() == 450
    assert math.isnan(gpus.GpuMonitor("cpu").memory_mb())


def test_another_process_at_work_or_heat_is_flagged(big):
    monitor, big.reasons = gpus.GpuMonitor("cuda:0"), pynvml.nvmlClocksEventReasonSwPowerCap
    assert monitor.flags() == []
    big.samples = [Record(pid=1, smUtil=90), Record(pid=1, smUtil=80), Record(pid=2, smUtil=0)]
    assert monitor.flags() == []
    big.samples.append(Record(pid=2, smUtil=40))
    big.reasons |= pynvml.nvmlClocksEventReasonSwThermalSlowdown
    assert monitor.flags() == ["busy", "throttled"]


def test_a_gpu_that_torch_cannot_use_is_named_with_the_reason(big, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Go")

    monkeypatch.setattr("torch.cuda.init", init)
    monkeypatch.setattr(executor, "accelerators", lambda: process.Accelerators(**probe([])))
    local = executor.Local((said := []).append)
    local.devices_to_survey([])
    local.devices_to_survey([])
    [line] = said
    assert "has Big (driver 550.54, for CUDA 12.4), but torch" in line
    assert line.endswith("is too old (found version 12040).")
    with pytest.raises(detbench.DetbenchError, match="too old"):
        detbench.load_detector("yolo-grid", "untrained", device="cuda")


def test_memory_in_a_sandbox_that_keeps_no_peak(monkeypatch):
    monkeypatch.setattr(Path, "read_text", lambda path: "Name:\tpython\nVmRSS:\t1 kB\n")
    assert 10 < machine.peak_memory_mb() < 1e5


def test_opencv_without_libgl_names_the_command_that_mends_it(monkeypatch):
    def import_module(name):
        raise ImportError("libGL.so.1: cannot open shared object file: No such file or directory")

    load = lazy("detectors.ultralytics:load")
    monkeypatch.setattr("detbench_plugins.lazy.importlib", Record(import_module=import_module))
    with pytest.raises(detbench.Unsupported, match=r"needs libGL.so.1. Run: pip .*-headless"):
        load()
