"""Decode image files of any supported format to the same upright, 8-bit RGB."""

import logging
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin as Tiff, UnidentifiedImageError

from detbench.core.arrays import Pixels
from detbench.core.deep_images import read_deep
from detbench.core.errors import DetbenchError, counted

IMAGE_SUFFIXES = tuple(
    ".jpg .jpeg .jfif .jpe .mpo .png .bmp .tif .tiff .webp .avif .gif .ppm .pgm .jp2".split()
)
# Image formats that detbench cannot decode. Such files are reported, and not silently skipped.
UNSUPPORTED_IMAGE_SUFFIXES = tuple(
    ".heic .heif .hif .jxl .dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .pfm .exr .dcm".split()
)
# Set by judgement: an image or a video frame with more pixels is refused.
MAX_PIXELS = 150_000_000
MAX_CHANNELS = 4  # colour and alpha, or CMYK
PREVIEW_OR_MASK_BITS = 0b101  # of TIFF's NewSubfileType tag

# Only these are opened, because some of Pillow's other formats launch external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000")
# The operation that undoes each EXIF orientation. 5 to 8 swap the width and the height.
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
# Silence Pillow's log line about a TIFF with many bands, because our own error covers it.
logging.getLogger(Tiff.__name__).addHandler(logging.NullHandler())


class SmallImage(NamedTuple):
    """A thumbnail of an image, with facts about the full image."""

    pixels: Pixels
    full_size: tuple[int, int]
    """The upright width and height of the image itself."""
    is_remapped: bool
    """Whether version 1 of the mapping to 8 bits (see deep_images.py) gave other pixels."""


@contextmanager
def _open_image(path: Path | str) -> Iterator[ImageFile.ImageFile]:
    """Open an image, and turn any failure to decode it into an error that names the file."""
    too_large = f"{path}: more than the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        # Open a file object, because Pillow's memory-mapped path misreads rotated TIFFs.
        with open(path, "rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DetbenchError(too_large)
            yield image
    except Image.DecompressionBombError:
        raise DetbenchError(too_large) from None
    except UnidentifiedImageError:
        raise DetbenchError(f"{path}: {_why_unidentified(path)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DetbenchError(f"{path}: cannot read the image: {cause}") from None


def _tiff_pages(file: IO[bytes]) -> Iterator[Tiff.ImageFileDirectory_v2]:
    """Yield each page's tags, even where Pillow cannot decode its pixels."""
    file.seek(0)
    header = file.read(16)
    header = header if header[2:3] == b"+" else header[:8]  # BigTIFF's header is the longer
    offset = Tiff.ImageFileDirectory_v2(header).next
    visited = set()
    while offset and offset not in visited:
        visited.add(offset)
        page = Tiff.ImageFileDirectory_v2(header)
        file.seek(offset)
        page.load(file)
        yield page
        offset = page.next


def _why_unidentified(path: Path | str) -> str:
    """Return why Pillow could not identify a file, which may be a TIFF with unusual bands."""
    with suppress(OSError, SyntaxError, ValueError, struct.error), open(path, "rb") as file:
        for page in _tiff_pages(file):
            if Tiff.BITSPERSAMPLE in page:
                return _bands_message(page)
    return "not an image in a known format"


def _bands_message(page: Tiff.ImageFileDirectory_v2) -> str:
    bands = counted(page.get(Tiff.SAMPLESPERPIXEL, 1), "band")
    kind = "floats" if 3 in page.get(Tiff.SAMPLEFORMAT, ()) else "integers"
    return (
        f"this TIFF has {bands} of {page[Tiff.BITSPERSAMPLE][0]}-bit {kind}, which cannot be read "
        "as one grey or RGB picture. Save the bands that matter as an 8-bit or 16-bit PNG."
    )


def _require_one_picture(image: Tiff.TiffImageFile, file: IO[bytes]) -> None:
    """Refuse a TIFF of which Pillow would show only some bands, or only the first page."""
    tags = image.tag_v2
    bands = tags.get(Tiff.SAMPLESPERPIXEL, 1)
    if bands > MAX_CHANNELS or (bands > 1 and len(image.getbands()) == 1):
        raise ValueError(_bands_message(tags))
    if not tags.next:
        return
    # The levels of a pyramid and thumbnails are smaller than the picture, or are marked.
    pages = sum(
        page.get(Tiff.IMAGEWIDTH, 0) >= tags[Tiff.IMAGEWIDTH]
        and page.get(Tiff.IMAGELENGTH, 0) >= tags[Tiff.IMAGELENGTH]
        and not page.get(ExifTags.Base.NewSubfileType, 0) & PREVIEW_OR_MASK_BITS
        for page in list(_tiff_pages(file))[1:]
    )
    if pages:
        raise ValueError(
            f"this TIFF has {pages + 1} full-size pages, such as bands or slices, and a detector "
            "takes one picture. Save each page as a file, or three bands as one RGB image."
        )


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is still to be undone, from 1 (upright) to 8."""
    if image.format == "TIFF":  # Pillow turns these upright by itself
        return 1
    # PNG's own getexif would decode every pixel.
    return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation) or 1)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    return image.size[::-1] if 5 <= _orientation(image) <= 8 else image.size


def photo_size(path: Path | str) -> tuple[int, int]:
    """Return an image's upright width and height, reading only its header."""
    with _open_image(path) as image:
        return _upright_size(image)


def read_small(path: Path | str, size: tuple[int, int]) -> SmallImage:
    """Decode an image and resize it to `size` (width, height), ignoring its aspect ratio.

    A JPEG is decoded at a fraction of its size, which is quick and still detects a truncated file.
    """
    with _open_image(path) as image:
        full_size = _upright_size(image)
        orientation = _orientation(image)
        side = max(size)
        # Ask for 1.5 times the target size, which leaves the resize some pixels to average.
        draft = image.draft(None, (3 * side // 2, 3 * side // 2))
        extent = draft[1] if draft else None  # the last block may reach past the edge
        stored_size = size[::-1] if 5 <= orientation <= 8 else size
        rgb, is_remapped = _as_rgb(image)
        small = rgb.resize(stored_size, Image.Resampling.BILINEAR, extent, reducing_gap=3.0)
        return SmallImage(np.asarray(_upright(small, orientation)), full_size, is_remapped)


def read_image(path: Path | str) -> Pixels:
    """Decode an image as upright RGB, whatever its rotation, colour mode or depth.

    Args:
        path: A JPEG, PNG, TIFF, WebP or other common file, of up to 150 megapixels.

    Returns:
        uint8 of shape (height, width, 3). Alpha is dropped. An image of more than 8 bits is
        scaled by the range that it uses, as docs/images.md specifies.

    Example:
        >>> detbench.read_image("photo.jpg").shape
        (480, 640, 3)
    """
    with _open_image(path) as image:
        orientation = _orientation(image)
        return np.array(_upright(_as_rgb(image)[0], orientation))


def _as_rgb(image: ImageFile.ImageFile) -> tuple[Image.Image, bool]:
    """Return the image in 8-bit RGB, and `SmallImage.is_remapped`."""
    file = image.fp
    assert file is not None
    if isinstance(image, Tiff.TiffImageFile):
        _require_one_picture(image, file)
    if deep := read_deep(image, file):
        pixels, is_remapped = deep
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return picture.convert("RGB"), is_remapped
    picture = image.convert("RGBA") if image.mode == "P" else image
    if picture.mode != "RGB":
        picture = picture.convert("RGB")
    return picture, False


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image
