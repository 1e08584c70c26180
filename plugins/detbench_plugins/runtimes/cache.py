"""Files that are slow to make, such as exports."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import detbench
from detbench_plugins.portable.detector import sha256_of


class Cache:
    """Two runs may ask for the same file at once. One that has been damaged is made again."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.filled = folder, False

    def get(self, name: str, make: Callable[[Path], object]) -> Path:
        """The file of this name. `make` writes it, and may write other files beside it."""
        checksums = self.folder / f"{name}.sha256.json"
        if not self._is_whole(checksums):
            from filelock import FileLock  # slow to import, and a bundle never needs it

            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / f"{name}.lock"):
                if not self._is_whole(checksums):
                    detbench.write_file(checksums, json.dumps(self._fill(name, make)))
                    self.filled = True
        return self.folder / name

    def _fill(self, name: str, make: Callable[[Path], object]) -> dict[str, str]:
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            make(Path(scratch, name))
            made = [file.replace(self.folder / file.name) for file in Path(scratch).iterdir()]
        return {file.name: sha256_of(file) for file in made}

    def _is_whole(self, checksums: Path) -> bool:
        try:
            expected = json.loads(checksums.read_bytes())
            return all(sha256_of(self.folder / name) == expected[name] for name in expected)
        except (FileNotFoundError, ValueError):
            return False
