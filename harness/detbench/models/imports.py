"""The code that a loaded detector stands on: local modules, and the releases that they import."""

import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

import msgspec
import psutil

from detbench.core.files import file_digest

_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# What every detector imports, which spares each process the slow search below.
_OWN_RELEASES = {"PIL": "pillow", "yaml": "pyyaml", "detbench_plugins": "detbench"}


class Import(msgspec.Struct, frozen=True, array_like=True):
    """A local module's hash and file, or a release's version."""

    content: str
    path: str = ""

    def is_outdated(self, name: str) -> bool:
        """Whether importing it now would give other code."""
        return self.current(name) not in (self.content, "")

    def current(self, name: str) -> str:
        """Its hash or version now. Empty if it is gone, as generated modules soon are."""
        if not self.path:
            return versions_of([name]).get(name, "")
        return file_digest(self.path) if os.path.isfile(self.path) else ""


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    """The installed version behind each top-level module, without a build tag such as +cu130."""
    versions = {}
    for module in modules:
        release = next(iter(metadata.distributions(name=_OWN_RELEASES.get(module, module))), None)
        if release is None and module in _release_names():
            release = metadata.distribution(_release_names()[module][0])
        if release is not None:
            versions[module] = release.version.partition("+")[0]
    return versions


@cache
def _release_names() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()  # slow, so asked only about the likes of cv2


def local_modules() -> Iterator[tuple[str, str]]:
    """The name and file of each loaded module that is neither Python's own nor in a release."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name.startswith("__") or not isinstance(file, str):
            continue
        installed = "site-packages" in file or "dist-packages" in file
        if not installed and not file.startswith(_STANDARD_LIBRARY) and os.path.isfile(file):
            yield name, os.path.abspath(file)


def any_edited_in_memory(reloaded: Iterable[str]) -> bool:
    """Whether a loaded module may be older than its file, as after an edit beside a notebook."""
    started, fresh = psutil.Process().create_time(), set(reloaded)
    return any(
        file not in fresh and os.path.getmtime(file) > started for _, file in local_modules()
    )


class ImportLog:
    """Records what this process has imported, each module as it was when first seen."""

    def __init__(self, plugin_files: Iterable[Path] = ()) -> None:
        self.imports: dict[str, Import] = {}
        self._mentioned: set[str] = set()
        for file in plugin_files:
            self._note_mentions(file.read_bytes())

    def update(self) -> dict[str, Import]:
        """Add the modules that have been imported since the last call, and return all."""
        for name, file in local_modules():
            if name not in self.imports:
                source = Path(file).read_bytes()
                self.imports[name] = Import(hashlib.sha256(source).hexdigest(), file)
                if name.partition(".")[0] != "detbench":
                    self._note_mentions(source)
        loaded = self._mentioned.intersection(sys.modules)
        self._mentioned -= loaded
        releases = loaded.difference(self.imports, sys.stdlib_module_names)
        self.imports |= {name: Import(version) for name, version in versions_of(releases).items()}
        return dict(self.imports)

    def _note_mentions(self, source: bytes) -> None:
        self._mentioned.update(name.decode() for name in _IMPORT.findall(source))


def conflicts(first: Mapping[str, Import], second: Mapping[str, Import]) -> list[str]:
    """The modules that both imported, but with other contents."""
    shared = sorted(first.keys() & second.keys())
    return [name for name in shared if first[name].content != second[name].content]
