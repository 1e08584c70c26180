"""Fingerprint a measurement by hashing everything that can change its boxes.

detbench reuses a stored measurement only if the fingerprint is the same. It covers the setting, the
NMS recipe, the weights, the classes, the plugins' code and the versions of their libraries.
"""

import os
import sys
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

# The libraries that affect every measurement.
CORE_RELEASES = ("detbench", "numpy", "numba", "pillow")
LOCK_FILE = ".detbench-lock"  # Every run folder has this file.


class Fingerprint(msgspec.Struct, frozen=True, kw_only=True):
    """Hashes of contents, never of paths. Stored measurements are looked up by `key`.

    Only loading a plugin shows which modules it imports, so those are not covered here. Their
    hashes are stored with the measurement, which is reused only while they still match.
    """

    setting: str
    recipe: str = ""
    weights: str = ""
    options: str = ""
    """The plugin options, with the contents of any files that they name."""
    calibration: str = ""
    task: str = ""
    versions: dict[str, str] = {}
    code: dict[str, str] = {}
    """The hash of each plugin's files, by the name of its module."""
    revision: int = 0
    """Tells apart measurements in one run that differ in nothing but their imports."""

    @property
    def key(self) -> str:
        """One hash of all the fields."""
        # Empty fields are left out, so that stored keys stay valid when a release adds a field.
        return value_digest({name: part for name, part in asdict(self).items() if part})

    @property
    def network_key(self) -> str:
        """A key that is equal for settings that differ only in NMS."""
        return replace(self, recipe="").key

    def changes(self, other: "Fingerprint", detector: str) -> list[str]:
        """Describe each part that differs from `other`, in words that name `detector`."""
        ours = self._parts(detector)
        theirs = other._parts(detector)
        return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]

    def _parts(self, detector: str) -> dict[str, str]:
        """Return each hash or version, keyed by its description for the user."""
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
        self._registry = registry
        self._task_digest = value_digest(task)
        self._file_digest = cache(file_digest)
        self._versions = cache(versions_of)
        self._images_digest = cache(_images_digest)
        self._code_digest = cache(_code_digest)
        self._weights_digest = cache(self._hash_weights)

    def __call__(self, setting: Setting) -> Fingerprint:
        """Return the fingerprint of a resolved setting."""
        weights = self._weights_digest(setting.detector, setting.weights_path)
        if setting.is_file:
            options = value_digest(setting.options) if setting.options else ""
            return Fingerprint(
                setting=setting.detector, weights=weights, options=options, task=self._task_digest
            )
        registry = self._registry
        spec = registry.detector(setting.detector)
        runtime = registry.runtime(setting.runtime)
        plugins = registry.plugin_of(spec), registry.plugin_of(runtime)
        method = registry.nms_method(setting.recipe_for(Recipe()).method)
        versions = self._versions(
            (*CORE_RELEASES, *spec.requires, *runtime.requires, *runtime.requires_to_export)
        )
        return Fingerprint(
            setting=value_digest(_without_other_parts(setting)),
            recipe=value_digest(
                [setting.recipe or setting.nms, self._code_digest(registry.plugin_of(method))]
            ),
            weights=weights,
            options=value_digest(
                {key: self._option_contents(value) for key, value in setting.options.items()}
            ),
            calibration=self._images_digest(setting.calibration),
            task=self._task_digest,
            versions={"python": "{}.{}".format(*sys.version_info), **versions},
            code={plugin.module: self._code_digest(plugin) for plugin in plugins},
        )

    def _option_contents(self, value: str) -> str:
        """Return an option's value, or the hash of the file that it names."""
        return self._file_digest(value) if os.path.isfile(value) else value

    def _hash_weights(self, detector: str, path: str) -> str:
        if not path:
            return ""
        spec = None if detector == PREDICTIONS else self._registry.detector(detector)
        return weights_digest(Path(path), weight_files(Path(path), spec))


def _images_digest(paths: tuple[str, ...]) -> str:
    """Hash images as they are read, which includes how a 16-bit image is mapped to 8 bits."""
    # An image that cannot be read has no summary, so its bytes are hashed.
    return value_digest(
        [
            summary.sha256 if isinstance(summary, Summary) else file_digest(path)
            for path, summary in zip(paths, summarise(paths), strict=True)
        ]
    )


def _files_of(plugin: Plugin) -> list[Path]:
    """List a plugin's file, or its whole package with data files, leaving out any run folders."""
    files = []
    for location in plugin.locations:
        runs = [lock.parent.resolve() for lock in location.rglob(LOCK_FILE)]
        found = files_below(location) if location.is_dir() else [location]
        files += [
            file for file in found if not any(file.resolve().is_relative_to(run) for run in runs)
        ]
    return [file for file in files if file.is_file()]


def _code_digest(plugin: Plugin) -> str:
    return value_digest([file_digest(file) for file in _files_of(plugin)])


def _without_other_parts(setting: Setting) -> Setting:
    """Return the setting without its paths, and without what the other hashes cover."""
    origin = "given" if setting.weights and not setting.is_untrained else setting.weights
    return replace(
        setting,
        nms=NATIVE,
        recipe=None,
        weights=origin,
        weights_path="",
        options={},
        calibration=(),
        plugins=(),
    )
