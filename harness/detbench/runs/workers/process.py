"""Start a worker in a fresh process, watch it without polling, and leave nothing behind."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import IO

import msgspec
from msgspec.structs import replace

from detbench.core.errors import DetbenchError
from detbench.models.secrets import redacted
from detbench.runs.workers.messages import (
    Described,
    Ended,
    Job,
    Message,
    Printed,
    Progress,
    Refused,
    receive,
    send,
)

THREAD_SWITCHES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "NUMBA_NUM_THREADS",
)
LOADING_PATIENCE = 6  # times the timeout: exports, compilers and calibration are slow
_PYTHON = [sys.executable, "-P"]  # -P: a file in the working folder must not shadow a module


class Accelerators(msgspec.Struct):
    models: dict[str, str]
    """By device."""
    obstacles: list[str]
    """Why a runtime found none."""
    unused: str
    """A GPU that is installed, if some runtime cannot use it."""


@cache
def accelerators(*plugins: str) -> Accelerators:
    """Asked in another process, since asking imports a framework."""
    command = [*_PYTHON, "-m", "detbench.runs.workers.probe", *plugins]
    probe = subprocess.run(command, capture_output=True, check=False)
    if probe.returncode:
        cause = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DetbenchError(f"Cannot look for accelerators: {cause}")
    return msgspec.json.decode(probe.stdout.splitlines()[-1], type=Accelerators)


def run_job(job: Job, deliver: Callable[[Message], None]) -> Ended:
    """Run a job to its end, and return the worker's last word or the reason for its silence.

    The worker waits while `deliver` has a message, so nothing competes with a timed call.
    """
    setting = job.setting
    if setting.device != "cpu":
        job = replace(
            job, accelerator=accelerators(*setting.plugins).models.get(setting.device, "")
        )
        if not job.accelerator:
            return Ended("failed", f"This machine has no device {setting.device}")
    try:
        ending = _run_once(job, deliver)
        if ending.status == "restart":
            ending = _run_once(replace(job, is_restarted=True), deliver)
    except DetbenchError as error:
        return Ended("failed", str(error))
    if ending.status == "restart":
        return Ended("failed", "The runtime exported again instead of using its cache")
    return ending


def _run_once(job: Job, deliver: Callable[[Message], None]) -> Ended:
    with tempfile.TemporaryFile("ab+", buffering=0) as log, _started(job, log) as worker:
        assert worker.stdin
        assert worker.stdout
        printed = 0

        def deliver_output() -> None:
            nonlocal printed
            log.seek(printed)  # safe: the worker shares this position, but it is waiting
            if output := log.read():
                printed += len(output)
                deliver(Printed(redacted(output.decode(errors="replace"), job.setting.options)))

        patience = job.timeout * LOADING_PATIENCE
        with contextlib.suppress(BrokenPipeError):
            send(worker.stdin, job)
        while True:
            with _Watchdog(worker, patience) as watchdog:
                message = receive(worker.stdout, Message)
                if message is None:
                    worker.wait()
            deliver_output()
            if message is None and watchdog.has_fired:
                return Ended("failed", f"Hung: no progress in {patience:g} s (see --timeout)")
            if message is None:
                return Ended("failed", _cause_of_death(worker.returncode))
            _redact(message, job.setting.options)
            if isinstance(message, Ended):
                return message
            deliver(message)
            if isinstance(message, Progress) and not message.may_compile:
                patience = job.timeout
            with contextlib.suppress(BrokenPipeError):
                send(worker.stdin, True)


@contextlib.contextmanager
def _started(job: Job, log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    """A worker in its own process group, all of which is gone afterwards."""
    switches = dict.fromkeys(THREAD_SWITCHES, str(job.setting.threads))
    # Nothing is ever written to this pipe. It closes when this process dies, however that happens.
    lifeline, held_end = os.pipe()
    passed = [lifeline] if os.name == "posix" else []
    try:
        worker = subprocess.Popen(
            [*_PYTHON, "-m", "detbench.runs.workers.worker", *map(str, passed)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | switches,
            pass_fds=passed,
            start_new_session=True,
        )

        def reap() -> None:  # a child of a crashed worker could hold its pipe open for ever
            worker.wait()
            _kill(worker)

        reaper = threading.Thread(target=reap)
        reaper.start()
        with contextlib.suppress(BrokenPipeError), worker:
            try:
                yield worker
            finally:
                _kill(worker)
                reaper.join()
    finally:
        os.close(lifeline)
        os.close(held_end)


class _Watchdog:
    """Kills a worker that stays silent for too long."""

    def __init__(self, worker: subprocess.Popen[bytes], seconds: float) -> None:
        self._worker, self._timer = worker, threading.Timer(seconds, self._fire)
        self.has_fired = False

    def _fire(self) -> None:
        self.has_fired = True
        _kill(self._worker)

    def __enter__(self) -> "_Watchdog":
        self._timer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._timer.cancel()


def _kill(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(worker.pid, signal.SIGKILL)
        else:
            worker.kill()


def _redact(message: Message, options: Mapping[str, str]) -> None:
    """Take the secrets out of every text in a message that a plugin may have written."""
    match message:
        case Ended() | Refused():
            message.reason = redacted(message.reason, options)
        case Described(descriptions):
            for found in descriptions.values():
                found.notes = [redacted(note, options) for note in found.notes]
                found.execution = replace(
                    found.execution,
                    provider=redacted(found.execution.provider, options),
                    cannot_export=redacted(found.execution.cannot_export or "", options),
                )


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"The worker ended early with exit code {code}"
    if code == -signal.SIGKILL:
        return "The worker was killed, most likely for running out of memory"
    return f"The worker crashed: {signal.strsignal(-code)}"
