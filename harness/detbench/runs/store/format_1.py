"""Read run folders of format 1 as today's records.

Their figures are in results.csv, and their chunks are NumPy archives in the dataset's own order.
Those files are never converted: a folder that gains rows keeps them for its old rows.
"""

import hashlib
import math
import zipfile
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
BASELINE = ("torch", "fp32")
CHUNK_IMAGES = 16


class Cell(msgspec.Struct, kw_only=True):
    """One detector under one setting, with a row per NMS recipe."""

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


class StoredManifest(msgspec.Struct):
    command: str
    created: str
    config: RunConfig
    machine: Machine
    versions: dict[str, str]
    data: DataRecord
    file_sha256: dict[str, str]
    calibration: list[str]
    cells: list[Cell]


class ChunkHeader(msgspec.Struct):
    class_names: list[str]
    recipes: list[str]

    def recipe(self, index: int) -> Recipe | None:
        return msgspec.toml.decode(self.recipes[index], type=Recipe) if self.recipes else None


def read_manifest(folder: Path) -> Manifest:
    stored, lines = read_record(folder / "manifest.json", StoredManifest), _read_lines(folder)
    recipes = _file_recipes(folder, stored, lines)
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


def _read_lines(folder: Path) -> dict[int, dict[Any, Any]]:
    if not (folder / "results.csv").exists():
        return {}
    table = read_csv(folder / "results.csv", TEXT_COLUMNS, ["row", "licence", *TEXT_COLUMNS])
    return {line["row"]: line for line in table.to_dict("records")}


def _file_recipes(
    folder: Path, stored: StoredManifest, lines: dict[int, dict[Any, Any]]
) -> dict[str, Recipe]:
    """The values that each recipe file had when it was measured. It may have changed since."""
    from_table, from_chunks = {}, {}
    for cell in stored.cells:
        chunk = _chunk_path(folder / "cells" / str(cell.number), 0)
        for index, nms in enumerate(cell.nms):
            if not nms.endswith(".toml") or nms in from_chunks:
                continue
            if chunk.exists() and (recipe := _header(chunk).recipe(index)):
                from_chunks[nms] = recipe
            elif recipe := _recipe(lines.get(cell.first_row + index, {})):
                from_table[nms] = recipe
    return from_table | from_chunks


def _planned_row(
    stored: StoredManifest, recipes: dict[str, Recipe], cell: Cell, index: int, line: dict[Any, Any]
) -> PlannedRow:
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
        setting=value_digest([stored.created, number]),  # its imports are unknown, so it is unique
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
        format_1_outcome=_outcome(fingerprint.key, line) if line else None,
    )


