"""The interface for running jobs, and its implementation on this machine.

A job is the work of one worker process. `cluster.py` implements the same interface on a cluster.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache, partial
from typing import Protocol

from detbench.core.errors import DetbenchError
from detbench.models.secrets import secrets_in
from detbench.models.setting import Setting
from detbench.runs.workers.messages import Ended, Job, Message
from detbench.runs.workers.process import accelerators, run_job

Receiver = Callable[[Job, Message], None]
"""A callback that takes each message of a job. If it raises `DetbenchError`, that job fails."""


class Executor(Protocol):
    """A place where jobs run."""

    def devices_to_survey(self, plugins: Sequence[str]) -> Container[str]:
        """Return the accelerators that `--survey` may add."""

    def check(self, settings: Sequence[Setting]) -> None:
        """Raise if one of these settings cannot run here, such as on a missing device."""

    def execute(self, jobs: Sequence[Job], receive: Receiver) -> Iterator[tuple[Job, Ended]]:
        """Run jobs, and yield each as it ends, but never while a call is being timed."""

    def close(self) -> None: ...


class Local:
    """Runs jobs on this machine, one at a time."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log_once = cache(log)

    def devices_to_survey(self, plugins: Sequence[str]) -> Container[str]:
        """Return this machine's accelerators, and log why an installed GPU cannot be used."""
        if (found := accelerators(*plugins)).unused:
            self._log_once(f"This machine has {found.unused}, but {'; '.join(found.obstacles)}")
        return found.models

    def check(self, settings: Sequence[Setting]) -> None:
        """Raise if a setting needs a secret or a device that this machine lacks."""
        for setting in settings:
            secrets_in(setting.options)  # raises if an option names a secret that is not set
            if setting.device == "cpu":
                continue
            found = accelerators(*setting.plugins)
            if setting.device not in found.models:
                names = ", ".join(["cpu", *found.models])
                why = "".join(f" {obstacle}" for obstacle in found.obstacles)
                raise DetbenchError(f"No device {setting.device!r}. Found: {names}.{why}")

    def execute(self, jobs: Sequence[Job], receive: Receiver) -> Iterator[tuple[Job, Ended]]:
        for job in jobs:
            yield job, run_job(job, partial(receive, job))

    def close(self) -> None:
        """Do nothing, since no process outlives its job."""
