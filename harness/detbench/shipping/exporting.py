"""Write a row's own artifact as a bundle, and check that it gives the row's boxes."""

import io
import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from PIL import Image

from detbench.analysis.thresholds import Goal, Outcomes, parse_goal
from detbench.core.errors import DetbenchError, Unsupported
from detbench.core.files import read_record, write_file, write_record
from detbench.datasets.classes import merged_names
from detbench.decide.sweep import Replay
from detbench.plugin import bundle
from detbench.plugin.bundle import Bundle, Threshold
from detbench.plugin.detector import Detector, StagedDetector
from detbench.plugin.fingerprint import Fingerprinter
from detbench.plugin.loading import Loaded, Loader
from detbench.plugin.registry import Registry
from detbench.plugin.setting import Setting, Task
from detbench.results.row import Row
from detbench.results.table import columns_of
from detbench.shipping.agreement import require_agreement
from detbench.suppression.methods import BUILT_IN_METHODS
from detbench.suppression.recipe import Recipe

# Neither the weights, the options nor the notes, all of which may hold a path.
MEASURED = """dataset split images groups copies AP AP_low AP_high AP_without_copies AP50 APs APm
    APl hardware device threads batch size p50_ms p50_low_ms p50_high_ms p95_ms p99_ms samples
    flags load_s peak_mb gpu_peak_mb""".split()
TEST_SHAPE, BLOTCH = (480, 640), 40


def loader_of(row: Row, registry: Registry) -> Loader:
    name, task = f"Row {row.number}, {row.name},", row.stored.run.task
    if not row.is_scored or row.setting.is_file:
        what = "a file of predictions" if row.setting.is_file else row.status
        raise DetbenchError(f"{name} is {what}, so there is no measured model to export")
    if row.setting.corruption:
        raise DetbenchError(f"{name} was scored on spoilt images. Export its clean row.")
    weights = row.setting.weights_path
    if row.weights_have_changed() or (weights and not os.path.exists(weights)):
        raise DetbenchError(f"{name} was measured with weights that are no longer at {weights}")
    return Loader(row.setting, Fingerprinter(registry, task)(row.setting), task, registry)


def require_exportable(row: Row, cause: str) -> None:
    recipe = row.execution.recipe
    if recipe and all(method.name != recipe.method for method in BUILT_IN_METHODS):
        cause = cause or f"Its NMS method, {recipe.method}, is a plugin's"
    if cause:
        raise Unsupported(f"Row {row.number}, {row.name}, cannot be bundled. {cause}.")


def write_bundle(row: Row, registry: Registry, out: Path) -> Bundle:
    """`out` appears only once it is whole and has passed its check."""
    detector = loader_of(row, registry).load().untiled
    require_exportable(row, detector.cannot_export)
    assert isinstance(detector, StagedDetector)
    threshold, class_map = _threshold(row, registry), row.stored.run.task.class_map
    names = dict(
        zip(detector.class_names, merged_names(detector.class_names, class_map), strict=True)
    )
    floors = {names[name]: floor for name, floor in detector.recipe.class_floors.items()}
    detector.class_names = [names[name] for name in detector.class_names]
    detector.recipe = replace(detector.recipe, class_floors=floors)
    if threshold:
        threshold.by_class = {names[name]: floor for name, floor in threshold.by_class.items()}

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".detbench-") as scratch:
        detector.save(folder := Path(scratch, "bundle"))
        columns = columns_of(row)
        record = Bundle(
            name=row.setting.detector,
            licence=row.plan.licence,
            runtime=row.setting.runtime,
            precision=row.setting.precision,
            tile=row.setting.tile,
            threshold=threshold,
            measured={name: columns[name] for name in MEASURED}
            | {"versions": row.plan.fingerprint.versions},
        )
        write_record(folder / bundle.FILE, record)
        del detector
        copy = _opened(folder, row, registry)
        record.check = require_agreement(copy.detector, row)
        _write_test(copy.untiled, folder / "test")
        write_record(folder / bundle.FILE, record)
        if out.exists():
            out.rmdir()
        folder.rename(out)
    return record


def _opened(folder: Path, row: Row, registry: Registry) -> Loaded:
    """As a user will open it: with none of the row's own weights, options or task."""
    name, weights = registry.read_entry(str(folder))
    kept = ("device", "runtime", "precision", "threads", "batch", "tile")
    how = {field: getattr(row.setting, field) for field in kept}
    setting = Setting(detector=name, weights=weights, weights_path=weights, **how)
    task = Task()
    return Loader(setting, Fingerprinter(registry, task)(setting), task, registry).load()


def _threshold(row: Row, registry: Registry) -> Threshold | None:
    """That of the row's sweep, if that kept the row's recipe; else it is swept for now."""
    record = row.stored.sweep()
    goal = parse_goal(record.goal) if record else Goal()
    if record and not record.clear:
        recipe = read_record(row.stored.recipe_path, Recipe)
    else:
        try:
            replay = Replay(row, registry) if row.has_candidates else None
        except DetbenchError:  # too few images to hold any out
            replay = None
        if replay is None:
            score = Outcomes.of(row.evaluate(row.basis)).threshold(goal)
            return None if np.isnan(score) else Threshold(score=score, goal=str(goal))
        record, recipe = replay.choose(replay.measured, goal, per_class=False)
    point = record.points[0]
    if point.threshold is None:
        return None
    return Threshold(
        score=point.threshold,
        goal=record.goal,
        by_class=recipe.class_floors,
        precision=point.precision,
        recall=point.recall,
    )


def _write_test(detector: Detector, folder: Path) -> None:
    """A made-up image, and what the graphs and the recipe give for it."""
    assert isinstance(detector, StagedDetector)
    blotches = np.random.default_rng(0).integers(
        0, 256, (*np.divide(TEST_SHAPE, BLOTCH).astype(int), 3)
    )
    image = blotches.astype(np.uint8).repeat(BLOTCH, 0).repeat(BLOTCH, 1)
    Image.fromarray(image).save(picture := io.BytesIO(), "PNG")
    write_file(folder / "image.png", picture.getvalue())
    [outputs] = detector.forward(detector.preprocess([image]))
    arrays: dict[str, Any] = {
        name: values.numpy() if hasattr(values, "numpy") else values
        for name, values in outputs.items()
    }
    np.savez_compressed(folder / "outputs.npz", **arrays)
    [found] = detector.predict([image])
    columns = {name: getattr(found, name).tolist() for name in ("xyxy", "scores", "labels")}
    write_file(folder / "boxes.json", msgspec.json.encode(columns))
