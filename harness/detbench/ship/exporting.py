"""Write a row's model as a bundle, and check that the bundle gives the row's boxes.

A row is one detector measured with one set of settings. A bundle is a self-contained folder with
the very model files that were measured, their pre- and postprocessing, and a score threshold.
docs/bundles.md describes its files.
"""

import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from PIL import Image

from detbench.core.errors import DetbenchError, Unsupported
from detbench.core.files import SCRATCH_PREFIX, naming, write_file, write_record
from detbench.data.classes import merged_names
from detbench.decide.assessment import Assessment, thresholds_by_detector_class
from detbench.models import bundle_record as bundle
from detbench.models.bundle_record import Bundle
from detbench.models.detector import Detector, StagedDetector
from detbench.models.fingerprint import Fingerprinter
from detbench.models.loader import Loaded, Loader
from detbench.models.registry import Registry
from detbench.models.setting import LOADING_AXES, Setting, Task
from detbench.runs.row import Row
from detbench.runs.table import columns_of
from detbench.ship.agreement import require_agreement

# The result columns that a bundle records. The weights, options and notes are left out, because
# they may hold a local path.
RECORDED_COLUMNS = """dataset split images groups copies AP AP_low AP_high AP_without_copies AP50
    APs APm APl hardware device threads batch size p50_ms p50_low_ms p50_high_ms p95_ms p99_ms
    samples flags load_s peak_mb gpu_peak_mb""".split()
# Set by judgement: the test image's rows and columns of coloured squares.
TEST_GRID_SQUARES = (12, 16)
TEST_SQUARE_PIXELS = 40  # set by judgement: this makes the image 640x480


def require_scored(row: Row) -> None:
    """Refuse a row that has no measured model behind it."""
    name = f"Row {row.number}, {row.name},"
    if not row.is_scored or row.setting.is_file:
        what = "a file of predictions" if row.setting.is_file else row.status
        raise DetbenchError(f"{name} is {what}, so there is no measured model to export")
    if row.setting.corruption:
        raise DetbenchError(f"{name} was scored on corrupted images. Export its clean row.")


def loader_of(row: Row, registry: Registry) -> Loader:
    """Return the loader of a row's model, after checking that its weights have not changed."""
    require_scored(row)
    if not row.has_its_weights():
        raise DetbenchError(
            f"Row {row.number}, {row.name}, was measured with weights that are no longer at "
            f"{row.setting.weights_path}"
        )
    task = row.stored.run.task
    return Loader(row.setting, Fingerprinter(registry, task)(row.setting), task, registry)


def _merged_floors(detector: StagedDetector, merged: Sequence[str]) -> dict[str, float]:
    """Return the recipe's score thresholds by class, under the classes' names in `merged`.

    A bundle knows only the merged names, so classes that were merged must share a threshold.
    """
    floors: dict[str, float | None] = {}
    for own_name, name in zip(detector.class_names, merged, strict=True):
        floor = detector.recipe.class_floors.get(own_name)
        if floors.setdefault(name, floor) != floor:
            raise Unsupported(
                f"The recipe's class_floors differ among the classes that are merged into {name}. "
                "Give them one value, and measure the row again."
            )
    return {name: floor for name, floor in floors.items() if floor is not None}


def write_bundle(assessment: Assessment, registry: Registry, out: Path) -> Bundle:
    """Write the assessed row and its score thresholds into the empty folder `out`.

    The bundle is loaded again and compared with the row first. If that fails, `out` stays empty.
    """
    row = assessment.row
    # Only the model inside any tiling is saved. The tile setting goes into bundle.json.
    detector = loader_of(row, registry).load().untiled
    if cause := detector.cannot_export:
        raise Unsupported(f"Row {row.number}, {row.name}, cannot be a bundle. {cause}.")
    assert isinstance(detector, StagedDetector)
    # The bundle reports the class names that the row was scored under, after any class map.
    scored_names = merged_names(detector.class_names, row.stored.run.task.class_map)
    class_floors = _merged_floors(detector, scored_names)
    detector.class_names = list(scored_names)
    # A recipe's `goal` marks its thresholds as the ones to ship. Here, bundle.json holds those.
    detector.recipe = replace(detector.recipe, class_floors=class_floors, goal=msgspec.UNSET)
    # There is no threshold if none of the row's boxes is right. Its `by_class` uses the dataset's
    # class names, and is translated to those that the bundle reports.
    if threshold := assessment.point.as_record():
        threshold.by_class = thresholds_by_detector_class(row, assessment.point, merged=True)

    # `out` may be a link or a mount point, which cannot be replaced, so the bundle is built inside
    # it and moved up. `naming` makes a failed write name `out` instead of the scratch folder.
    with (
        tempfile.TemporaryDirectory(dir=out, prefix=SCRATCH_PREFIX) as scratch,
        naming(out, folder := Path(scratch, "bundle").absolute()),
    ):
        detector.save(folder)
        columns = columns_of(row)
        record = Bundle(
            name=row.setting.detector,
            licence=row.plan.licence,
            runtime=row.setting.runtime,
            precision=row.setting.precision,
            tile=row.setting.tile or None,
            model_id=row.plan.model_id,
            threshold=threshold,
            terms={result.term.text: result.status for result in assessment.results},
            measured={name: columns[name] for name in RECORDED_COLUMNS}
            | {"versions": row.plan.fingerprint.versions},
        )
        write_record(folder / bundle.FILE, record)
        del detector  # free the model's memory before its copy is loaded
        reloaded = _load_bundle(folder, row, registry)
        # The check includes any tiling, as the row did. The test case covers only the model.
        record.check = require_agreement(reloaded.detector, row)
        _write_test_case(reloaded.untiled, folder / "test")
        write_record(folder / bundle.FILE, record)
        # bundle.json is what makes a folder a bundle, so it comes last.
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == bundle.FILE):
            entry.rename(out / entry.name)
    return record


def _load_bundle(folder: Path, row: Row, registry: Registry) -> Loaded:
    """Load a bundle as a user would, without the row's own weights, options or task."""
    name, weights = registry.read_entry(str(folder))
    # The input size is baked into the bundle's graphs, so it is not passed again.
    axes = row.setting.values_on(axis for axis in LOADING_AXES if axis.name != "size")
    setting = Setting(detector=name, weights=weights, weights_path=weights, **axes)
    task = Task()
    return Loader(setting, Fingerprinter(registry, task)(setting), task, registry).load()


def _write_test_case(detector: Detector, folder: Path) -> None:
    """Write a synthetic image with its raw network outputs and final boxes.

    Someone who ports the bundle to another language can check each stage against these files.
    """
    assert isinstance(detector, StagedDetector)
    colours = np.random.default_rng(0).integers(0, 256, (*TEST_GRID_SQUARES, 3)).astype(np.uint8)
    image = colours.repeat(TEST_SQUARE_PIXELS, 0).repeat(TEST_SQUARE_PIXELS, 1)
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "PNG")
    write_file(folder / "image.png", encoded.getvalue())
    [outputs] = detector.forward(detector.preprocess([image]))
    arrays: dict[str, Any] = {
        name: values.numpy() if hasattr(values, "numpy") else values
        for name, values in outputs.items()
    }
    np.savez_compressed(folder / "outputs.npz", **arrays)
    [detections] = detector.predict([image])
    columns = {name: getattr(detections, name).tolist() for name in ("xyxy", "scores", "labels")}
    write_file(folder / "boxes.json", msgspec.json.encode(columns))
