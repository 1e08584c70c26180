"""Locate the cache folder, and download files into it."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from detbench.core.errors import Unavailable
from detbench.core.files import file_digest, replacing, value_digest


def is_offline() -> bool:
    """Return whether `DETBENCH_OFFLINE` forbids contacting any host."""
    return os.environ.get("DETBENCH_OFFLINE", "").lower() not in ("", "0", "false", "no")


def cache_folder() -> Path:
    """Return the folder for weights, datasets and exports, which `DETBENCH_CACHE` can set."""
    chosen = os.environ.get("DETBENCH_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_cache_path("detbench")


@dataclass(frozen=True)
class Download:
    """A file that is downloaded once and cached. Only a verified file gets the final name."""

    address: str
    sha256: str = ""
    """The file's hash in hexadecimal, or as many of its first digits as the publisher gives."""
    folder: str = "weights"
    """The subfolder of the cache."""
    announce: bool = True
    """Whether to print a line to stderr when the download starts."""

    @property
    def path(self) -> Path:
        """Where the file is kept. Many files are called `best.pt`, so each has its own folder."""
        by_name = self._path_by_name
        return by_name.parent / value_digest([self.address, self.sha256]) / by_name.name

    @property
    def _path_by_name(self) -> Path:
        """Where older versions kept the file.

        A file there may have come from another address, so it is used only if its checksum matches.
        """
        return cache_folder() / self.folder / self.address.rsplit("/", 1)[-1]

    def cached(self) -> Path | None:
        """Return the cached file, or `None` if it has not been downloaded."""
        if self.path.is_file():
            return self.path
        by_name = self._path_by_name
        is_verified = self.sha256 and by_name.is_file() and self._has_checksum(by_name)
        return by_name if is_verified else None

    def fetch(self) -> Path:
        """Return the cached file, downloading it first if needed, or raise `Unavailable`."""
        cached = self.cached()
        if cached is None:
            self._download()
        elif cached == self.path and not self._has_checksum(cached):
            raise self._unavailable("the cached copy has the wrong checksum")
        return cached or self.path

    def _has_checksum(self, file: Path) -> bool:
        return not self.sha256 or file_digest(file).startswith(self.sha256)

    def _download(self) -> None:
        from detbench.core.transfer import TransferError, transfer  # slow to import

        if is_offline():
            raise self._unavailable("DETBENCH_OFFLINE is set")
        try:
            with replacing(self.path) as temporary:
                transfer(self.address, temporary, self.announce)
                if not self._has_checksum(temporary):
                    raise self._unavailable("the download has the wrong checksum")
        except TransferError as error:
            raise self._unavailable(str(error)) from None

    def _unavailable(self, cause: str) -> Unavailable:
        """Return an error that gives the cause, and says where to put the file by hand."""
        remedy = f"Put the file at {self.path}"
        if not self.sha256 and self._path_by_name.is_file():
            remedy = f"If {self._path_by_name} came from that address, move it to {self.path}"
        return Unavailable(f"Cannot fetch {self.address} ({cause}). {remedy}")
