"""Read run folders of format 1 as today's records.

Format 1 kept its figures in results.csv. Its chunks (a worker's output for a few images) are NumPy
archives in the dataset's own order. These files are never converted: a folder that gains rows keeps
them for its old rows.
"""

import hashlib
import math
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from detbench.core.arrays import Ints
from detbench.core.errors import DetbenchError
from detbench.core.files import file_digest, read_record, value_digest
from detbench.core.interval import Interval
from detbench.core.machine import Machine
from detbench.core.tables import read_csv
from detbench.metrics.protocols import COCO_METRICS
from detbench.models.detector import STAGES
from detbench.models.fingerprint import Fingerprint
from detbench.models.setting import UNTRAINED, Setting
from detbench.runs.store.chunks import BoxChunk, Description, gather_candidates
from detbench.runs.store.config import RunConfig
from detbench.runs.store.manifest import DataRecord, Manifest, PlannedRow
from detbench.runs.store.outcome import Accuracy, Caveat, Execution, Latency, Memory, Outcome
from detbench.runs.store.stored_row import StoredRow
from detbench.runs.store.sweep_record import SweepRecord, Trial
from detbench.suppression.recipe import Recipe
from detbench.suppression.replay import Candidates, Packed

TEXT_COLUMNS = "weights status note flags nms_method provider hardware allocator".split()
NAMED_BY_WEIGHTS = ("predictions", "onnx", "ultralytics", "transformers")
BASELINE = ("torch", "fp32")  # the runtime and precision that changes in AP were measured from
CHUNK_IMAGES = 16  # fixed by format 1, whatever today's chunks hold
ResultLine = dict[Any, Any]
"""One line of results.csv, by column name."""


class _Cell(msgspec.Struct, kw_only=True):
    """Format 1's network pass: one detector under one setting, with a row per entry of `nms`."""

    number: int
    first_row: int
    detector: str
    family: str
    licence: str
    weights: str
    weights_path: str | None
    weights_sha256: str
    untrained: bool
    device: str
    runtime: str
    precision: str
    threads: int | None
    batch: int | None
    size: int | None
    nms: list[str]


class _StoredManifest(msgspec.Struct):
    """The content of manifest.json in format 1."""

    command: str
    created: str
    config: RunConfig
    machine: Machine
    versions: dict[str, str]
    data: DataRecord
    file_sha256: dict[str, str]
    calibration: list[str]
    cells: list[_Cell]


class _ChunkHeader(msgspec.Struct):
    """The JSON header of a chunk's archive. `recipes` has each row's NMS settings as TOML."""

    class_names: list[str]
    recipes: list[str]

    def recipe(self, index: int) -> Recipe | None:
        """Return the NMS settings of the cell's row at `index`, or `None` for a plain detector."""
        return msgspec.toml.decode(self.recipes[index], type=Recipe) if self.recipes else None


def read_manifest(folder: Path) -> Manifest:
    """Build today's manifest from a format 1 folder's manifest.json and results.csv."""
    stored = read_record(folder / "manifest.json", _StoredManifest)
    lines = _read_results_csv(folder)
    recipes = _measured_recipe_files(folder, stored, lines)
    rows = [
        _planned_row(stored, recipes, cell, index, lines.get(cell.first_row + index, {}))
        for cell in stored.cells
        for index in range(len(cell.nms))
    ]
    return Manifest(
        command=stored.command,
        created=stored.created,
        machine=stored.machine,
        versions=stored.versions,
        requested=[row.number for row in rows],
        config=stored.config,
        data=stored.data,
        rows=rows,
    )


def _read_results_csv(folder: Path) -> dict[int, ResultLine]:
    """Return the lines of results.csv by row number. An unfinished run may have none."""
    if not (folder / "results.csv").exists():
        return {}
    table = read_csv(folder / "results.csv", TEXT_COLUMNS, ["row", "licence", *TEXT_COLUMNS])
    return {line["row"]: line for line in table.to_dict("records")}


def _measured_recipe_files(
    folder: Path, stored: _StoredManifest, lines: dict[int, ResultLine]
) -> dict[str, Recipe]:
    """Return the NMS settings that each recipe file held when it was measured, by path.

    The files may have changed since, so the values come from the chunks or else from results.csv.
    """
    from_table = {}
    from_chunks = {}
    for cell in stored.cells:
        chunk = _chunk_path(folder / "cells" / str(cell.number), 0)
        for index, nms in enumerate(cell.nms):
            if not nms.endswith(".toml") or nms in from_chunks:
                continue
            if chunk.exists() and (recipe := _read_header(chunk).recipe(index)):
                from_chunks[nms] = recipe
            elif recipe := _recipe_in(lines.get(cell.first_row + index, {})):
                from_table[nms] = recipe
    return from_table | from_chunks


