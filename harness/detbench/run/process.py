"""Start a worker in a fresh process, watch it without polling, and leave nothing behind."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import msgspec

from detbench.core.errors import DetbenchError
from detbench.run.records import Job, Message

THREAD_SWITCHES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
LOADING_PATIENCE = 6  # times the timeout: exports, compilers and calibration are slow
LOG = "worker.log"
_PYTHON = [sys.executable, "-P"]  # -P: a file in the working folder must not shadow a module
_PROBE = """
import json, sys
from detbench.plugin.registry import Registry
specs = [s for s in Registry(sys.argv[1:]).runtimes.values() if s.devices and not s.missing()]
print(json.dumps({name: model for spec in specs for name, model in spec.devices().items()}))
"""


@cache
def accelerators(*plugins: str) -> Mapping[str, str]:
    """Devices by name. Asked in another process, since asking imports a framework."""
    probe = subprocess.run([*_PYTHON, "-c", _PROBE, *plugins], capture_output=True, check=False)
    if probe.returncode:
        cause = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DetbenchError(f"Cannot look for accelerators: {cause}")
    found = msgspec.json.decode(probe.stdout.splitlines()[-1], type=dict[str, str])
    return found | {name.removesuffix(":0"): model for name, model in found.items()}


def run_job(job: Job, on_progress: Callable[[Message], None]) -> Message:
    """Run a job to its end, and return the worker's last word or the reason for its silence."""
    if job.cell.device != "cpu":
        job.gpu = accelerators(*job.config.plugin).get(job.cell.device, "")
        if not job.gpu:
            return Message("failed", f"This machine has no device {job.cell.device}")
    ending = _run_once(job, on_progress)
    if ending.kind == "restart":
        ending = _run_once(job, on_progress)
    if ending.kind == "restart":
        return Message("failed", "The runtime exported again instead of using its cache")
    return ending


def _run_once(job: Job, on_progress: Callable[[Message], None]) -> Message:
    log = Path(job.folder) / LOG
    log.parent.mkdir(parents=True, exist_ok=True)
    switches = dict.fromkeys(THREAD_SWITCHES, str(job.cell.threads)) | {"NVIDIA_TF32_OVERRIDE": "0"}
    with open(log, "ab") as stderr:
        worker = subprocess.Popen(
            [*_PYTHON, "-m", "detbench.run.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=os.environ | switches,
            start_new_session=True,
        )
    assert worker.stdin
    assert worker.stdout
    hung = threading.Event()

    def kill() -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL) if hasattr(os, "killpg") else worker.kill()

    def watch(seconds: float) -> threading.Timer:
        timer = threading.Timer(seconds, lambda: (hung.set(), kill()))  # type: ignore[func-returns-value]
        timer.start()
        return timer

    # A child of a crashed worker could hold the pipe open for ever.
    reaper = threading.Thread(target=lambda: (worker.wait(), kill()))  # type: ignore[func-returns-value]
    reaper.start()
    patience = job.config.timeout * LOADING_PATIENCE
    watchdog = watch(patience)
    try:
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.write(msgspec.json.encode(job) + b"\n")
            worker.stdin.flush()
            for line in worker.stdout:
                watchdog.cancel()
                message = msgspec.json.decode(line, type=Message)
                if message.kind != "progress":
                    return message
                on_progress(message)
                watchdog = watch(patience := job.config.timeout)
                worker.stdin.write(b"\n")
                worker.stdin.flush()
        reaper.join()
    finally:
        watchdog.cancel()
        kill()
        reaper.join()
        worker.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.close()
        if not log.stat().st_size:
            log.unlink()
    if hung.is_set():
        return Message("failed", f"Hung: no progress in {patience:g} s (see --timeout)")
    return Message("failed", _cause_of_death(worker.returncode))


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"The worker ended early with exit code {code}"
    if code == -signal.SIGKILL:
        return "The worker was killed, most likely for running out of memory"
    return f"The worker crashed: {signal.strsignal(-code)}"
