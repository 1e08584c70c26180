"""Run jobs on a dask.distributed cluster.

A job's images come in chunks. The chunks are split into shards, and each shard runs in a fresh
process on one of the cluster's workers.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock
from msgspec.structs import replace

from detbench.core.errors import DetbenchError, summary_of
from detbench.models.setting import Setting
from detbench.runs.workers.executor import Receiver
from detbench.runs.workers.messages import Ended, Job, Message, Progress
from detbench.runs.workers.process import accelerators, run_job

# A lost worker costs at most this many chunks of work. Set by judgement.
MAX_SHARD_CHUNKS = 64
# Timed jobs with fewer chunks stay whole, and so on one machine. Set by judgement.
MIN_TIMED_SHARD_CHUNKS = 32
# The client waits this long for the scheduler. Set by judgement.
CONNECT_S = 15
# The client waits this long for a worker to join the scheduler. Set by judgement.
FIRST_WORKER_S = 300


class Cluster:
    """An `Executor` on a scheduler's workers. `address` may also be a scheduler's .json file."""

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise DetbenchError("--cluster needs dask: pip install '.[cluster]'") from None
        where = {"scheduler_file" if address.endswith(".json") else "address": address}
        try:
            self._client = distributed.Client(**where, timeout=CONNECT_S, set_as_default=False)
            self._client.wait_for_workers(1, timeout=FIRST_WORKER_S)
        except (OSError, ValueError, TypeError) as error:
            raise DetbenchError(
                f"No cluster with workers at {address}: {summary_of(error)}"
            ) from None

    def close(self) -> None:
        self._client.close()

    def devices_to_survey(self, plugins: Sequence[str]) -> Container[str]:
        return ()

    def check(self, settings: Sequence[Setting]) -> None:
        """Raise if no worker has a device that one of the settings needs."""
        for setting in {setting.device: setting for setting in settings}.values():
            self._workers_for(setting)

    def execute(self, jobs: Sequence[Job], receive: Receiver) -> Iterator[tuple[Job, Ended]]:
        """Submit every job's shards, and yield each job once all have ended or one has failed."""
        from distributed import as_completed

        shard_of: dict[Any, tuple[Job, Job]] = {}
        for job in jobs:
            workers = self._workers_for(job.setting)
            for shard in _shards(job, len(workers or self._client.nthreads())):
                encoded = msgspec.msgpack.encode(shard)
                future = self._client.submit(_run_shard, encoded, workers=workers, pure=False)
                shard_of[future] = job, shard
        shards_left = Counter(job.network_pass for job, _ in shard_of.values())
        images_done: Counter[int] = Counter()
        # Scoring must wait while jobs are being timed: a worker may share this machine.
        any_timed = any(job.is_timed for job in jobs)
        ended = []
        for future in as_completed(list(shard_of), loop=self._client.loop):
            job, shard = shard_of.pop(future)
            if not shards_left[job.network_pass]:
                continue
            ending = _deliver(future, partial(receive, job))
            shards_left[job.network_pass] -= 1
            images_done[job.network_pass] += shard.image_count
            receive(job, Progress(images_done[job.network_pass]))
            if ending.status != "done":
                shards_left[job.network_pass] = 0
                self._client.cancel([other for other in shard_of if shard_of[other][0] is job])
            if not shards_left[job.network_pass]:
                ended.append((job, ending))
            while ended and not any_timed:
                yield ended.pop()
        yield from ended

    def _workers_for(self, setting: Setting) -> list[str] | None:
        """Return the workers that have the setting's device, or `None` if any worker will do."""
        if setting.device == "cpu":
            return None
        devices = self._client.run(accelerators, *setting.plugins)
        workers = [worker for worker, found in devices.items() if setting.device in found.models]
        if not workers:
            raise DetbenchError(f"No worker of the cluster has the device {setting.device!r}")
        return workers


def _shards(job: Job, workers: int) -> Iterator[Job]:
    """Split a job among workers. Only the last shard counts FLOPs and times extra calls."""
    shard_size = min(MAX_SHARD_CHUNKS, math.ceil(len(job.chunks) / max(1, workers)))
    if job.is_timed:
        shard_size = max(shard_size, MIN_TIMED_SHARD_CHUNKS)
    for start in range(0, len(job.chunks), shard_size):
        shard = replace(job, chunks=job.chunks[start : start + shard_size])
        is_last = start + shard_size >= len(job.chunks)
        yield shard if is_last else replace(shard, count_flops_on=None, extra_calls=None)


def _deliver(future: Any, receive: Callable[[Message], None]) -> Ended:
    """Pass a finished shard's messages to `receive`, and return how the shard ended.

    A full disk on a remote machine fails only this job, rather than stopping the run.
    """
    try:
        encoded = future.result()
    except Exception as error:  # whatever the cluster or the remote side raised
        return Ended("failed", summary_of(error))
    finally:
        future.release()
    messages, ending = msgspec.msgpack.decode(encoded, type=tuple[list[Message], Ended])
    try:
        for message in messages:
            receive(message)
    except DetbenchError as error:
        return Ended("failed", str(error))
    return replace(ending, status="failed") if ending.status == "disk full" else ending


def _run_shard(encoded: bytes) -> bytes:
    """Run a shard on a dask worker and return its messages, so no folder need be shared."""
    job = msgspec.msgpack.decode(encoded, type=Job)
    timing_lock: AbstractContextManager[Any] = nullcontext()
    if job.is_timed:
        # One machine times one shard at a time. The lock avoids $TMPDIR, which Slurm sets per job.
        shared = "/tmp" if Path("/tmp").is_dir() else tempfile.gettempdir()
        timing_lock = FileLock(Path(shared, "detbench-timing.lock"), mode=0o666, poll_interval=1)
    messages: list[Message] = []
    with timing_lock:
        ending = run_job(job, messages.append)
    kept = [message for message in messages if not isinstance(message, Progress)]
    return msgspec.msgpack.encode((kept, ending))
