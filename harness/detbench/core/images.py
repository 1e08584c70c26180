"""Every image becomes the same upright 8-bit RGB, whatever its format."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from detbench.core.arrays import Pixels
from detbench.core.errors import DetbenchError

IMAGE_SUFFIXES = tuple(
    ".jpg .jpeg .jfif .jpe .mpo .png .bmp .tif .tiff .webp .avif .gif .ppm .pgm .jp2".split()
)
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
        with open(path, "rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DetbenchError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise DetbenchError(too_large) from None
    except UnidentifiedImageError:
        raise DetbenchError(f"{path}: not an image in a known format") from None
    except (OSError, ValueError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DetbenchError(f"{path}: cannot read the image: {cause}") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these upright by itself
        return 1
    # PNG's own getexif would decode every pixel.
    return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation) or 1)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    return image.size[::-1] if 5 <= _orientation(image) <= 8 else image.size


def photo_size(path: Path | str) -> tuple[int, int]:
    """Upright width and height, from the header alone."""
    with _opened(path) as image:
        return _upright_size(image)


def read_small(path: Path | str, size: tuple[int, int]) -> tuple[Pixels, tuple[int, int]]:
    """An image squeezed to this width and height, and its own upright ones.

    A JPEG is decoded at a fraction of its size, which is quick and still shows it to be whole.
    """
    with _opened(path) as image:
        full_size, orientation, side = _upright_size(image), _orientation(image), max(size)
        drafted = image.draft(None, (3 * side // 2, 3 * side // 2))
        extent = drafted[1] if drafted else None  # the last block may reach past the edge
        turned = size[::-1] if 5 <= orientation <= 8 else size
        small = _as_rgb(image, path).resize(turned, Image.Resampling.BILINEAR, extent, 3.0)
        return np.asarray(_upright(small, orientation)), full_size


def read_image(path: Path | str) -> Pixels:
    """Decode an image as upright RGB, whatever its rotation, colour mode or depth.

    Args:
        path: A JPEG, PNG, TIFF, WebP or other common file, of up to 150 megapixels.

    Returns:
        uint8 of shape (height, width, 3). Alpha is dropped, and 16 bits keep their upper 8.

    Example:
        >>> detbench.read_image("street.jpg").shape
        (480, 640, 3)
    """
    with _opened(path) as image:
        orientation = _orientation(image)
        return np.array(_upright(_as_rgb(image, path), orientation))


def _as_rgb(image: Image.Image, path: Path | str) -> Image.Image:
    if image.mode == "F":
        raise DetbenchError(f"{path}: floating-point pixels have no known range; save as 8-bit")
    if image.mode.startswith("I"):  # convert() would clip these to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image
