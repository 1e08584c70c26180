"""Send jobs, in shards, to a dask.distributed cluster. Each shard gets a fresh process there."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock
from msgspec.structs import replace

from detbench.core.errors import DetbenchError, summary_of
from detbench.core.files import write_file
from detbench.plugin.loading import weights_digest
from detbench.run.process import LOG, accelerators, run_job
from detbench.run.records import Job, Message
from detbench.run.runner import Progress

MOST_CHUNKS = 64  # per shard, which is what a lost worker costs
FEWEST_TIMED_CHUNKS = 32  # smaller timed cells stay whole, and so on one machine
CONNECT_S = 15


class Cluster:
    """An executor for `Runner`."""

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise DetbenchError("--cluster needs dask: pip install '.[cluster]'") from None
        where = {"scheduler_file" if address.endswith(".json") else "address": address}
        try:
            self._client = distributed.Client(**where, timeout=CONNECT_S, set_as_default=False)
            self._client.wait_for_workers(1, timeout=20 * CONNECT_S)
        except (OSError, ValueError, TypeError) as error:
            raise DetbenchError(
                f"No cluster with workers at {address}: {summary_of(error)}"
            ) from None

    def close(self) -> None:
        self._client.close()

    def workers_with(self, device: str, plugins: list[str]) -> list[str] | None:
        """`None` if any will do."""
        if device == "cpu":
            return None
        able = [
            name
            for name, found in self._client.run(accelerators, *plugins).items()
            if device in found
        ]
        if not able:
            raise DetbenchError(f"No worker of the cluster has the device {device!r}")
        return able

    def __call__(self, jobs: list[Job], on_progress: Progress) -> Iterator[tuple[Job, Message]]:
        from distributed import as_completed

        owner: dict[Any, tuple[Job, Job]] = {}
        for job in jobs:
            able = self.workers_with(job.cell.device, job.config.plugin)
            for shard in _shards(job, len(able or self._client.nthreads())):
                future = self._client.submit(
                    _run_shard, msgspec.json.encode(shard), workers=able, pure=False
                )
                owner[future] = job, shard
        waiting = Counter(job.cell.number for job, _ in owner.values())
        done: Counter[int] = Counter()
        ended: list[tuple[Job, Message]] = []
        for future in as_completed(list(owner), loop=self._client.loop):
            job, shard = owner.pop(future)
            number = job.cell.number
            if not waiting[number]:
                continue
            ending = _store(future, Path(job.folder))
            waiting[number] = waiting[number] - 1 if ending.kind == "done" else 0
            done[number] += sum(map(len, shard.chunks.values()))
            on_progress(job, Message("progress", photos=done[number]))
            if not waiting[number]:
                self._client.cancel([other for other, (its, _) in owner.items() if its is job])
                ended.append((job, ending))
            # Scoring must wait while cells are being timed: a worker may share this machine.
            while ended and not job.config.timing:
                yield ended.pop()
        yield from ended


def _shards(job: Job, workers: int) -> Iterator[Job]:
    starts = list(job.chunks)
    step = min(MOST_CHUNKS, -(-len(starts) // max(1, workers)))
    step = max(step, FEWEST_TIMED_CHUNKS) if job.config.timing else step
    for at in range(0, len(starts), step):
        chunks = {start: job.chunks[start] for start in starts[at : at + step]}
        yield replace(job, chunks=chunks, count_flops_on=None if at else job.count_flops_on)


def _store(future: Any, folder: Path) -> Message:
    try:
        kind, text, files = future.result()
    except Exception as error:  # whatever the cluster or the remote side raised
        return Message("failed", summary_of(error))
    finally:
        future.release()
    for name, content in files.items():
        write_file(folder / Path(name).name, content)
    return Message("failed" if kind == "disk" else kind, text)


def _run_shard(encoded: bytes) -> tuple[str, str, dict[str, bytes]]:
    """Runs on a dask worker. Chunks travel back in the result, so no folder need be shared."""
    job = msgspec.json.decode(encoded, type=Job)
    if (path := job.cell.weights_path) and (
        not Path(path).exists() or weights_digest(Path(path)) != job.cell.weights_sha256
    ):
        return "failed", f"A worker has no copy of the same weights at {path}", {}
    turn: AbstractContextManager[Any] = nullcontext()
    if job.config.timing:  # not the temporary folder of the environment, which Slurm sets per job
        shared = "/tmp" if Path("/tmp").is_dir() else tempfile.gettempdir()
        turn = FileLock(Path(shared, "detbench-timing.lock"), mode=0o666, poll_interval=1)
    with turn, tempfile.TemporaryDirectory(prefix="detbench-") as folder:
        ending = run_job(replace(job, folder=folder), lambda message: None)
        made = [*Path(folder).glob("repeat*.npz"), *Path(folder).glob(LOG)]
        return ending.kind, ending.text, {path.name: path.read_bytes() for path in made}
