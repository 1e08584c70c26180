"""Find the installed plugins and plugin files, and look up what they offer by name.

A broken installed plugin is noted in `Registry.problems`, and the others still work. A spec is a
plugin's description of one detector or runtime.
"""

from __future__ import annotations

import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import pluggy

from detbench.core.errors import DetbenchError, suggestion, summary_of
from detbench.core.telemetry import opt_out
from detbench.models import hooks

if TYPE_CHECKING:
    from detbench.data.labels import LabelFormat
    from detbench.models.specs import DetectorSpec, RuntimeSpec
    from detbench.suppression.recipe import NmsMethod

Offer = TypeVar("Offer")


class Plugin(NamedTuple):
    """The top-level package or single file that a hook came from."""

    module: str
    locations: tuple[Path, ...]
    built_in: bool = False

    def files(self) -> list[Path]:
        """List the plugin's Python source files."""
        folders = [location for location in self.locations if location.is_dir()]
        sources = sorted(file for folder in folders for file in folder.rglob("*.py"))
        return sources or [location for location in self.locations if location.is_file()]


class Registry:
    """The detectors, runtimes, NMS methods and label formats of all plugins, by name.

    `files` are plugin `.py` files to load besides the installed plugins. A name that two plugins
    offer is left out, and asking for it raises an error.
    """

    def __init__(self, files: Iterable[str | os.PathLike[str]] = ()) -> None:
        """Import the plugins. A broken one in `files` raises, because the user asked for it."""
        self.problems: list[str] = []
        self._clashes: dict[tuple[str, str], str] = {}  # messages, by noun and name
        self._plugins: dict[str, Plugin] = {}  # by the name that pluggy knows
        self._origins: dict[int, Plugin] = {}  # by the `id` of a spec
        self._manager = pluggy.PluginManager(hooks.GROUP)
        self._manager.add_hookspecs(hooks)
        for entry in entry_points(group=hooks.GROUP):
            try:
                self._manager.register(entry.load(), entry.value)
            except (Exception, SystemExit) as error:
                self.problems.append(f"The plugin {entry.value} is broken: {summary_of(error)}")
                continue
            package = sys.modules[entry.module.partition(".")[0]]
            locations = getattr(package, "__path__", None) or [package.__file__]
            built_in = entry.dist is not None and entry.dist.name == "detbench"
            self._plugins[entry.value] = Plugin(
                package.__name__, tuple(map(Path, locations)), built_in
            )
        for file in dict.fromkeys(Path(file).absolute() for file in files):
            try:
                self._manager.register(_import_file(file), str(file))
            except (Exception, SystemExit) as error:
                raise DetbenchError(f"{file}: cannot load it: {summary_of(error)}") from None
            self._plugins[str(file)] = Plugin(file.name, (file,))

    @property
    def plugins(self) -> list[Plugin]:
        return list(self._plugins.values())

    def plugin_of(self, spec: DetectorSpec | RuntimeSpec | NmsMethod) -> Plugin:
        """Return the plugin that offered a spec or method from this registry."""
        return self._origins[id(spec)]

    @cached_property
    def detectors(self) -> dict[str, DetectorSpec]:
        return self._collect("detbench_detectors", "detector")

    @cached_property
    def runtimes(self) -> dict[str, RuntimeSpec]:
        return self._collect("detbench_runtimes", "runtime")

    @cached_property
    def nms_methods(self) -> dict[str, NmsMethod]:
        return self._collect("detbench_nms_methods", "NMS method")

    def label_formats(self) -> list[LabelFormat]:
        return list(self._collect("detbench_label_formats", "label format").values())

    @cached_property
    def _detectors_by_alias(self) -> dict[str, DetectorSpec]:
        aliases = {alias: spec for spec in self.detectors.values() for alias in spec.aliases}
        return aliases | self.detectors

    def detector(self, name: str) -> DetectorSpec:
        """Return the detector with this name or alias, or of the form `FAMILY@BACKBONE`."""
        if "@" in name and name not in self._detectors_by_alias:
            self._add_on_backbone(name)
        if name not in self._detectors_by_alias and re.search(r"[/\\]|\.\w+$", name):
            raise DetbenchError(f"{name}: no such file or folder, nor a detector's name")
        return self._find(self._detectors_by_alias, name, "detector")

    def _add_on_backbone(self, name: str) -> None:
        """Register `FAMILY@BACKBONE` if a detector supports it. It has no published weights."""
        backbone = name.partition("@")[2]
        for spec in self.detectors.values():
            if spec.on_backbone and spec.on_backbone(backbone) == name:
                variant = replace(
                    spec,
                    name=name,
                    backbone=backbone,
                    weights=None,
                    needs_weights=True,
                    published_ap=None,
                )
                self._detectors_by_alias[name] = variant
                self._origins[id(variant)] = self.plugin_of(spec)
                return

    def is_detector(self, name: str) -> bool:
        """Return whether a detector has this name or alias."""
        return name in self._detectors_by_alias

    def read_entry(self, entry: str | os.PathLike[str]) -> tuple[str, str]:
        """Split `NAME`, `NAME=WEIGHTS` or a bare path into a detector's name and its weights.

        A model's path that also reads as a name is taken as the path, unless that name works as
        it stands. `./NAME` and a `Path` object always mean the path.
        """
        is_text = isinstance(entry, str)
        entry = os.fspath(entry)
        name, _, weights = entry.partition("=")
        path = Path(os.path.expanduser(entry))
        if not os.path.exists(path):
            return name, weights
        spec = self._detectors_by_alias.get(name)
        if not (is_text and (spec or name == "predictions")):
            return self._detector_for_file(path, entry)

        # The entry is both an existing path and a detector's name.
        try:
            as_path = self._detector_for_file(path, entry)
        except DetbenchError:  # The path is no model, and only shares the name.
            return name, weights
        if weights:
            works_as_name = os.path.exists(os.path.expanduser(weights))
        else:
            works_as_name = spec is not None and not spec.needs_weights
        if not works_as_name:
            return as_path
        logging.getLogger("detbench").warning(
            f"{entry} means the detector of that name. For the model here, write ./{entry}"
        )
        return name, weights

    def _detector_for_file(self, path: Path, entry: str) -> tuple[str, str]:
        """Return the name of the one detector that can open a model, and its absolute path."""
        openers = [spec.name for spec in self.detectors.values() if spec.opens and spec.opens(path)]
        if len(openers) != 1:
            cause = f"could be for {' or '.join(openers)}" if openers else "is of no known kind"
            raise DetbenchError(f"{entry}: {cause}. Write NAME={entry}; see `detbench list`.")
        identify = self.detectors[openers[0]].identify
        name = identify(path.absolute()) if identify else openers[0]
        return name, str(path.absolute())

    def runtime(self, name: str) -> RuntimeSpec:
        """Return the runtime of this name, or the default runtime if the name is empty."""
        name = name or next((spec.name for spec in self.runtimes.values() if spec.default), "")
        return self._find(self.runtimes, name, "runtime")

    def nms_method(self, name: str) -> NmsMethod:
        return self._find(self.nms_methods, name, "NMS method")

    def _collect(self, hook: str, noun: str) -> dict[str, Any]:
        """Return every plugin's offers for a hook, by name. Messages call an offer a `noun`."""
        found: dict[str, Any] = {}
        owner: dict[str, str] = {}
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            plugin_name = implementation.plugin_name
            try:
                specs = [(spec.name, spec) for spec in implementation.function()]
            except Exception as error:
                self.problems.append(f"{hook} of {plugin_name} failed: {summary_of(error)}")
                continue
            for name, spec in specs:
                if name in owner:
                    clash = f"{owner[name]} and {plugin_name} both offer the {noun} {name!r}"
                    self._clashes[noun, name] = clash
                    self.problems.append(clash)
                found[name] = spec
                owner[name] = plugin_name
                self._origins[id(spec)] = self._plugins[plugin_name]
        return {name: spec for name, spec in found.items() if (noun, name) not in self._clashes}

    def _find(self, known: dict[str, Offer], name: str, noun: str) -> Offer:
        """Look a name up in `known`, or raise an error that says why it is not there."""
        if (noun, name) in self._clashes:
            raise DetbenchError(f"{self._clashes[noun, name]}. Rename or uninstall one.")
        if name not in known:
            hint = suggestion(name, known) or " See `detbench list`."
            raise DetbenchError("\n".join([f"There is no {noun} {name!r}.{hint}", *self.problems]))
        return known[name]


def _import_file(path: Path) -> ModuleType:
    """Import a plugin file afresh from its source, and return the module."""
    spec = importlib.util.spec_from_file_location(f"_detbench_file_{path.stem}", path)
    if spec is None:
        raise DetbenchError("a plugin file ends in .py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # so that it can import the files beside it
        sys.path.append(str(path.parent))
    opt_out()
    # Compile the source, because Python's bytecode cache misses an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
