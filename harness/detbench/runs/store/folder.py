"""Create, lock, read and write a run folder.

manifest.json holds the planned rows, where a row is one detector under one setting. dataset.json
holds the scored labels, and `rows/N` holds the results of row N. Rows that differ only in NMS share
a network pass, and `cells/N` holds the raw worker output and the log of pass N. That output is
stored in chunks, which are files that each cover a few images.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
from detbench.runs.store import format_1, migrations
from detbench.runs.store.manifest import FORMAT, ImageRelations, Manifest, PlannedRow
from detbench.runs.store.requirements import Requirements
from detbench.runs.store.stored_row import StoredRow

RESULTS = Path("results")  # where runs go that are given no `--out`
NO_IMAGES_MARKER = ".detbench-no-photos"
REQUIREMENTS_FILE = "budget.json"


class _FormatField(msgspec.Struct):
    """The only field of manifest.json that every format is sure to have."""

    format: int


class RunFolder:
    """A run folder's manifest, scored labels and stored rows. Most files are read on first use."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """Read a folder of any released format, changing nothing in it."""
        if stored_format(path) == 1:
            return cls(path, format_1.read_manifest(path))
        return cls(path, read_record(path / "manifest.json", Manifest))

    @cached_property
    def dataset(self) -> Dataset:
        """The scored labels, with their slices and image groups."""
        data = self.manifest.data
        labels = read_coco(self.path / "dataset.json", Path(data.image_root))
        class_count = len(labels.class_names)
        has_known_classes = all(category.label < class_count for category in data.categories)
        self._require_match("dataset.json", len(labels) == data.images and has_known_classes)
        grouping = None
        if self.relations:
            grouping = Grouping(np.array(self.relations.groups), data.group_sources)
        return replace(
            labels,
            name=data.name,
            split=data.split,
            categories=tuple(data.categories),
            slices=self._read_slices(),
            grouping=grouping or labels.grouping,
        )

    def _read_slices(self) -> dict[str, Slicing]:
        """Read slices.json, which holds each field's values and each image's index into them."""
        path = self.path / "slices.json"
        stored = read_record(path, dict[str, tuple[list[str], list[int]]]) if path.exists() else {}
        slices = {}
        for name, (values, codes) in stored.items():
            are_valid = set(codes) <= set(range(len(values)))
            self._require_match(path.name, are_valid and len(codes) == self.manifest.data.images)
            slices[name] = Slicing(tuple(values), np.array(codes))
        return slices

    def save_slices(self, dataset: Dataset) -> None:
        """Write slices.json, if the dataset has any slices."""
        stored = {
            name: (slicing.values, slicing.codes.tolist())
            for name, slicing in dataset.slices.items()
        }
        if stored:
            write_file(self.path / "slices.json", msgspec.json.encode(stored))

    def _require_match(self, file_name: str, matches_manifest: bool) -> None:
        if not matches_manifest:
            raise DetbenchError(f"{self.path}: {file_name} does not match manifest.json")

    @cached_property
    def relations(self) -> ImageRelations | None:
        """The image groups and the leaks into other splits, or `None` if they were not recorded."""
        if self.manifest.data.groups is None:
            return None
        relations = read_record(self.path / "relations.json", ImageRelations)
        self._require_match("relations.json", len(relations.groups) == self.manifest.data.images)
        return relations

    @cached_property
    def judged_dataset(self) -> Dataset:
        """The images that decisions are based on: those with no copy in a training split.

        If too few of those have objects for a confidence interval, all the images are used.
        """
        if not self.manifest.data.leaks or self.relations is None:
            return self.dataset
        rest = without(self.dataset, self.relations.leaks)
        return rest if len(np.unique(rest.objects.image)) >= FEWEST_GROUPS else self.dataset

    @property
    def task(self) -> Task:
        """The class names, `--map` class groups and box limit that detectors are loaded with."""
        manifest = self.manifest
        return Task(self.dataset.class_names, manifest.config.map, manifest.data.boxes_per_image)

    @cached_property
    def image_order(self) -> Ints:
        """The dataset positions of the images, in the seeded order in which rows process them."""
        return self.dataset.seeded_order()

    def row(self, plan: PlannedRow) -> StoredRow:
        """Return the stored row for a plan. The row may be of an older format than the folder.

        A row of format 1 has a `format_1_index` in its plan, and gets a class that reads the old
        files. Every other row gets `StoredRow`.
        """
        return format_1.row_class(plan)(self, plan)

    def rows(self) -> list[StoredRow]:
        return [self.row(plan) for plan in self.manifest.rows]

    def chunk_folder(self, network_pass: int) -> Path:
        """Return the folder of a network pass's chunks and log. On disk, a pass is a "cell"."""
        return self.path / "cells" / str(network_pass)

    def log_path(self, network_pass: int) -> Path:
        return self.chunk_folder(network_pass) / "worker.log"

    def append_log(self, network_pass: int, text: str) -> None:
        """Add a worker's printed output to the log of its network pass."""
        self.chunk_folder(network_pass).mkdir(parents=True, exist_ok=True)
        with open(self.log_path(network_pass), "a", encoding="utf-8") as log:
            log.write(text)

    def save(self, manifest: Manifest, dataset: Dataset, relations: ImageRelations) -> None:
        """Write the manifest and the files that go with it. The caller must hold the lock."""
        self.save_requirements()  # first, since an older format keeps them in its manifest
        self.manifest = msgspec.structs.replace(manifest, format=FORMAT)
        self.dataset = dataset
        self.relations = relations
        vars(self).pop("judged_dataset", None)  # the cached value depends on the leaks
        if not (self.path / "dataset.json").exists():
            write_coco(dataset, self.path / "dataset.json")
        write_file(self.path / "relations.json", msgspec.json.encode(relations))
        self.save_slices(dataset)
        write_record(self.path / "manifest.json", self.manifest)  # last: it marks a valid run
        # These files repeat two settings from the manifest, so that a report can name them as
        # files: the list of images that int8 is calibrated on, and the model card (how to feed the
        # model and read its outputs).
        for row in self.rows():
            if row.plan.setting.calibration and not row.calibration_path.exists():
                write_file(row.calibration_path, "\n".join(row.plan.setting.calibration))
            if row.plan.setting.card:
                write_file(row.card_path, row.plan.setting.card)

    def replan(self, plan: PlannedRow) -> None:
        """Store the plan of one row, replacing any earlier plan with the same row number.

        The folder must have been saved by `save`, which records `relations`. Planning does that
        before a search calls this.
        """
        rows = {row.number: row for row in (*self.manifest.rows, plan)}
        assert self.relations is not None
        manifest = msgspec.structs.replace(self.manifest, rows=list(rows.values()))
        self.save(manifest, self.dataset, self.relations)

    @cached_property
    def requirements(self) -> Requirements:
        """The user's latest budget and goals. Changes to it last once they are saved."""
        if (self.path / REQUIREMENTS_FILE).exists():
            return read_record(self.path / REQUIREMENTS_FILE, Requirements)
        return migrations.requirements_before_format_3(self.path, self.manifest)

    def save_requirements(self) -> None:
        """Write `requirements` to budget.json."""
        write_record(self.path / REQUIREMENTS_FILE, self.requirements)

    def shows_images(self) -> bool:
        """Return whether a report of this run may embed images."""
        return self.manifest.config.photos and not (self.path / NO_IMAGES_MARKER).exists()

    def forbid_images(self) -> None:
        """Keep images out of every later report of this run."""
        (self.path / NO_IMAGES_MARKER).touch()


