"""The one way from a `Setting` to a detector, for workers and for users' own processes."""

import dataclasses
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from msgspec.structs import replace

from detbench.core.downloads import cache_folder
from detbench.core.errors import DetbenchError, Unsupported
from detbench.core.files import read_record, value_digest, write_record
from detbench.core.images import read_image
from detbench.core.machine import default_threads
from detbench.core.telemetry import opt_out
from detbench.data.classes import merged_labels
from detbench.models.bundle_record import bundle_in
from detbench.models.detector import Detector, StagedDetector
from detbench.models.fingerprint import Fingerprint
from detbench.models.imports import Import, ImportLog, versions_of
from detbench.models.registry import Registry
from detbench.models.secrets import secrets_in
from detbench.models.setting import GRAPH_AXES, NATIVE, Setting, Task
from detbench.models.specs import LoadOptions, Prepared, RuntimeOptions
from detbench.models.wrappers import MergedDetector, TiledDetector

OWN_NMS = "A plain detector does its own NMS"
ANY, IMPORTS = "any size", "imports.json"


@dataclass(frozen=True)
class Loaded:
    """A detector under a setting, and what loading it showed."""

    detector: Detector
    prepared: Prepared | None
    """`None` for a plain detector, which brings its own runtime."""
    imports: ImportLog
    source: Callable[[], Detector]
    """Gives the detector as its plugin loads it, which for an export means loading that again."""
    has_exported: bool = False
    in_each_tile: Detector | None = None

    @property
    def untiled(self) -> Detector:
        return self.in_each_tile or self.detector


