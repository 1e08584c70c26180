"""Write a row's own artifact as a bundle, and check that it gives the row's boxes."""

import io
import tempfile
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

# Neither the weights, the options nor the notes, all of which may hold a path.
MEASURED = """dataset split images groups copies AP AP_low AP_high AP_without_copies AP50 APs APm
    APl hardware device threads batch size p50_ms p50_low_ms p50_high_ms p95_ms p99_ms samples
    flags load_s peak_mb gpu_peak_mb""".split()
TEST_SHAPE = (480, 640)
BLOTCH = 40


def require_scored(row: Row) -> None:
    """Refuse a row that has no measured model behind it."""
    name = f"Row {row.number}, {row.name},"
    if not row.is_scored or row.setting.is_file:
        what = "a file of predictions" if row.setting.is_file else row.status
        raise DetbenchError(f"{name} is {what}, so there is no measured model to export")
    if row.setting.corruption:
        raise DetbenchError(f"{name} was scored on corrupted images. Export its clean row.")


def loader_of(row: Row, registry: Registry) -> Loader:
    """Return what loads a row's model, after checking that it is still the measured one."""
    require_scored(row)
    if not row.has_its_weights():
        raise DetbenchError(
            f"Row {row.number}, {row.name}, was measured with weights that are no longer at "
            f"{row.setting.weights_path}"
        )
    task = row.stored.run.task
    return Loader(row.setting, Fingerprinter(registry, task)(row.setting), task, registry)


def write_bundle(assessment: Assessment, registry: Registry, out: Path) -> Bundle:
    """Write a row with its thresholds into the empty folder `out`, if it passes its check."""
    row = assessment.row
    detector = loader_of(row, registry).load().untiled
    if cause := detector.cannot_export:
        raise Unsupported(f"Row {row.number}, {row.name}, cannot be a bundle. {cause}.")
    assert isinstance(detector, StagedDetector)
    class_map = row.stored.run.task.class_map
    names = dict(
        zip(detector.class_names, merged_names(detector.class_names, class_map), strict=True)
    )
    floors = {names[name]: floor for name, floor in detector.recipe.class_floors.items()}
    detector.class_names = [names[name] for name in detector.class_names]
    detector.recipe = replace(detector.recipe, class_floors=floors, goal=msgspec.UNSET)
    if threshold := assessment.point.as_record():
        threshold.by_class = thresholds_by_detector_class(row, assessment.point, merged=True)

    # A link or a mount point cannot be replaced, so the bundle is built inside it and moved up.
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
            measured={name: columns[name] for name in MEASURED}
            | {"versions": row.plan.fingerprint.versions},
        )
        write_record(folder / bundle.FILE, record)
        del detector
        copy = _opened(folder, row, registry)
        record.check = require_agreement(copy.detector, row)
        _write_test(copy.untiled, folder / "test")
        write_record(folder / bundle.FILE, record)
        # bundle.json is what makes a folder a bundle, so it comes last.
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == bundle.FILE):
            entry.rename(out / entry.name)
    return record


def _opened(folder: Path, row: Row, registry: Registry) -> Loaded:
    """As a user will open it: with none of the row's own weights, options or task."""
    name, weights = registry.read_entry(str(folder))
    # The input size is baked into the bundle's graphs, so it is not passed again.
    axes = row.setting.values_on(axis for axis in LOADING_AXES if axis.name != "size")
    setting = Setting(detector=name, weights=weights, weights_path=weights, **axes)
    task = Task()
    return Loader(setting, Fingerprinter(registry, task)(setting), task, registry).load()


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
