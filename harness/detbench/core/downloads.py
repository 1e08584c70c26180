"""The cache folder, and downloads into it."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from detbench.core.errors import Unavailable
from detbench.core.files import file_digest, replacing, value_digest


def is_offline() -> bool:
    """Whether `DETBENCH_OFFLINE` forbids contacting any host."""
    return os.environ.get("DETBENCH_OFFLINE", "").lower() not in ("", "0", "false", "no")


def cache_folder() -> Path:
    """Where weights, datasets and exports are kept."""
    chosen = os.environ.get("DETBENCH_CACHE")
    return (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("detbench")
    )


@dataclass(frozen=True)
class Download:
    """A file that is fetched once. Only a whole, verified file ever gets the final name."""

    address: str
    sha256: str = ""
    """The hash, or as many of its first digits as the publisher gives."""
    folder: str = "weights"
    announce: bool = True

    @property
    def path(self) -> Path:
        """Where the file is kept. Many files are called `best.pt`, so each has its own folder."""
        return self._path_by_name.parent / value_digest([self.address, self.sha256]) / self._name

    @property
    def _name(self) -> str:
        return self.address.rsplit("/", 1)[-1]

    @property
    def _path_by_name(self) -> Path:
        """Where older versions kept the file. Only a checksum can show whose file lies there."""
        return cache_folder() / self.folder / self._name

    def cached(self) -> Path | None:
        """The local file, if it is there."""
        if self.path.is_file():
            return self.path
        by_name = self._path_by_name
        return by_name if self.sha256 and by_name.is_file() and self._matches(by_name) else None

    def fetch(self) -> Path:
        """The local file, downloaded first if need be."""
        found = self.cached()
        if found is None:
            self._download()
        elif found == self.path and not self._matches(found):
            raise self._unavailable("the cached copy has the wrong checksum")
        return found or self.path

    def _matches(self, file: Path) -> bool:
        return not self.sha256 or file_digest(file).startswith(self.sha256)

    def _download(self) -> None:
        from detbench.core.transfer import TransferError, transfer  # slow to import

        if is_offline():
            raise self._unavailable("DETBENCH_OFFLINE is set")
        try:
            with replacing(self.path) as scratch:
                transfer(self.address, scratch, self.announce)
                if not self._matches(scratch):
                    raise self._unavailable("the download has the wrong checksum")
        except TransferError as error:
            raise self._unavailable(str(error)) from None

    def _unavailable(self, cause: str) -> Unavailable:
        remedy = f"Put the file at {self.path}"
        if not self.sha256 and self._path_by_name.is_file():
            remedy = f"If {self._path_by_name} came from that address, move it to {self.path}"
        return Unavailable(f"Cannot fetch {self.address} ({cause}). {remedy}")
