"""The cache folder, and downloads into it."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from detbench.core.digests import file_digest
from detbench.core.errors import Unavailable
from detbench.core.files import replacing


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
        return cache_folder() / self.folder / self.address.rsplit("/", 1)[-1]

    def cached(self) -> Path | None:
        """The local file, if it is there."""
        return self.path if self.path.is_file() else None

    def fetch(self) -> Path:
        """The local file, downloaded first if need be."""
        if not self.cached():
            self._download()
        elif self.sha256 and not file_digest(self.path).startswith(self.sha256):
            raise self._unavailable("the cached copy has the wrong checksum")
        return self.path

    def _download(self) -> None:
        from detbench.core.transfer import TransferError, transfer  # slow to import

        if is_offline():
            raise self._unavailable("DETBENCH_OFFLINE is set")
        try:
            with replacing(self.path) as scratch:
                transfer(self.address, scratch, self.announce)
                if not file_digest(scratch).startswith(self.sha256):
                    raise self._unavailable("the download has the wrong checksum")
        except TransferError as error:
            raise self._unavailable(str(error)) from None

    def _unavailable(self, cause: str) -> Unavailable:
        return Unavailable(f"Cannot fetch {self.address} ({cause}). Put the file at {self.path}")
