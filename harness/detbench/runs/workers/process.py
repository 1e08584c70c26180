"""Run a job in a fresh worker process, kill the worker if it hangs, and leave no process behind.

Nothing here polls, since that would take CPU time from the calls that the worker is timing.
"""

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

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "NUMBA_NUM_THREADS",
)
# Loading gets this many times the timeout of a call, because exports, compilers and calibration are
# slow. Set by judgement.
LOADING_TIMEOUT_FACTOR = 6
_PYTHON = [sys.executable, "-P"]  # -P: a file in the working folder must not shadow a module


class Accelerators(msgspec.Struct):
    """The GPUs and other accelerators that the runtimes find on this machine."""

    models: dict[str, str]
    """The hardware's name for each device, such as `cuda:0`."""
    obstacles: list[str]
    """The reasons that runtimes gave for finding no accelerator."""
    unused: str
    """A GPU that is installed, if some runtime cannot use it."""


@cache
def accelerators(*plugins: str) -> Accelerators:
    """Look for accelerators. This runs in another process, since asking imports a framework."""
    command = [*_PYTHON, "-m", "detbench.runs.workers.probe", *plugins]
    probe = subprocess.run(command, capture_output=True, check=False)
    if probe.returncode:
        cause = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DetbenchError(f"Cannot look for accelerators: {cause}")
    return msgspec.json.decode(probe.stdout.splitlines()[-1], type=Accelerators)


def run_job(job: Job, deliver: Callable[[Message], None]) -> Ended:
    """Run a job, and return the worker's final status or the reason why it sent none.

    The worker waits while `deliver` handles a message, so nothing competes with a timed call. A
    worker that had to export or compile is restarted once, so that it is timed in a clean process.
    """
    setting = job.setting
    if setting.device != "cpu":
        accelerator = accelerators(*setting.plugins).models.get(setting.device)
        if not accelerator:
            return Ended("failed", f"This machine has no device {setting.device}")
        job = replace(job, accelerator=accelerator)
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
    """Start one worker, and deliver its messages and printed output until it ends."""
    with tempfile.TemporaryFile("ab+", buffering=0) as log, _worker_process(job, log) as worker:
        assert worker.stdin
        assert worker.stdout
        log_position = 0

        def deliver_output() -> None:
            nonlocal log_position
            log.seek(log_position)  # safe: the worker shares this position, but it is waiting
            if output := log.read():
                log_position += len(output)
                deliver(Printed(redacted(output.decode(errors="replace"), job.setting.options)))

        timeout_s = job.timeout * LOADING_TIMEOUT_FACTOR
        with contextlib.suppress(BrokenPipeError):
            send(worker.stdin, job)
        while True:
            with _watchdog(worker, timeout_s) as timed_out:
                message = receive(worker.stdout, Message)
                if message is None:
                    worker.wait()
            deliver_output()
            if message is None and timed_out.is_set():
                return Ended("failed", f"Hung: no progress in {timeout_s:g} s (see --timeout)")
            if message is None:
                return Ended("failed", _exit_reason(worker.returncode))
            _redact(message, job.setting.options)
            if isinstance(message, Ended):
                return message
            deliver(message)
            if isinstance(message, Progress) and not message.may_compile:
                timeout_s = job.timeout
            with contextlib.suppress(BrokenPipeError):
                send(worker.stdin, True)


@contextlib.contextmanager
def _worker_process(job: Job, log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    """Start a worker in its own process group, and kill the whole group afterwards."""
    thread_limits = dict.fromkeys(THREAD_VARIABLES, str(job.setting.threads))
    # Nothing is ever written to this pipe. It closes when this process dies, however that happens.
    lifeline, held_end = os.pipe()
    passed = [lifeline] if os.name == "posix" else []
    try:
        worker = subprocess.Popen(
            [*_PYTHON, "-m", "detbench.runs.workers.worker", *map(str, passed)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | thread_limits,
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


@contextlib.contextmanager
def _watchdog(worker: subprocess.Popen[bytes], seconds: float) -> Iterator[threading.Event]:
    """Kill the worker if the block takes too long. The yielded event is set if that happens."""
    timed_out = threading.Event()

    def fire() -> None:
        timed_out.set()
        _kill(worker)

    timer = threading.Timer(seconds, fire)
    timer.start()
    try:
        yield timed_out
    finally:
        timer.cancel()


def _kill(worker: subprocess.Popen[bytes]) -> None:
    """Kill a worker's process group or, where there are no groups, the worker alone."""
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


def _exit_reason(code: int) -> str:
    """Explain the exit code of a worker that sent no final status. A negative code is a signal."""
    if code >= 0:
        return f"The worker ended early with exit code {code}"
    if code == -signal.SIGKILL:
        return "The worker was killed, most likely for running out of memory"
    return f"The worker crashed: {signal.strsignal(-code)}"
