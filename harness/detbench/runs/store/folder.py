"""A run folder: claiming one, and opening one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import count
from pathlib import Path

import msgspec
import numpy as np
from filelock import FileLock, Timeout

from detbench.core.arrays import Ints
from detbench.core.dataset import Dataset, Grouping, Slicing
from detbench.core.errors import DetbenchError
from detbench.core.files import SCRATCH_PREFIX, read_record, write_file, write_record
from detbench.data.formats.coco import read_coco, write_coco
from detbench.data.similarity.leaks import without
from detbench.metrics.bootstrap import FEWEST_GROUPS
from detbench.models.fingerprint import LOCK_FILE
from detbench.models.setting import Task
from detbench.runs.store import format_1, requirements
from detbench.runs.store.manifest import FORMAT, ImageRelations, Manifest, PlannedRow
from detbench.runs.store.requirements import Requirements
from detbench.runs.store.stored_row import StoredRow

RESULTS = Path("results")
NO_PHOTOS = ".detbench-no-photos"


class _Versioned(msgspec.Struct):
    format: int


class RunFolder:
    """A manifest, the labels that were scored, and the stored rows."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """Read a folder of any released format, changing nothing in it."""
        if stored_format(path) == 1:
            return cls(path, format_1.read_manifest(path))
        return cls(path, read_record(path / "manifest.json", Manifest))

    @cached_property
    def dataset(self) -> Dataset:
        data = self.manifest.data
        labels = read_coco(self.path / "dataset.json", Path(data.image_root))
        classes = len(labels.class_names)
        if len(labels) != data.images or any(c.label >= classes for c in data.categories):
            raise DetbenchError(f"{self.path}: dataset.json does not match manifest.json")
        dataset = replace(
            labels,
            name=data.name,
            split=data.split,
            categories=tuple(data.categories),
            slices=self._slices(),
        )
        if self.relations is None:
            return dataset
        return replace(
            dataset, grouping=Grouping(np.array(self.relations.groups), data.group_sources)
        )

    def _slices(self) -> dict[str, Slicing]:
        path = self.path / "slices.json"
        stored = read_record(path, dict[str, tuple[list[str], list[int]]]) if path.exists() else {}
        for values, codes in stored.values():
            if len(codes) != self.manifest.data.images or not set(codes) <= set(range(len(values))):
                raise DetbenchError(f"{self.path}: slices.json does not match manifest.json")
        return {name: Slicing(tuple(v), np.array(codes)) for name, (v, codes) in stored.items()}

    def save_slices(self, dataset: Dataset) -> None:
        stored = {name: (s.values, s.codes.tolist()) for name, s in dataset.slices.items()}
        if stored:
            write_file(self.path / "slices.json", msgspec.json.encode(stored))

    @cached_property
    def relations(self) -> ImageRelations | None:
        if self.manifest.data.groups is None:
            return None
        relations = read_record(self.path / "relations.json", ImageRelations)
        if len(relations.groups) != self.manifest.data.images:
            raise DetbenchError(f"{self.path}: relations.json does not match manifest.json")
        return relations

    @cached_property
    def judged_dataset(self) -> Dataset:
        """The images that verdicts rest on: those without a copy in training, if enough are."""
        if not self.manifest.data.leaks or self.relations is None:
            return self.dataset
        rest = without(self.dataset, self.relations.leaks)
        return rest if len(np.unique(rest.objects.image)) >= FEWEST_GROUPS else self.dataset

    @property
    def task(self) -> Task:
        class_map, cap = self.manifest.config.map, self.manifest.data.boxes_per_image
        return Task(self.dataset.class_names, class_map, cap)

    @cached_property
    def image_order(self) -> Ints:
        return self.dataset.seeded_order()

    def row(self, plan: PlannedRow) -> StoredRow:
        return format_1.row_class(plan)(self, plan)

    def rows(self) -> list[StoredRow]:
        return [self.row(plan) for plan in self.manifest.rows]

    def chunk_folder(self, network_pass: int) -> Path:
        return self.path / "cells" / str(network_pass)

    def log_path(self, network_pass: int) -> Path:
        return self.chunk_folder(network_pass) / "worker.log"

    def append_log(self, network_pass: int, text: str) -> None:
        self.chunk_folder(network_pass).mkdir(parents=True, exist_ok=True)
        with open(self.log_path(network_pass), "a", encoding="utf-8") as log:
            log.write(text)

    def save(self, manifest: Manifest, dataset: Dataset, relations: ImageRelations) -> None:
        """Store a plan. Only the holder of the folder's lock may."""
        self.save_requirements()  # first, since an older format keeps them in its manifest
        self.manifest = manifest = msgspec.structs.replace(manifest, format=FORMAT)
        self.dataset = dataset
        self.relations = relations
        vars(self).pop("judged_dataset", None)  # which the leaks decide
        if not (self.path / "dataset.json").exists():
            write_coco(dataset, self.path / "dataset.json")
        write_file(self.path / "relations.json", msgspec.json.encode(relations))
        self.save_slices(dataset)
        write_record(self.path / "manifest.json", manifest)  # last, since it makes this a run
        for row in self.rows():
            if row.plan.setting.calibration and not row.calibration_path.exists():
                write_file(row.calibration_path, "\n".join(row.plan.setting.calibration))
            if row.plan.setting.card:
                write_file(row.card_path, row.plan.setting.card)

    def replan(self, plan: PlannedRow) -> None:
        """Store one row's new plan, or a new row's."""
        rows = {row.number: row for row in (*self.manifest.rows, plan)}
        assert self.relations is not None
        manifest = msgspec.structs.replace(self.manifest, rows=list(rows.values()))
        self.save(manifest, self.dataset, self.relations)

    @cached_property
    def requirements(self) -> Requirements:
        """The user's latest budget and goals. Changes to it last once they are saved."""
        return requirements.read_requirements(self.path, self.manifest)

    def save_requirements(self) -> None:
        """Store `requirements`."""
        write_record(self.path / requirements.FILE, self.requirements)

    def shows_images(self) -> bool:
        """Whether a report of this run may embed images."""
        return self.manifest.config.photos and not (self.path / NO_PHOTOS).exists()

    def forbid_images(self) -> None:
        """Keep images out of every later report of this run."""
        (self.path / NO_PHOTOS).touch()


