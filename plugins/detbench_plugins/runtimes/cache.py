"""A folder of files that are slow to make, such as exported and quantised networks."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import detbench
from detbench_plugins.portable.detector import sha256_of


class Cache:
    """Makes each file once, even if two processes ask at once, and remakes a damaged file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.has_written = False

    def get(self, name: str, make: Callable[[Path], object]) -> Path:
        """Return the file of this name. If need be, `make(path)` writes it and any companions."""
        checksum_file = self.folder / f"{name}.sha256.json"
        if not self._is_intact(checksum_file):
            from filelock import FileLock  # slow to import, and a bundle never needs it

            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / f"{name}.lock"):
                if not self._is_intact(checksum_file):  # another process may have just made it
                    detbench.write_file(checksum_file, json.dumps(self._make(name, make)))
                    self.has_written = True
        return self.folder / name

    def _make(self, name: str, make: Callable[[Path], object]) -> dict[str, str]:
        """Run `make` in a scratch folder, move its files here, and return their checksums."""
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            make(Path(scratch, name))
            files = [file.replace(self.folder / file.name) for file in Path(scratch).iterdir()]
        return {file.name: sha256_of(file) for file in files}

    def _is_intact(self, checksum_file: Path) -> bool:
        try:
            expected = json.loads(checksum_file.read_bytes())
            return all(sha256_of(self.folder / name) == expected[name] for name in expected)
        except (FileNotFoundError, ValueError):
            return False
