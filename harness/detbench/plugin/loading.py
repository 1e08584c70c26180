"""The one way from a `Setting` to a detector, for workers and for users' own processes."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from msgspec.structs import replace

from detbench.core.digests import value_digest
from detbench.core.downloads import cache_folder
from detbench.core.errors import DetbenchError, Unsupported, some_of, suggestion
from detbench.core.files import read_record
from detbench.core.images import read_image
from detbench.core.machine import default_threads
from detbench.core.telemetry import opt_out
from detbench.datasets.classes import merged_labels
from detbench.plugin.detector import Detector, StagedDetector
from detbench.plugin.fingerprint import Fingerprint
from detbench.plugin.imports import ImportLog, versions_of
from detbench.plugin.merged import MergedDetector
from detbench.plugin.registry import Registry
from detbench.plugin.setting import NATIVE, PRECISIONS, Setting, Task, secrets_in
from detbench.plugin.specs import DetectorSpec, LoadOptions, Prepared, RuntimeOptions
from detbench.suppression.recipe import Recipe

OWN_NMS = "A plain detector does its own NMS"


def resolve(request: Setting, registry: Registry) -> Setting:
    """Check a setting's names, read its recipe file, and fill in what it leaves open."""
    spec, weights = registry.detector(request.detector), Path(request.weights).expanduser()
    if spec.identify and request.weights and not request.is_untrained and weights.exists():
        spec = registry.detector(spec.identify(weights.absolute()))
    if request.precision not in PRECISIONS:
        raise DetbenchError(
            f"Unknown precision {request.precision!r}. Choose from {', '.join(PRECISIONS)}."
        )
    setting = replace(
        with_recipe_file(request),
        detector=spec.name,
        options={key: value for key, value in request.options.items() if spec.takes(key)},
        runtime=registry.runtime(request.runtime or spec.runtime).name,
        threads=request.threads or default_threads(),
    )
    registry.nms_method(setting.recipe_for(Recipe()).method)
    return setting


def require_takers(keys: Iterable[str], specs: Sequence[DetectorSpec]) -> None:
    """Refuse an option that none of these detectors takes."""
    for key in keys:
        if not any(spec.takes(key) for spec in specs):
            known = [option for spec in specs for option in spec.options or ()]
            names = some_of([spec.name for spec in specs]) or "this run"
            raise DetbenchError(f"--option {key}: is no option of {names}.{suggestion(key, known)}")


def with_recipe_file(setting: Setting) -> Setting:
    """Copy a recipe file's values into the setting, so that later edits cannot change it."""
    if setting.recipe is not None or not setting.nms.endswith(".toml"):
        return setting
    return replace(setting, recipe=read_record(Path(setting.nms).expanduser(), Recipe))


@dataclass(frozen=True)
class Loaded:
    """A detector under a setting, and what loading it showed."""

    detector: Detector
    prepared: Prepared | None
    """`None` for a plain detector, which brings its own runtime."""
    imports: ImportLog


def load(
    setting: Setting,
    fingerprint: Fingerprint,
    task: Task,
    registry: Registry,
    shares_exports: bool = True,
) -> Loaded:
    """Load a resolved setting in this process. Raises `Unsupported` if it cannot work.

    Without `shares_exports`, no other process's exports are used, nor does any use this one's.
    """
    spec, runtime = registry.detector(setting.detector), registry.runtime(setting.runtime)
    opt_out()
    for name, value in runtime.environment.items():
        os.environ.setdefault(name, value)
    detector = spec.load(
        LoadOptions(
            weights=Path(setting.weights_path) if setting.weights_path else None,
            published=bool(setting.weights_path) and not setting.weights,
            device=setting.device,
            threads=setting.threads,
            size=setting.size,
            class_names=task.class_names,
            max_detections=task.max_detections,
            options=setting.options | secrets_in(setting.options),
        )
    )
    if not isinstance(detector, Detector):
        raise DetbenchError(f"load gave a {type(detector).__name__}, not a detbench.Detector")
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(setting.threads)
    imports = ImportLog(registry.plugin_of(spec).files())
    imports.update()
    if not isinstance(detector, StagedDetector):
        if runtime is not registry.runtime(spec.runtime) or setting.precision != "fp32":
            raise Unsupported(f"{spec.name} is a plain detector, which brings its own runtime")
        if setting.nms != NATIVE:
            raise Unsupported(OWN_NMS)
        merged = MergedDetector(detector, task.class_map) if task.class_map else detector
        return Loaded(merged, None, imports)

    if missing := runtime.missing():
        raise Unsupported(missing)
    export_key = [
        _network_identity(setting, fingerprint, detector, spec),
        task.max_detections,
        {} if registry.plugin_of(spec).built_in else _local_code(imports, registry),
        None if shares_exports else (os.getpid(), psutil.Process().create_time()),
    ]
    prepared = runtime.prepare(
        detector,
        RuntimeOptions(
            device=setting.device,
            precision=setting.precision,
            threads=setting.threads or default_threads(),
            batch=setting.batch,
            cache=cache_folder() / "exports" / value_digest(export_key),
            calibration=partial(map, read_image, setting.calibration)
            if setting.calibration
            else None,
            calibration_key=value_digest([fingerprint.calibration, setting.size]),
        ),
    )
    detector.networks = dict(prepared.networks)
    detector.nms_methods = registry.nms_methods
    detector.merged_labels = merged_labels(detector.class_names, task.class_map)
    detector.recipe = setting.recipe_for(detector.recipe.with_room_for(task.max_detections))
    return Loaded(detector, prepared, imports)


def _network_identity(
    setting: Setting, fingerprint: Fingerprint, detector: StagedDetector, spec: DetectorSpec
) -> object:
    """The part of the fingerprint that an export depends on, whatever runtime then reads it."""
    return (
        (setting.detector, bool(setting.weights), setting.batch, list(detector.class_names)),
        None if detector.networks_ignore_size else setting.size,
        (fingerprint.weights, fingerprint.options, fingerprint.code),
        versions_of(("detbench", *spec.requires)),
    )


def _local_code(imports: ImportLog, registry: Registry) -> dict[str, str]:
    """What a plugin may have imported. Which of detbench's own modules are loaded is left out."""
    ours = {"detbench", *(plugin.module for plugin in registry.plugins if plugin.built_in)}
    return {
        name: imported.content
        for name, imported in imports.imports.items()
        if name.partition(".")[0] not in ours
    }