def stored_format(folder: Path) -> int:
    """Return a run folder's format number. Raise if this release cannot read the folder."""
    path = folder / "manifest.json"
    if not folder.is_dir():
        raise DetbenchError(f"{folder}: no such folder")
    if not path.is_file():
        raise DetbenchError(f"{folder}: has no manifest.json, so it is not a run folder")
    if (version := read_record(path, _FormatField).format) > FORMAT:
        raise DetbenchError(
            f"{folder}: has format {version}, and this detbench reads up to {FORMAT}. Upgrade "
            "detbench."
        )
    return version


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, and delete the half-written files that a killed run left in it."""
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
    """Lock an empty folder for a new run and yield it. Without `out`, make one in `results`."""
    folder = out or _new_dated_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        require_empty(folder)
        _link_latest(folder)
        yield folder


def require_empty(out: Path) -> None:
    """Raise if a folder exists and holds anything but hidden files."""
    if not out.exists() or all(entry.name.startswith(".") for entry in out.iterdir()):
        return
    if (out / "manifest.json").exists():
        raise DetbenchError(
            f"{out}: is not empty. Give --resume to finish that run, --add-to to add rows to it, "
            "or another --out."
        )
    raise DetbenchError(f"{out}: is not empty. Empty it, or give another --out.")


def _new_dated_folder() -> Path:
    """Create a folder in `results` that is named after the time, with a suffix if that is taken."""
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    RESULTS.mkdir(exist_ok=True)
    folder = RESULTS / stamp
    attempts = count(2)
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = RESULTS / f"{stamp}-{next(attempts)}"
        else:
            return folder


def _link_latest(folder: Path) -> None:
    """Point the link `results/latest` at a folder, atomically. A real folder there is kept."""
    latest = RESULTS / "latest"
    link = RESULTS / f".latest-{os.getpid()}"
    if RESULTS.is_dir() and (latest.is_symlink() or not latest.exists()):
        with suppress(OSError):  # Windows allows links only in developer mode
            target = os.path.relpath(folder.resolve(), RESULTS.resolve())
            link.symlink_to(target, target_is_directory=True)
            link.replace(latest)