def _planned_row(
    stored: _StoredManifest, recipes: dict[str, Recipe], cell: _Cell, index: int, line: ResultLine
) -> PlannedRow:
    """Build the plan of the cell's row at `index`. `line` is empty if the row has no results."""
    config = stored.config
    setting = Setting(
        detector=cell.detector,
        weights=UNTRAINED if cell.untrained else cell.weights,
        weights_path=cell.weights_path or "",
        device=cell.device or "cpu",
        runtime=cell.runtime,
        precision=cell.precision or "fp32",
        threads=cell.threads,
        batch=cell.batch or 1,
        size=cell.size,
        nms=cell.nms[index] or "native",
        recipe=recipes.get(cell.nms[index]),
        calibration=tuple(stored.calibration) if cell.precision == "int8" else (),
        plugins=tuple(config.plugin) if cell.device else (),
    )
    runtime_was_asked = bool(config.axis("runtime")) or (
        config.survey and cell.runtime == "openvino"
    )
    number = cell.first_row + index
    fingerprint = Fingerprint(
        # Format 1 did not record imports, so this hash must equal no other row's.
        setting=value_digest([stored.created, number]),
        weights=cell.weights_sha256,
        versions=stored.versions,
        code={Path(file).name: stored.file_sha256.get(file, "") for file in setting.plugins},
    )
    return PlannedRow(
        number=number,
        network_pass=cell.number,
        request=msgspec.structs.replace(
            setting,
            runtime=cell.runtime if runtime_was_asked else "",
            threads=cell.threads if config.axis("threads") else None,
        ),
        setting=setting,
        fingerprint=fingerprint,
        repeats=config.repeats if config.timing and not setting.is_file else 0,
        keeps_candidates=config.candidates,
        family=cell.family,
        licence=cell.licence,
        shown_weights=line.get("weights", cell.weights),
        named_by_weights=cell.detector in NAMED_BY_WEIGHTS,
        is_baseline=(cell.runtime, cell.precision) == BASELINE,
        format_1_index=index,
        format_1_outcome=_outcome_in(fingerprint.key, line) if line else None,
    )


class Format1Row(StoredRow):
    """A read-only row of format 1, which keeps the figures that it was stored with."""

    is_read_only = True
    hash_scheme = 1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.calibration_path = self.run.path / "calibration.txt"

    def _read_outcome(self) -> Outcome:
        return self.plan.format_1_outcome or super()._read_outcome()

    def is_finished(self) -> bool:
        """Return whether the row was skipped, or was scored and has all its timing repeats."""
        outcome = self.outcome()
        if outcome.status in ("failed", "skipped"):
            return outcome.status == "skipped"
        return not outcome.latency.samples or outcome.completed_repeats >= self.plan.repeats

    def description(self) -> Description:
        header = _read_header(_chunk_path(self.chunk_folder, 0))
        execution = Execution(recipe=header.recipe(self.plan.format_1_index or 0))
        return Description(class_names=header.class_names, execution=execution)

    def has_candidates(self) -> bool:
        is_staged = self.outcome().execution.recipe is not None
        return self.plan.keeps_candidates and is_staged and self.chunk_folder.is_dir()

    def candidates(self, images: Ints) -> Candidates:
        batch = self.plan.setting.batch
        chunk_size = math.ceil(CHUNK_IMAGES / batch) * batch
        starts = np.unique(images // chunk_size * chunk_size).tolist()
        chunks = (_read_candidates(self.chunk_folder, start) for start in starts)
        return gather_candidates(chunks, images)

    def calls(self) -> pd.DataFrame:
        return read_csv(self.path / "timings.csv", ["hardware"], ["repeat", "total_ms", "hardware"])

    def sweep(self) -> SweepRecord | None:
        """Read the row's sweep. Format 1 kept the trials apart, in sweep.csv."""
        record = super().sweep()
        if record and not record.trials:
            table = read_csv(self.path / "sweep.csv", ["method"], Trial.__struct_encode_fields__)
            lines = msgspec.json.encode(table.to_dict("records"))
            record.trials = msgspec.json.decode(lines, type=list[Trial], strict=False)
        return record

    def is_equivalent_to(self, planned: PlannedRow) -> bool:
        """Return whether this row is finished and has the planned setting, weights and plugins."""
        old = self.plan
        setting = planned.setting
        if msgspec.structs.replace(old.setting, plugins=setting.plugins) != setting:
            return False
        plugins = {Path(file).name: file_digest(file) for file in setting.plugins}
        weights = _weights_sha256(Path(setting.weights_path)) if setting.weights_path else ""
        return (
            old.fingerprint.weights == weights
            and old.fingerprint.code.items() <= plugins.items()
            and old.repeats >= planned.repeats
            and self.is_finished()
        )


def equivalent_old_row(rows: Iterable[StoredRow], planned: PlannedRow) -> StoredRow | None:
    """Return the first row of format 1 that has already measured a planned row, if any has."""
    old_rows = (row for row in rows if isinstance(row, Format1Row))
    return next((row for row in old_rows if row.is_equivalent_to(planned)), None)


def row_class(plan: PlannedRow) -> type[StoredRow]:
    """Return the class that reads a row, which may be of format 1 in a folder of any format."""
    return StoredRow if plan.format_1_index is None else Format1Row


def _weights_sha256(path: Path) -> str:
    """Hash weights as format 1 did: a folder's own files, or a file with its .toml and .data."""
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file())
    else:
        beside = [file for file in path.parent.iterdir() if file.name.startswith(f"{path.stem}.")]
        files = [path, *sorted(file for file in beside if file.suffix in (".toml", ".data"))]
    digests = "".join(map(file_digest, files))
    return digests if files == [path] else hashlib.sha256(digests.encode()).hexdigest()


