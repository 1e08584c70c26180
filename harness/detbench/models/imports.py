"""Record the code that a loaded detector depends on, so that a later edit can be noticed.

A local module is one that belongs neither to Python nor to an installed package; it is recorded by
the hash of its file. An installed package that a local module imports is recorded by its version.
"""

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

_IMPORT_STATEMENT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# The package names of modules that every detector imports. They avoid `_packages_by_module`.
_KNOWN_PACKAGES = {"PIL": "pillow", "yaml": "pyyaml", "detbench_plugins": "detbench"}


class Import(msgspec.Struct, frozen=True, array_like=True):
    """One dependency: a local module's hash and path, or a package's version and no path."""

    content: str
    path: str = ""

    def is_outdated(self, name: str) -> bool:
        """Return whether importing the module `name` now would give different code."""
        return self.current(name) not in (self.content, "")

    def current(self, name: str) -> str:
        """Return the hash or version now, or "" if the module is gone (say, a generated one)."""
        if not self.path:
            return versions_of([name]).get(name, "")
        return file_digest(self.path) if os.path.isfile(self.path) else ""


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    """Return the installed version of each top-level module, without a build tag such as +cu130."""
    versions = {}
    for module in modules:
        package = next(iter(metadata.distributions(name=_KNOWN_PACKAGES.get(module, module))), None)
        if package is None and module in _packages_by_module():
            package = metadata.distribution(_packages_by_module()[module][0])
        if package is not None:
            versions[module] = package.version.partition("+")[0]
    return versions


@cache
def _packages_by_module() -> Mapping[str, list[str]]:
    """Map each module to the packages that provide it. This is slow, so it is a last resort."""
    return metadata.packages_distributions()


def local_modules() -> Iterator[tuple[str, str]]:
    """Yield the name and absolute path of each local module that has been imported."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name.startswith("__") or not isinstance(file, str):
            continue
        installed = "site-packages" in file or "dist-packages" in file
        if not installed and not file.startswith(_STANDARD_LIBRARY) and os.path.isfile(file):
            yield name, os.path.abspath(file)


def any_edited_in_memory(reloaded: Iterable[str]) -> bool:
    """Return whether a local module's file was edited after this process started.

    The code in memory may then be older than the file, as often happens in a notebook. The files in
    `reloaded` are exempt, because they are about to be read again.
    """
    started = psutil.Process().create_time()
    fresh = set(reloaded)
    return any(
        file not in fresh and os.path.getmtime(file) > started for _, file in local_modules()
    )


class ImportLog:
    """Records what this process has imported, each module as it was when first seen."""

    def __init__(self, plugin_files: Iterable[Path] = ()) -> None:
        self.imports: dict[str, Import] = {}
        # Names from import statements, until the module turns out to have been loaded.
        self._mentioned: set[str] = set()
        for file in plugin_files:
            self._note_mentions(file.read_bytes())

    def update(self) -> dict[str, Import]:
        """Add the modules that were imported since the last call, and return all that are known."""
        for name, file in local_modules():
            if name not in self.imports:
                source = Path(file).read_bytes()
                self.imports[name] = Import(hashlib.sha256(source).hexdigest(), file)
                if name.partition(".")[0] != "detbench":
                    self._note_mentions(source)
        loaded = self._mentioned.intersection(sys.modules)
        self._mentioned -= loaded
        packages = loaded.difference(self.imports, sys.stdlib_module_names)
        self.imports |= {name: Import(version) for name, version in versions_of(packages).items()}
        return dict(self.imports)

    def _note_mentions(self, source: bytes) -> None:
        """Remember the top-level names in a source file's import statements."""
        self._mentioned.update(name.decode() for name in _IMPORT_STATEMENT.findall(source))


def conflicts(first: Mapping[str, Import], second: Mapping[str, Import]) -> list[str]:
    """Return the names of the modules that are in both records, but with different contents."""
    shared = sorted(first.keys() & second.keys())
    return [name for name in shared if first[name].content != second[name].content]
