"""The entry point of a worker process, which takes one job from its parent and runs it."""

import os
import subprocess
import sys
import traceback

from detbench.core.errors import DetbenchError, Unsupported, summary_of
from detbench.core.files import DISK_FULL
from detbench.runs.workers.bench import Benchmark
from detbench.runs.workers.messages import Ended, Job, Message, receive, send

# This program kills the worker's process group once its input closes. It runs as a separate process
# because no Python thread can run while native code holds the interpreter.
_GUARD = "import os, signal; os.read(0, 1); os.killpg(0, signal.SIGKILL)"


class Parent:
    """The pipes to the parent process. Whatever a plugin prints goes to the log instead."""

    def __init__(self) -> None:
        self._outgoing = os.fdopen(os.dup(1), "wb")
        self._incoming = os.fdopen(os.dup(0), "rb")
        # From here on, standard output goes to the log and standard input is empty.
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for lifeline in sys.argv[1:]:  # the descriptor of a pipe that closes when the parent dies
            guard = [sys.executable, "-I", "-S", "-c", _GUARD]
            self._guard = subprocess.Popen(guard, stdin=int(lifeline))
        del sys.argv[1:]  # some models parse arguments while they are imported
        self.job: Job = receive(self._incoming, Job) or os._exit(1)

    def send_message(self, message: Message) -> None:
        """Send a message, and wait until the parent has dealt with it."""
        sys.stdout.flush()
        send(self._outgoing, message)
        if not receive(self._incoming, bool):
            os._exit(1)


def run_benchmark(parent: Parent) -> Ended:
    """Run the parent's job and return its final status, turning any error into a status."""
    try:
        benchmark = Benchmark(parent.job, parent.send_message)
        needs_compiling = benchmark.has_compiled or benchmark.compiles
        has_compiled = needs_compiling and not parent.job.is_restarted
        if parent.job.is_timed and (benchmark.has_exported or has_compiled):
            if benchmark.compiles:
                benchmark.compile_all_shapes()
            return Ended("restart")  # keeps that time and memory out of the figures
        benchmark.run()
    except Unsupported as error:
        return Ended("skipped", str(error), error.cause)
    except MemoryError:
        return Ended("failed", "Ran out of memory")
    except Exception as error:
        if getattr(error, "errno", None) in DISK_FULL:
            return Ended("disk full", summary_of(error))
        if not isinstance(error, DetbenchError):
            traceback.print_exc()
        return Ended("failed", summary_of(error))
    return Ended("done")


if __name__ == "__main__":
    parent = Parent()
    parent.send_message(run_benchmark(parent))