class Format1Row(StoredRow):
    """A row that keeps the figures that it was stored with."""

    is_read_only = True
    hash_scheme = 1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.calibration_path = self.run.path / "calibration.txt"

    def outcome(self) -> Outcome:
        return self.plan.format_1_outcome or super().outcome()

    def is_finished(self) -> bool:
        outcome = self.outcome()
        if outcome.status in ("failed", "skipped"):
            return outcome.status == "skipped"
        return not outcome.latency.samples or outcome.completed_repeats >= self.plan.repeats

    def description(self) -> Description:
        header = _header(_chunk_path(self.chunk_folder, 0))
        execution = Execution(recipe=header.recipe(self.plan.format_1_index or 0))
        return Description(class_names=header.class_names, execution=execution)

    def has_candidates(self) -> bool:
        is_staged = self.outcome().execution.recipe is not None
        return self.plan.keeps_candidates and is_staged and self.chunk_folder.is_dir()

    def candidates(self, images: Ints) -> Candidates:
        batch = self.plan.setting.batch
        step = -(-CHUNK_IMAGES // batch) * batch
        starts = np.unique(images // step * step).tolist()
        return gather_candidates((_candidates(self.chunk_folder, s) for s in starts), images)

    def calls(self) -> pd.DataFrame:
        return read_csv(self.path / "timings.csv", ["hardware"], ["repeat", "total_ms", "hardware"])

    def sweep(self) -> SweepRecord | None:
        record = super().sweep()
        if record and not record.trials:
            table = read_csv(self.path / "sweep.csv", ["method"], Trial.__struct_encode_fields__)
            lines = msgspec.json.encode(table.to_dict("records"))
            record.trials = msgspec.json.decode(lines, type=list[Trial], strict=False)
        return record

    def stands_for(self, planned: PlannedRow) -> bool:
        """Whether this row is finished and is the planned one, as far as format 1 can show."""
        was, setting = self.plan, planned.setting
        if msgspec.structs.replace(was.setting, plugins=setting.plugins) != setting:
            return False
        plugins = {Path(file).name: file_digest(file) for file in setting.plugins}
        weights = _weights_sha256(Path(setting.weights_path)) if setting.weights_path else ""
        return (
            was.fingerprint.weights == weights
            and was.fingerprint.code.items() <= plugins.items()
            and was.repeats >= planned.repeats
            and self.is_finished()
        )


def row_class(plan: PlannedRow) -> type[StoredRow]:
    """Return the class that reads a row, which may be of format 1 in a folder of any format."""
    return StoredRow if plan.format_1_index is None else Format1Row


def _weights_sha256(path: Path) -> str:
    """Format 1's hash: of a folder's own files, or of a file and its .toml and .data."""
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file())
    else:
        beside = [file for file in path.parent.iterdir() if file.name.startswith(f"{path.stem}.")]
        files = [path, *sorted(file for file in beside if file.suffix in (".toml", ".data"))]
    digests = "".join(map(file_digest, files))
    return digests if files == [path] else hashlib.sha256(digests.encode()).hexdigest()


def _outcome(key: str, line: dict[Any, Any]) -> Outcome:
    def whole(column: str) -> int | None:
        return None if math.isnan(line[column]) else int(line[column])

    def interval(name: str, unit: str = "") -> Interval:
        return Interval(*(line[f"{name}{bound}{unit}"] for bound in ("", "_low", "_high")))

    stages = {stage: line[f"{stage}_ms"] for stage in STAGES}
    return Outcome(
        key=key,
        status=line["status"],
        images=int(line["images"]),
        completed_repeats=whole("repeats") or 0,
        accuracy=Accuracy(
            ap=interval("AP"),
            metrics={name: line[name] for name in COCO_METRICS},
            change=interval("AP_change"),
            mask_ap=line["mask_AP"],
            cross_check_gap=line["cross_check_gap"],
            cross_check_images=whole("cross_check_images"),
        ),
        latency=Latency(
            p50=interval("p50", "_ms"),
            p95=interval("p95", "_ms"),
            stages={stage: ms for stage, ms in stages.items() if not math.isnan(ms)},
            images_per_s=line["images_per_s"],
            samples=whole("samples"),
            repeats=whole("repeats"),
            flags=tuple(line["flags"].split()),
            load_s=line["load_s"],
            first_call_ms=line["first_call_ms"],
            allocator=line["allocator"],
        ),
        memory=Memory(peak_mb=line["peak_mb"], gpu_peak_mb=line["gpu_peak_mb"]),
        execution=Execution(
            hardware=line["hardware"],
            provider=line["provider"],
            threads=whole("threads"),
            recipe=_recipe(line),
            parameters=whole("parameters"),
            gflops=line["gflops"],
        ),
        caveats=(Caveat("status", line["note"]),) if line["note"] else (),
    )


def _recipe(line: dict[Any, Any]) -> Recipe | None:
    if not line.get("nms_method"):
        return None
    cap = None if math.isnan(line["max_detections"]) else int(line["max_detections"])
    return Recipe(line["nms_method"], line["nms_iou"], line["score_floor"], cap)


def _chunk_path(folder: Path, start: int) -> Path:
    return folder / f"repeat1-{start:07}.npz"


def _arrays(path: Path, *names: str) -> list[Any]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return [arrays[name] for name in names]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise DetbenchError(f"{path}: is missing or damaged") from None


def _header(path: Path) -> ChunkHeader:
    return msgspec.json.decode(_arrays(path, "facts")[0].tobytes(), type=ChunkHeader)


def _candidates(folder: Path, start: int) -> BoxChunk:
    path = _chunk_path(folder, start)
    *columns, transforms = _arrays(path, *(f"candidates.{n}" for n in Packed._fields), "transforms")
    found, header = list(Packed(*columns).images()), _header(path)
    recipes = filter(None, map(header.recipe, range(len(header.recipes))))
    return msgspec.structs.replace(
        BoxChunk.of(range(start, start + len(found)), found),
        transforms=transforms.tolist(),
        score_floor=min(recipe.score_floor for recipe in recipes),
    )
