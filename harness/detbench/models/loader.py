"""Load a detector for a `Setting`. Workers and `load_detector` both load through this module.

A plain detector has only `predict`, and brings its own runtime and NMS. A staged detector exposes
its networks, so a runtime can export and replace them. Exports are cached at two levels: a graph
folder holds graphs that several runtimes can share, and a saved folder holds a whole exported
detector that opens without its framework.

A bundle is a model that is exported already: the folder that `detbench export` writes.
"""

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
ANY_SIZE = "any size"  # stands for the size in the key of an export that serves every input size
IMPORTS_FILE = "imports.json"


@dataclass(frozen=True)
class Loaded:
    """A detector that is ready to run under one setting, with facts from loading it."""

    detector: Detector
    prepared: Prepared | None
    """`None` for a plain detector, which brings its own runtime."""
    imports: ImportLog
    source: Callable[[], Detector]
    """Returns the detector as its plugin loads it. For an export, that means loading it again."""
    has_exported: bool = False
    """Whether an export was made during this load, rather than found in the cache."""
    in_each_tile: Detector | None = None
    """If `detector` is tiled, the detector that runs on each tile."""

    @property
    def untiled(self) -> Detector:
        """The detector without any tiling around it."""
        return self.in_each_tile or self.detector


@contextmanager
def _unsupported_because(cause: str) -> Iterator[None]:
    """Label an `Unsupported` error with the part of the setting at fault, unless it has a label.

    A search uses the label to rule out other settings that would fail in the same way.
    """
    try:
        yield
    except Unsupported as error:
        error.cause = error.cause or cause
        raise