def stored_format(folder: Path) -> int:
    path = folder / "manifest.json"
    if not folder.is_dir():
        raise DetbenchError(f"{folder}: no such folder")
    if not path.is_file():
        raise DetbenchError(f"{folder}: has no manifest.json, so it is no run folder")
    if (version := read_record(path, _Versioned).format) > FORMAT:
        raise DetbenchError(
            f"{folder}: has format {version}, and this detbench reads up to {FORMAT}. Upgrade "
            "detbench."
        )
    return version


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only one that measures in a folder, and clear what a killed run left half written."""
    lock = FileLock(folder / LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise DetbenchError(f"{folder}: another detbench is running in it") from None
    try:
        for place in ("", "rows/*/", "cells/*/"):
            for scratch in folder.glob(f"{place}{SCRATCH_PREFIX}*"):
                scratch.unlink()
        yield
    finally:
        lock.release()


@contextmanager
def claimed(out: Path | None) -> Iterator[Path]:
    """Lock an empty folder for a new run; by default, a new one in `results`."""
    folder = out or _new_dated_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        require_empty(folder)
        _link_latest(folder)
        yield folder


def require_empty(out: Path) -> None:
    if not out.exists() or all(entry.name.startswith(".") for entry in out.iterdir()):
        return
    if (out / "manifest.json").exists():
        raise DetbenchError(
            f"{out}: is not empty. Give --resume to finish that run, --add-to to add rows to it, "
            "or another --out."
        )
    raise DetbenchError(f"{out}: is not empty. Empty it, or give another --out.")


def _new_dated_folder() -> Path:
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    RESULTS.mkdir(exist_ok=True)
    folder, attempts = RESULTS / stamp, count(2)
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = RESULTS / f"{stamp}-{next(attempts)}"
        else:
            return folder


def _link_latest(folder: Path) -> None:
    latest, link = RESULTS / "latest", RESULTS / f".latest-{os.getpid()}"
    if RESULTS.is_dir() and (latest.is_symlink() or not latest.exists()):
        try:
            target = os.path.relpath(folder.resolve(), RESULTS.resolve())
            link.symlink_to(target, target_is_directory=True)
            link.replace(latest)
        except OSError:  # Windows allows links only in developer mode
            pass
