"""The images that int8 is calibrated on."""

import os
from collections.abc import Sequence
from pathlib import Path

from detbench.core.errors import DetbenchError
from detbench.core.files import read_text
from detbench.datasets.image_files import list_files

CALIBRATION_IMAGES = 32


def calibration_images(source: str | os.PathLike[str] | Sequence[str]) -> tuple[str, ...]:
    """An even spread of the images in a folder, a list, or a text file of paths."""
    if not isinstance(source, str | os.PathLike):
        images = list(source)
    elif (path := Path(source).expanduser()).suffix == ".txt":
        lines = [line.strip() for line in read_text(path).splitlines()]
        images = [str(path.parent / line) for line in lines if line]
    else:
        images = list_files(path)
    if not images:
        raise DetbenchError(f"{source}: no images to calibrate on")
    chosen = images[:: max(1, len(images) // CALIBRATION_IMAGES)][:CALIBRATION_IMAGES]
    return tuple(os.path.abspath(image) for image in chosen)
