"""Tell the user to unpack an archive that was given in place of the files inside it."""

import os
from pathlib import Path

from detbench.core.errors import DetbenchError
from detbench.data.image_files import list_files

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
# The first bytes of zip and gzip files, which downloads often save under another name.
SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b")
# These are zip files too, but unpacking one does not give labels or predictions.
ZIPPED_DOCUMENTS = (".xlsx", ".ods", ".numbers", ".npz", ".pt", ".pth")


def refuse_archive(path: Path | str) -> None:
    """Raise an error that says to unpack `path` if it is an archive or a compressed file."""
    name = os.path.basename(path).lower()
    if not os.path.isfile(path) or name.endswith(ZIPPED_DOCUMENTS):
        return
    try:
        with open(path, "rb") as file:
            start = file.read(max(map(len, SIGNATURES)))
    except OSError as error:
        raise DetbenchError(f"{path}: {error.strerror}") from None
    if name.endswith(ARCHIVE_SUFFIXES) or start.startswith(SIGNATURES):
        raise DetbenchError(
            f"{path}: is an archive. Unpack it, and give the unpacked file or folder."
        )


def refuse_archives_in(folder: Path) -> None:
    """Raise the same error if `folder` holds an archive. Call this when it has nothing readable."""
    for file in list_files(folder, ARCHIVE_SUFFIXES, deep=False):
        refuse_archive(file)
