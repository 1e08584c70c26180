"""A worker process: load one cell's detector, time it on photos, and store chunks."""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec

from detbench.core.arrays import Pixels
from detbench.core.detections import Detections, Transform
from detbench.core.errors import DetbenchError, Unsupported, some_of, summary_of
from detbench.core.files import DISK_FULL
from detbench.core.images import read_image
from detbench.datasets.classes import class_key
from detbench.metrics.masks import encode_mask
from detbench.plugin.detector import Detector, StagedDetector, Suppressor, require_detections
from detbench.plugin.loading import apply_runtime, choose_recipe, prepare_process
from detbench.plugin.registry import Registry
from detbench.plugin.specs import LoadOptions
from detbench.run import machine, timing
from detbench.run.chunks import RowChunk, chunk_path, write_chunk
from detbench.run.records import Facts, Job, Message

WARM_CALLS, WARM_S = 3, 1.0  # after the first call: whichever is reached first
REPORT_EVERY_S = 0.5


class Parent:
    """The pipes to the parent. Whatever a plugin prints goes to the log instead."""

    def __init__(self) -> None:
        self._to, self._from = os.fdopen(os.dup(1), "wb"), os.fdopen(os.dup(0), "rb")
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.job = msgspec.json.decode(self._from.readline(), type=Job)
        self._answers = threading.Semaphore(0)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for _ in self._from:
            self._answers.release()
        if hasattr(os, "killpg"):  # the parent is gone: leave nothing behind
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    def tell(self, kind: str, text: str = "", photos: int = 0) -> None:
        sys.stdout.flush()
        self._to.write(msgspec.json.encode(Message(kind, text, photos)) + b"\n")
        self._to.flush()
        self._answers.acquire()


