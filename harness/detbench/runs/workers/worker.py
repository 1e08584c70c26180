"""A worker process: take one job from the parent, and answer until it is done."""

import os
import subprocess
import sys
import traceback

from detbench.core.errors import DetbenchError, Unsupported, summary_of
from detbench.core.files import DISK_FULL
from detbench.runs.workers.bench import Bench
from detbench.runs.workers.messages import Ended, Job, Message, receive, send

# A process of its own, because no thread can run while native code holds the interpreter.
_GUARD = "import os, signal; os.read(0, 1); os.killpg(0, signal.SIGKILL)"


class Parent:
    """The pipes to the parent. Whatever a plugin prints goes to the log instead."""

    def __init__(self) -> None:
        self._outgoing, self._incoming = os.fdopen(os.dup(1), "wb"), os.fdopen(os.dup(0), "rb")
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for lifeline in sys.argv[1:]:  # it closes when the parent dies
            guard = [sys.executable, "-I", "-S", "-c", _GUARD]
            self._guard = subprocess.Popen(guard, stdin=int(lifeline))
        del sys.argv[1:]  # some models parse arguments while they are imported
        self.job: Job = receive(self._incoming, Job) or os._exit(1)

    def tell(self, message: Message) -> None:
        """Send a message, and wait until the parent has dealt with it."""
        sys.stdout.flush()
        send(self._outgoing, message)
        if not receive(self._incoming, bool):
            os._exit(1)


def work(parent: Parent) -> Ended:
    try:
        bench = Bench(parent.job, parent.tell)
        has_compiled = (bench.has_compiled or bench.compiles) and not parent.job.is_restarted
        if parent.job.is_timed and (bench.has_exported or has_compiled):
            if bench.compiles:
                bench.rehearse()
            return Ended("restart")  # that work's time and memory are not the detector's
        bench.run()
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
    parent.tell(work(parent))