class Loader:
    """Loads one resolved setting in this process, or raises `Unsupported` if it cannot work.

    Under a runtime that exports, the detector is saved to the cache, and that copy is what runs.
    Once the copy exists, no framework is imported. With `shares_exports=False`, this process
    neither uses other processes' exports nor offers them its own.
    """

    def __init__(
        self,
        setting: Setting,
        fingerprint: Fingerprint,
        task: Task,
        registry: Registry,
        shares_exports: bool = True,
    ) -> None:
        """Look up the setting's detector and runtime. Nothing is loaded until `load`."""
        self._setting = setting
        self._fingerprint = fingerprint
        self._task = task
        self._registry = registry
        self._spec = registry.detector(setting.detector)
        self._runtime = registry.runtime(setting.runtime)
        # As part of each cache key, this makes the exports private to the process.
        self._process = None if shares_exports else (os.getpid(), psutil.Process().create_time())
        self._imports = ImportLog(registry.plugin_of(self._spec).files())

    def load(self) -> Loaded:
        """Load the detector, prepare it for its runtime, and tile it if the setting asks."""
        setting = self._setting
        if setting.tile and setting.is_untrained:
            # An untrained row times single calls of the networks, which a tiled row would exceed.
            raise Unsupported("Tiles cannot be timed with untrained weights")
        with _unsupported_because("runtime"):
            loaded = self._load_untiled()
        if not setting.tile:
            return loaded
        detector = loaded.detector
        if self._task.class_map and isinstance(detector, StagedDetector):
            # `_prepared` merged the classes only within NMS. Tiles are merged by class name, so
            # the names must be merged too. A plain detector was wrapped in `_plain`.
            detector = MergedDetector(detector, self._task.class_map)
        tiled = TiledDetector(detector, setting.tile, setting.batch)
        return dataclasses.replace(loaded, detector=tiled, in_each_tile=loaded.detector)

    def _load_untiled(self) -> Loaded:
        """Open the cached export if there is one. Otherwise load the detector, and export it."""
        setting = self._setting
        runtime = self._runtime
        opt_out()
        for name, value in runtime.environment.items():
            os.environ.setdefault(name, value)
        if setting.device != "cpu":  # Keep fp32 from silently running as TF32, also in TensorRT.
            os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
        if runtime.export and not runtime.missing() and (saved := self._find_saved()):
            return self._prepared(saved, self._runtime_options(), self.source)
        detector = self.source()
        if not isinstance(detector, StagedDetector):
            with _unsupported_because("plain"):
                return self._plain(detector)
        # Without weights, `os.devnull` stands in, as an empty path would mean the current folder.
        is_bundle = bundle_in(Path(setting.weights_path or os.devnull)) is not None
        if is_bundle:  # Do not advise the runtime's pip extra, which would install torch too.
            runtime = dataclasses.replace(runtime, extra="")
        if missing := runtime.missing(() if is_bundle else runtime.requires_to_export):
            raise Unsupported(missing)
        options = self._runtime_options(detector)
        exported = runtime.export(detector, options) if runtime.export else None
        # There is nothing to save if the runtime cannot export the detector as a whole (`None`),
        # or if it returns a bundle unchanged, because a bundle's files can run where they are.
        if exported is None or (exported is detector and is_bundle):
            return self._prepared(detector, options, lambda: detector)
        loaded = self._prepared(self._save(exported), self._runtime_options(), self.source)
        return dataclasses.replace(loaded, has_exported=True)

    def source(self) -> Detector:
        """Load and return the detector as its plugin gives it, before any runtime is applied."""
        setting = self._setting
        with _unsupported_because("detector"):
            detector = self._spec.load(self._load_options(setting.weights_path, setting.size))
        if not isinstance(detector, Detector):
            raise DetbenchError(f"load gave a {type(detector).__name__}, not a detbench.Detector")
        if opencv := sys.modules.get("cv2"):
            opencv.setNumThreads(setting.threads)
        self._imports.update()
        return detector

    def _load_options(self, weights: str | Path, size: int | None) -> LoadOptions:
        """Return the options for a plugin's `load`, with secrets read from the environment."""
        setting = self._setting
        return LoadOptions(
            weights=Path(weights) if weights else None,
            # `weights` is what the user asked for, and `weights_path` is the file on disk. A file
            # that the user did not name holds the detector's published weights.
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
        """Accept a plain detector, unless the setting needs another runtime, precision or NMS."""
        setting = self._setting
        spec = self._spec
        class_map = self._task.class_map
        if self._runtime is not self._registry.runtime(spec.runtime) or setting.precision != "fp32":
            raise Unsupported(f"{spec.name} is a plain detector, which brings its own runtime")
        if setting.nms != NATIVE:
            raise Unsupported(OWN_NMS)
        merged = MergedDetector(detector, class_map) if class_map else detector
        return Loaded(merged, None, self._imports, lambda: detector)

    def _prepared(
        self, detector: StagedDetector, options: RuntimeOptions, source: Callable[[], Detector]
    ) -> Loaded:
        """Give a staged detector the runtime's networks, and the setting's NMS and class map."""
        task = self._task
        prepared = self._runtime.prepare(detector, options)
        detector.networks = dict(prepared.networks)
        detector.nms_methods = self._registry.nms_methods
        if task.class_map:
            detector.merged_labels = merged_labels(detector.class_names, task.class_map)
        recipe = detector.recipe.with_room_for(task.max_detections)
        detector.recipe = self._setting.recipe_for(recipe)
        return Loaded(detector, prepared, self._imports, source, prepared.exported)

    def _runtime_options(self, source: StagedDetector | None = None) -> RuntimeOptions:
        """Return the options to export `source`, or without `source` to run the saved export."""
        setting = self._setting
        if source:
            cache = self._graph_folder(source)
        else:
            cache = Path(f"{self._saved_folder(setting.size)}-engines")
        images = setting.calibration
        return RuntimeOptions(
            device=setting.device,
            precision=setting.precision,
            threads=setting.threads or default_threads(),
            batch=setting.batch,
            cache=cache,
            calibration=partial(map, read_image, images) if images else None,
            calibration_key=value_digest(
                [self._fingerprint.calibration, setting.size, setting.options]
            ),
        )

    def _graph_folder(self, detector: StagedDetector) -> Path:
        """Return the cache folder for a detector's graphs, keyed by all that they depend on.

        The runtime and the precision are not in the key, so they share the graphs.
        """
        setting = self._setting
        fingerprint = self._fingerprint
        has_graph_options = setting.options.keys() - set(detector.preprocess_options)
        left_to_runtime = ["runtime", "precision"]
        if detector.networks_ignore_size:
            left_to_runtime.append("size")
        key = (
            (setting.detector, bool(setting.weights), setting.card),
            setting.values_on(axis for axis in GRAPH_AXES if axis.name not in left_to_runtime),
            (list(detector.class_names), self._task.max_detections, setting.device == "cpu"),
            (
                fingerprint.weights,
                fingerprint.options if has_graph_options else "",
                fingerprint.code,
            ),
            versions_of(("detbench", *self._spec.requires)),
            {name: found.content for name, found in self._local_imports().items()},
            self._process,
        )
        return cache_folder() / "exports" / value_digest(key)

    def _local_imports(self) -> dict[str, Import]:
        """Return what a third-party plugin may have imported, without detbench's own modules."""
        if self._registry.plugin_of(self._spec).built_in:
            return {}
        own_packages = {
            "detbench",
            *(plugin.module for plugin in self._registry.plugins if plugin.built_in),
        }
        imports = self._imports.imports.items()
        return {
            name: found for name, found in imports if name.partition(".")[0] not in own_packages
        }

    def _saved_folder(self, size: int | str | None) -> Path:
        """Return the cache folder for the saved export, keyed by what is known before loading."""
        setting = self._setting
        graph_values = setting.values_on(GRAPH_AXES) | {"size": size, "card": setting.card}
        # Settings that differ only in how the export is run, such as in NMS or threads, share it.
        # So the setting's hash gives way to the detector's name and `graph_values`. `revision` only
        # numbers a run's measurements, and `_find_saved` checks the imports that it stands for.
        contents = replace(self._fingerprint, setting=setting.detector, recipe="", revision=0).key
        key = [
            contents,
            graph_values,
            setting.device == "cpu",
            bool(setting.weights),
            self._process,
        ]
        return cache_folder() / "exports" / value_digest(key)

    def _find_saved(self) -> StagedDetector | None:
        """Open the saved export, if any. Delete it if it is damaged or its imports have changed."""
        size = self._setting.size
        # Each folder to try, with the size that must be given when opening it.
        sizes_by_folder: dict[Path, int | None] = {self._saved_folder(size): None}
        if size:
            sizes_by_folder[self._saved_folder(ANY_SIZE)] = size
        for folder, size_to_give in sizes_by_folder.items():
            if (folder / IMPORTS_FILE).exists():
                with suppress(DetbenchError):
                    imports = read_record(folder / IMPORTS_FILE, dict[str, Import])
                    if not any(found.is_outdated(name) for name, found in imports.items()):
                        self._imports.imports |= imports
                        return self._open(folder, size_to_give)
                shutil.rmtree(folder, ignore_errors=True)
        return None

    def _save(self, exported: StagedDetector) -> StagedDetector:
        """Save an exported detector to the cache atomically, and return the saved copy, opened."""
        size = self._setting.size
        # int8 is calibrated on images at one input size, so its export serves only that size.
        takes_any_size = size and exported.networks_ignore_size and not self._setting.is_int8
        folder = self._saved_folder(ANY_SIZE if takes_any_size else size)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staging = Path(scratch, "model")
            exported.save(staging)
            write_record(staging / IMPORTS_FILE, self._local_imports())
            with suppress(OSError):  # Another process has just saved the same export.
                staging.rename(folder)
        return self._open(folder, size if takes_any_size else None)

    def _open(self, folder: Path, size: int | None) -> StagedDetector:
        """Open a saved export. `size` is needed only if the export serves every input size."""
        name, _ = self._registry.read_entry(str(folder))
        detector = self._registry.detector(name).load(self._load_options(folder, size))
        assert isinstance(detector, StagedDetector)
        return detector