@contextmanager
def _blaming(cause: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        error.cause = error.cause or cause
        raise


class Loader:
    """Loads one resolved setting in this process. Raises `Unsupported` if it cannot work.

    Under a runtime that exports, the detector is saved to the cache, and that copy is what runs.
    Once it is there, no framework is imported. Without `shares_exports`, no other process's exports
    are used, nor does any use this one's.
    """

    def __init__(
        self,
        setting: Setting,
        fingerprint: Fingerprint,
        task: Task,
        registry: Registry,
        shares_exports: bool = True,
    ) -> None:
        self._setting, self._fingerprint, self._task = setting, fingerprint, task
        self._registry, self._spec = registry, registry.detector(setting.detector)
        self._runtime = registry.runtime(setting.runtime)
        self._process = None if shares_exports else (os.getpid(), psutil.Process().create_time())
        self._imports = ImportLog(registry.plugin_of(self._spec).files())

    def load(self) -> Loaded:
        with _blaming("runtime"):
            loaded = self._load()
        setting, detector, class_map = self._setting, loaded.detector, self._task.class_map
        if not setting.tile or setting.is_untrained:
            return loaded
        if class_map and isinstance(detector, StagedDetector):
            detector = MergedDetector(detector, class_map)
        tiled = TiledDetector(detector, setting.tile, setting.batch)
        return dataclasses.replace(loaded, detector=tiled, in_each_tile=loaded.detector)

    def _load(self) -> Loaded:
        setting, runtime = self._setting, self._runtime
        opt_out()
        for name, value in runtime.environment.items():
            os.environ.setdefault(name, value)
        if setting.device != "cpu":  # fp32 means fp32, also in TensorRT
            os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
        if runtime.export and not runtime.missing() and (saved := self._saved()):
            return self._prepared(saved, self._options(), self.source)
        detector = self.source()
        if not isinstance(detector, StagedDetector):
            with _blaming("plain"):
                return self._plain(detector)
        is_saved = bundle_in(Path(setting.weights_path or os.devnull)) is not None
        if is_saved:  # the runtime's extra would bring torch along
            runtime = dataclasses.replace(runtime, extra="")
        if missing := runtime.missing(() if is_saved else runtime.requires_to_export):
            raise Unsupported(missing)
        options = self._options(detector)
        exported = runtime.export(detector, options) if runtime.export else None
        if exported is None or (exported is detector and is_saved):
            return self._prepared(detector, options, lambda: detector)
        saved = self._save(exported)
        loaded = self._prepared(saved, self._options(), self.source)
        return dataclasses.replace(loaded, has_exported=True)

    def source(self) -> Detector:
        """The detector as its plugin loads it, before any runtime."""
        setting = self._setting
        with _blaming("detector"):
            detector = self._spec.load(self._load_options(setting.weights_path, setting.size))
        if not isinstance(detector, Detector):
            raise DetbenchError(f"load gave a {type(detector).__name__}, not a detbench.Detector")
        if opencv := sys.modules.get("cv2"):
            opencv.setNumThreads(setting.threads)
        self._imports.update()
        return detector

    def _load_options(self, weights: str | Path, size: int | None) -> LoadOptions:
        setting = self._setting
        return LoadOptions(
            weights=Path(weights) if weights else None,
            published=bool(setting.weights_path) and not setting.weights,
            device=setting.device,
            threads=setting.threads,
            size=size,
            class_names=self._task.class_names,
            max_detections=self._task.max_detections,
            options=setting.options | secrets_in(setting.options),
            card=setting.card,
            backbone=self._spec.backbone,
        )

    def _plain(self, detector: Detector) -> Loaded:
        setting, spec, class_map = self._setting, self._spec, self._task.class_map
        if self._runtime is not self._registry.runtime(spec.runtime) or setting.precision != "fp32":
            raise Unsupported(f"{spec.name} is a plain detector, which brings its own runtime")
        if setting.nms != NATIVE:
            raise Unsupported(OWN_NMS)
        merged = MergedDetector(detector, class_map) if class_map else detector
        return Loaded(merged, None, self._imports, lambda: detector)

    def _prepared(
        self, detector: StagedDetector, options: RuntimeOptions, source: Callable[[], Detector]
    ) -> Loaded:
        prepared, task = self._runtime.prepare(detector, options), self._task
        detector.networks = dict(prepared.networks)
        detector.nms_methods = self._registry.nms_methods
        if task.class_map:
            detector.merged_labels = merged_labels(detector.class_names, task.class_map)
        recipe = detector.recipe.with_room_for(task.max_detections)
        detector.recipe = self._setting.recipe_for(recipe)
        return Loaded(detector, prepared, self._imports, source, prepared.exported)

    def _options(self, source: StagedDetector | None = None) -> RuntimeOptions:
        setting, calibration = self._setting, self._setting.calibration
        cache = self._graph_folder(source) if source else self._saved_folder(setting.size)
        return RuntimeOptions(
            device=setting.device,
            precision=setting.precision,
            threads=setting.threads or default_threads(),
            batch=setting.batch,
            cache=cache if source else cache.with_name(f"{cache.name}-engines"),
            calibration=partial(map, read_image, calibration) if calibration else None,
            calibration_key=value_digest(
                [self._fingerprint.calibration, setting.size, setting.options]
            ),
        )

    def _graph_folder(self, detector: StagedDetector) -> Path:
        """Keyed by all that the graphs depend on, whatever runtime then reads them."""
        setting, known = self._setting, self._fingerprint
        has_options = setting.options.keys() - set(detector.preprocess_options)
        left_to_runtime = ["runtime", "precision", *["size"] * detector.networks_ignore_size]
        key = (
            (setting.detector, bool(setting.weights), setting.card),
            setting.values_on(axis for axis in GRAPH_AXES if axis.name not in left_to_runtime),
            (list(detector.class_names), self._task.max_detections, setting.device == "cpu"),
            (known.weights, known.options if has_options else "", known.code),
            versions_of(("detbench", *self._spec.requires)),
            {name: found.content for name, found in self._local_imports().items()},
            self._process,
        )
        return cache_folder() / "exports" / value_digest(key)

    def _local_imports(self) -> dict[str, Import]:
        """What a plugin may have imported. Which of detbench's own are loaded is left out."""
        if self._registry.plugin_of(self._spec).built_in:
            return {}
        ours = {
            "detbench",
            *(plugin.module for plugin in self._registry.plugins if plugin.built_in),
        }
        imports = self._imports.imports.items()
        return {name: found for name, found in imports if name.partition(".")[0] not in ours}

    def _saved_folder(self, size: int | str | None) -> Path:
        """Keyed by what is known before loading."""
        setting = self._setting
        how = setting.values_on(GRAPH_AXES) | {"size": size, "card": setting.card}
        known = replace(self._fingerprint, setting=setting.detector, recipe="", revision=0).key
        return (
            cache_folder()
            / "exports"
            / value_digest(
                [known, how, setting.device == "cpu", bool(setting.weights), self._process]
            )
        )

    def _saved(self) -> StagedDetector | None:
        """The copy in the cache, unless it is damaged or its plugin's imports have changed."""
        size = self._setting.size
        own, shared = self._saved_folder(size), self._saved_folder(ANY)
        for folder, given in [(own, None), (shared, size)] if size else [(own, None)]:
            if (folder / IMPORTS).exists():
                try:
                    imports = read_record(folder / IMPORTS, dict[str, Import])
                    if not any(found.is_outdated(name) for name, found in imports.items()):
                        self._imports.imports |= imports
                        return self._opened(folder, given)
                except DetbenchError:
                    pass
                shutil.rmtree(folder, ignore_errors=True)
        return None

    def _save(self, exported: StagedDetector) -> StagedDetector:
        size = self._setting.size
        takes_any = size and exported.networks_ignore_size and not self._setting.is_int8
        folder = self._saved_folder(ANY if takes_any else size)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            exported.save(whole := Path(scratch, "model"))
            write_record(whole / IMPORTS, self._local_imports())
            with suppress(OSError):  # another process has just saved the same
                whole.rename(folder)
        return self._opened(folder, size if takes_any else None)

    def _opened(self, folder: Path, size: int | None) -> StagedDetector:
        name, _ = self._registry.read_entry(str(folder))
        detector = self._registry.detector(name).load(self._load_options(folder, size))
        assert isinstance(detector, StagedDetector)
        return detector
