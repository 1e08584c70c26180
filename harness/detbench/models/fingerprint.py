"""The identity of a measurement: everything that can change its boxes, by content."""

import os
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from detbench.core.files import file_digest, files_below, value_digest
from detbench.data.image_summaries import Summary, summarise
from detbench.models.imports import versions_of
from detbench.models.registry import Plugin, Registry
from detbench.models.setting import NATIVE, PREDICTIONS, Setting, Task
from detbench.models.weights import weight_files, weights_digest
from detbench.suppression.recipe import Recipe

CORE_RELEASES = ("detbench", "numpy", "numba", "pillow")
LOCK_FILE = ".detbench-lock"  # every run folder has one


class Fingerprint(msgspec.Struct, frozen=True, kw_only=True):
    """Hashes of contents, never of paths. Stored measurements are found by its `key`.

    Only loading a plugin shows which modules it imports. So their hashes are stored under the key,
    and a stored measurement counts as this one only while they hold.
    """

    setting: str
    recipe: str = ""
    weights: str = ""
    options: str = ""
    """With the contents of any files that they name."""
    calibration: str = ""
    task: str = ""
    versions: dict[str, str] = {}
    code: dict[str, str] = {}
    """By plugin."""
    revision: int = 0
    """Tells apart measurements in one run that differ in nothing but their imports."""

    @property
    def key(self) -> str:
        # Without empty fields, so that stored keys hold when a later release adds one.
        return value_digest({name: part for name, part in asdict(self).items() if part})

    @property
    def network_key(self) -> str:
        """Equal for settings that differ only in NMS."""
        return replace(self, recipe="").key

    def changes(self, other: "Fingerprint", detector: str) -> list[str]:
        """Name what differs, of all that is known before loading."""
        first, second = self._parts(detector), other._parts(detector)
        return [name for name in first | second if first.get(name) != second.get(name)]

    def _parts(self, detector: str) -> dict[str, str]:
        return {
            f"the settings of {detector}": self.setting,
            "the recipe or its NMS plugin": self.recipe,
            f"the weights of {detector}": self.weights,
            f"the options of {detector}, or a file that they name": self.options,
            "the calibration images": self.calibration,
            "the classes": self.task,
            **{f"the version of {name}": version for name, version in self.versions.items()},
            **{f"the code of {name}": digest for name, digest in self.code.items()},
        }


class Fingerprinter:
    """Makes fingerprints, reading each file once however many settings share it."""

    def __init__(self, registry: Registry, task: Task) -> None:
        self._registry, self._task = registry, value_digest(task)
        self._file_digest, self._versions = cache(file_digest), cache(versions_of)
        self._images_digest = cache(_images_digest)
        self._code, self._weights = cache(self._hash_code), cache(self._hash_weights)

    def __call__(self, setting: Setting) -> Fingerprint:
        weights = self._weights(setting.detector, setting.weights_path)
        if setting.is_file:
            options = value_digest(setting.options) if setting.options else ""
            return Fingerprint(
                setting=setting.detector, weights=weights, options=options, task=self._task
            )
        registry = self._registry
        spec, runtime = registry.detector(setting.detector), registry.runtime(setting.runtime)
        plugins = registry.plugin_of(spec), registry.plugin_of(runtime)
        method = registry.nms_method(setting.recipe_for(Recipe()).method)
        versions = self._versions(
            (*CORE_RELEASES, *spec.requires, *runtime.requires, *runtime.requires_to_export)
        )
        return Fingerprint(
            setting=value_digest(_values_of(setting)),
            recipe=value_digest(
                [setting.recipe or setting.nms, self._code(registry.plugin_of(method))]
            ),
            weights=weights,
            options=value_digest({k: self._option(v) for k, v in setting.options.items()}),
            calibration=self._images_digest(setting.calibration),
            task=self._task,
            versions={"python": "{}.{}".format(*sys.version_info), **versions},
            code={plugin.module: self._code(plugin) for plugin in plugins},
        )

    def _option(self, value: str) -> str:
        return self._file_digest(value) if os.path.isfile(value) else value

    def _hash_code(self, plugin: Plugin) -> str:
        return _digest_of_all(_files_of(plugin))

    def _hash_weights(self, detector: str, path: str) -> str:
        if not path:
            return ""
        spec = None if detector == PREDICTIONS else self._registry.detector(detector)
        return weights_digest(Path(path), weight_files(Path(path), spec))


def _images_digest(paths: tuple[str, ...]) -> str:
    """Hash some images as they are read, which for a deep image includes how it is mapped."""
    pairs = zip(paths, summarise(paths), strict=True)
    return value_digest([s.sha256 if isinstance(s, Summary) else file_digest(p) for p, s in pairs])


def _files_of(plugin: Plugin) -> list[Path]:
    """List a plugin's file, or all of its package with the data files, but no run folder in it."""
    files = []
    for place in plugin.locations:
        runs = [lock.parent.resolve() for lock in place.rglob(LOCK_FILE)]
        found = files_below(place) if place.is_dir() else [place]
        files += [f for f in found if not any(f.resolve().is_relative_to(run) for run in runs)]
    return [file for file in files if file.is_file()]


def _digest_of_all(files: Iterable[Path]) -> str:
    return value_digest([file_digest(file) for file in files])


def _values_of(setting: Setting) -> Setting:
    """The setting without its paths, and without what the other parts cover."""
    origin = "given" if setting.weights and not setting.is_untrained else setting.weights
    plain = replace(setting, nms=NATIVE, recipe=None)
    return replace(plain, weights=origin, weights_path="", options={}, calibration=(), plugins=())
