"""Every photo becomes the same upright 8-bit RGB, whatever its format."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from detbench.core.arrays import Pixels
from detbench.core.errors import DetbenchError

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".mpo")
MAX_PIXELS = 150_000_000

# Pillow's other formats include some that start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL.Image")


@contextmanager
def _opened(path: Path | str) -> Iterator[Image.Image]:
    too_large = f"{path}: more than the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        # From a file object, because Pillow's memory-mapped path misreads rotated TIFFs.
        with open(path, "rb") as file, Image.open(file, formats=_FORMATS) as photo:
            if photo.width * photo.height > MAX_PIXELS:
                raise DetbenchError(too_large)
            yield photo
    except Image.DecompressionBombError:
        raise DetbenchError(too_large) from None
    except UnidentifiedImageError:
        raise DetbenchError(f"{path}: not a photo in a known format") from None
    except (OSError, ValueError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DetbenchError(f"{path}: cannot read the photo: {cause}") from None


def _orientation(photo: Image.Image) -> int:
    if photo.format == "TIFF":  # Pillow turns these upright by itself
        return 1
    # PNG's own getexif would decode every pixel.
    return int(Image.Image.getexif(photo).get(ExifTags.Base.Orientation) or 1)


def _upright_size(photo: Image.Image) -> tuple[int, int]:
    return photo.size[::-1] if 5 <= _orientation(photo) <= 8 else photo.size


def photo_size(path: Path | str) -> tuple[int, int]:
    """Upright width and height, from the header alone."""
    with _opened(path) as photo:
        return _upright_size(photo)


def verified_size(path: Path | str) -> tuple[int, int]:
    """Upright width and height, after a cheap decode that shows the file to be whole."""
    with _opened(path) as photo:
        size = _upright_size(photo)
        photo.draft(None, (1, 1))
        photo.load()
        return size


def read_image(path: Path | str) -> Pixels:
    """Decode a photo as (height, width, 3). Alpha is dropped; 16 bits keep their upper 8."""
    with _opened(path) as photo:
        turn = _TO_UPRIGHT.get(_orientation(photo))
        if photo.mode == "F":
            raise DetbenchError(f"{path}: floating-point pixels have no known range; save as 8-bit")
        if photo.mode.startswith("I"):  # convert() would clip these to white
            photo = Image.fromarray((np.asarray(photo).clip(0, 65535) >> 8).astype(np.uint8))
        elif photo.mode == "P":
            photo = photo.convert("RGBA")
        if photo.mode != "RGB":
            photo = photo.convert("RGB")
        return np.array(photo if turn is None else photo.transpose(turn))