class Worker:
    def __init__(self, job: Job, tell: Callable[..., None]) -> None:
        self.job, self.cell, self.tell = job, job.cell, tell
        self.batch, self.threads = job.cell.batch or 1, job.cell.threads or 1
        allocator, started, cell = machine.keep_freed_memory(), time.perf_counter(), job.cell
        registry = Registry(job.config.plugin)
        spec = registry.detector(cell.detector)
        prepare_process(registry, cell.runtime)
        options = LoadOptions(
            weights=Path(cell.weights_path) if cell.weights_path else None,
            published=cell.published,
            device=cell.device,
            threads=cell.threads,
            size=cell.size,
            class_names=job.class_names,
        )
        self.detector = spec.load(options)
        self._require_common_class()
        self.prepared = apply_runtime(
            registry, spec, self.detector, options,
            runtime=cell.runtime, precision=cell.precision, batch=self.batch,
            calibration=job.calibration,
        )  # fmt: skip
        self.call, recipes = self._choose_call(registry)
        self.facts = Facts(
            class_names=list(self.detector.class_names),
            recipes=recipes,
            hardware=" + ".join(filter(None, [machine.this_machine().name, job.gpu])),
            cores=os.cpu_count() or 1,
            allocator=allocator,
            provider=self.prepared.provider if self.prepared else "",
            threads=self.prepared.threads if self.prepared else self.threads,
            parameters=self.detector.parameters,
            load_s=time.perf_counter() - started,
            first_call_ms=0.0,
        )
        self._warm_shapes: set[object] = set()
        self._done, self._told_at = 0, 0.0

    def _require_common_class(self) -> None:
        if not isinstance(self.detector, Detector):
            raise DetbenchError(
                f"load gave a {type(self.detector).__name__}, not a detbench.Detector"
            )
        names = [name for name in self.detector.class_names if name]
        known = {class_key(name) for name in self.job.known_names}
        if not self.cell.untrained and known.isdisjoint(map(class_key, names)):
            raise DetbenchError(
                f"No class in common: it has {some_of(names, 3)}, while the dataset has "
                f"{some_of(self.job.class_names, 3)}. Use --map, or `detbench train`."
            )

    def _choose_call(
        self, registry: Registry
    ) -> tuple[Callable[[Sequence[Pixels]], timing.Call], list[str]]:
        detector = self.detector
        if not isinstance(detector, StagedDetector):
            if "native" not in self.cell.nms:
                raise Unsupported("A plain detector does its own NMS")
            return partial(timing.time_plain, detector), []
        recipes = [choose_recipe(written, detector.recipe) for written in self.cell.nms]
        texts = [recipe.as_toml() for recipe in recipes]
        if self.cell.untrained:
            return partial(timing.time_network, detector, rows=len(recipes)), texts
        ready = [
            Suppressor(r, detector.class_names, registry.nms_method(r.method)) for r in recipes
        ]
        return partial(timing.time_staged, detector, suppressors=ready), texts

    def warm_up(self) -> None:
        images = [read_image(path) for path in next(iter(self.job.chunks.values()))[: self.batch]]
        started = time.perf_counter()
        self.call(images)
        self.facts.first_call_ms = 1000 * (time.perf_counter() - started)
        if torch := sys.modules.get("torch"):  # some libraries reset it during their first call
            torch.set_num_threads(self.threads)
        started = time.perf_counter()
        for _ in range(WARM_CALLS):
            if time.perf_counter() - started < WARM_S:
                self.call(images)

    def run(self) -> None:
        if self.job.config.timing:
            self.tell("progress", "warming up")
            self.warm_up()
        gc.freeze()
        gc.disable()  # a collection would land inside some timed call
        for first, paths in self.job.chunks.items():
            self._run_chunk(first, paths, last=first == max(self.job.chunks))
            gc.collect()

    def _run_chunk(self, first: int, paths: list[str], last: bool) -> None:
        job, facts, before = self.job, self.facts, machine.Load.now()
        rows = [RowChunk() for _ in range(len(facts.recipes) or 1)]
        candidates: list[Detections] = []
        transforms: list[Transform] = []
        for start in range(0, len(paths), self.batch):
            own = paths[start : start + self.batch]
            call = self._timed(own)
            for row, found, seconds in zip(rows, call.found, call.seconds, strict=True):
                require_detections(found, own)
                for path, each in zip(own, found, strict=True):
                    if fault := each.fault(len(facts.class_names)):
                        raise DetbenchError(
                            f"On {Path(path).name}, {fault}. Try `detbench plugin check`."
                        )
                if job.config.timing and len(own) == self.batch:
                    row.timings.append([first + start, len(own), *(1000 * s for s in seconds)])
                if job.repeat == 0:
                    row.found += [Detections.concatenate([each]) for each in found]  # copies
                    row.masks += [
                        encode_mask(m)
                        for each in found
                        if each.masks is not None
                        for m in each.masks
                    ]
            if job.repeat == 0 and job.config.candidates:
                candidates += [Detections.concatenate([each]) for each in call.candidates]
                transforms += call.transforms
        facts.load, facts.peak_mb = machine.Load.now().since(before), machine.peak_memory_mb()
        if on_device := self.detector.peak_device_bytes():
            facts.gpu_peak_mb = on_device / 2**20
        if self.prepared is None and (torch := sys.modules.get("torch")):
            facts.threads = torch.get_num_threads()
        if last and job.count_flops_on:
            flops = self.detector.count_flops(read_image(job.count_flops_on))
            facts.gflops = flops / 1e9 if flops else None
        write_chunk(
            chunk_path(Path(job.folder), job.repeat, first), facts, rows, candidates, transforms
        )

    def _timed(self, paths: list[str]) -> timing.Call:
        if time.monotonic() - self._told_at > min(REPORT_EVERY_S, self.job.config.timeout / 4):
            self.tell("progress", photos=self._done)
            self._told_at = time.monotonic()
        images = [read_image(path) for path in paths]
        shapes = tuple(image.shape for image in images)
        warms = self.job.config.timing and self.prepared and self.prepared.warm_each_shape
        if warms and shapes not in self._warm_shapes:
            self._warm_shapes.add(shapes)
            for _ in range(
                1 if self.cell.device == "cpu" else WARM_CALLS
            ):  # CUDA graphs need three
                self.call(images)
        self._done += len(paths)
        return self.call(images)


def main() -> None:
    parent = Parent()
    try:
        worker = Worker(parent.job, parent.tell)
        if parent.job.config.timing and worker.prepared and worker.prepared.exported:
            parent.tell("restart")  # the export's time and memory are not the detector's
        worker.run()
        parent.tell("done")
    except Unsupported as error:
        parent.tell("skipped", str(error))
    except Exception as error:
        if getattr(error, "errno", None) in DISK_FULL:
            parent.tell("disk", summary_of(error))
        if not isinstance(error, DetbenchError):
            traceback.print_exc()
        parent.tell(
            "failed", "Ran out of memory" if isinstance(error, MemoryError) else summary_of(error)
        )


if __name__ == "__main__":
    main()
