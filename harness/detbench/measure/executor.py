"""Where jobs run. This machine is one place; `cluster.py` has the other."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Protocol

from detbench.core.errors import DetbenchError
from detbench.measure.messages import Ended, Job, Message
from detbench.measure.process import accelerators, run_job
from detbench.plugin.setting import Setting, secrets_in

Receiver = Callable[[Job, Message], None]
"""Takes each message of a job. If it raises `DetbenchError`, that job fails."""


class Executor(Protocol):
    def devices_to_survey(self, plugins: Sequence[str]) -> Container[str]:
        """The accelerators that `--survey` may add."""

    def check(self, settings: Sequence[Setting]) -> None:
        """Refuse settings that nothing here could run."""

    def execute(self, jobs: Sequence[Job], receive: Receiver) -> Iterator[tuple[Job, Ended]]:
        """Run jobs, and yield each as it ends, but never while a call is being timed."""

    def close(self) -> None: ...


class Local:
    """Runs jobs on this machine, one at a time."""

    def devices_to_survey(self, plugins: Sequence[str]) -> Container[str]:
        return accelerators(*plugins)

    def check(self, settings: Sequence[Setting]) -> None:
        for setting in settings:
            secrets_in(setting.options)
            if setting.device != "cpu" and setting.device not in accelerators(*setting.plugins):
                found = ", ".join(["cpu", *accelerators(*setting.plugins)])
                raise DetbenchError(f"No device {setting.device!r}. Found: {found}.")

    def execute(self, jobs: Sequence[Job], receive: Receiver) -> Iterator[tuple[Job, Ended]]:
        for job in jobs:
            yield job, run_job(job, partial(receive, job))

    def close(self) -> None:
        """Nothing outlives a job."""