def _outcome_in(key: str, line: ResultLine) -> Outcome:
    """Convert a line of results.csv into an outcome for the fingerprint with this key."""

    def integer(column: str) -> int | None:
        return None if math.isnan(line[column]) else int(line[column])

    def interval(name: str, unit: str = "") -> Interval:
        return Interval(*(line[f"{name}{bound}{unit}"] for bound in ("", "_low", "_high")))

    stages = {stage: line[f"{stage}_ms"] for stage in STAGES}
    return Outcome(
        key=key,
        status=line["status"],
        images=int(line["images"]),
        completed_repeats=integer("repeats") or 0,
        accuracy=Accuracy(
            ap=interval("AP"),
            metrics={name: line[name] for name in COCO_METRICS},
            change=interval("AP_change"),
            mask_ap=line["mask_AP"],
            cross_check_gap=line["cross_check_gap"],
            cross_check_images=integer("cross_check_images"),
        ),
        latency=Latency(
            p50=interval("p50", "_ms"),
            p95=interval("p95", "_ms"),
            stages={stage: ms for stage, ms in stages.items() if not math.isnan(ms)},
            images_per_s=line["images_per_s"],
            samples=integer("samples"),
            repeats=integer("repeats"),
            flags=tuple(line["flags"].split()),
            load_s=line["load_s"],
            first_call_ms=line["first_call_ms"],
            allocator=line["allocator"],
        ),
        memory=Memory(peak_mb=line["peak_mb"], gpu_peak_mb=line["gpu_peak_mb"]),
        execution=Execution(
            hardware=line["hardware"],
            provider=line["provider"],
            threads=integer("threads"),
            recipe=_recipe_in(line),
            parameters=integer("parameters"),
            gflops=line["gflops"],
        ),
        caveats=(Caveat("status", line["note"]),) if line["note"] else (),
    )


def _recipe_in(line: ResultLine) -> Recipe | None:
    """Return the NMS settings in a line of results.csv, or `None` if it has none."""
    if not line.get("nms_method"):
        return None
    max_detections = None if math.isnan(line["max_detections"]) else int(line["max_detections"])
    return Recipe(line["nms_method"], line["nms_iou"], line["score_floor"], max_detections)


def _chunk_path(folder: Path, start: int) -> Path:
    return folder / f"repeat1-{start:07}.npz"


def _read_arrays(path: Path, *names: str) -> list[Any]:
    """Read the named arrays from a NumPy archive, without unpickling anything."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return [arrays[name] for name in names]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise DetbenchError(f"{path}: is missing or damaged") from None


def _read_header(path: Path) -> _ChunkHeader:
    return msgspec.json.decode(_read_arrays(path, "facts")[0].tobytes(), type=_ChunkHeader)


def _read_candidates(folder: Path, start: int) -> BoxChunk:
    """Read the boxes from before NMS in the chunk that begins at dataset position `start`."""
    path = _chunk_path(folder, start)
    column_names = [f"candidates.{name}" for name in Packed._fields]
    *columns, transforms = _read_arrays(path, *column_names, "transforms")
    found = list(Packed(*columns).images())
    header = _read_header(path)
    recipes = filter(None, map(header.recipe, range(len(header.recipes))))
    return msgspec.structs.replace(
        BoxChunk.of(range(start, start + len(found)), found),
        transforms=transforms.tolist(),
        score_floor=min(recipe.score_floor for recipe in recipes),
    )
