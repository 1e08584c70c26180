"""Decode images with more than 8 bits per sample, and map them to 8 bits.

A sample is one channel's value in one pixel. docs/images.md specifies the mapping for other
languages. Change the two together, and raise `MAPPING_VERSION`.
"""

import sys
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin as Tiff

from detbench.core.arrays import Pixels

MAPPING_VERSION = 2  # version 1 kept the upper 8 of 16 bits, whatever the image held
BLOCK_SIDE_PIXELS = 3  # the smallest block whose median ignores a hot pixel, row or column
FULL_SCALES = (1, 2**8, 2**10, 2**12, 2**14, 2**16)  # unit floats, and the usual sensor depths
# Set by judgement: an image that is not stretched keeps 64 grey levels.
MIN_SHARE_OF_SCALE = 0.25
NO_DATA_TAG = 42113  # GDAL_NODATA: the value that fills a GeoTIFF's gaps
SIGNED_INTEGERS = 2  # a value of TIFF's SampleFormat tag
JPEG2000_START = b"\xff\x4f\xff\x51"  # the SOC and SIZ markers
JPEG2000_DEPTH_OFFSET_BYTES = 42  # from SOC to the first component's depth


def map_to_8_bits(samples: NDArray[Any]) -> Pixels:
    """Map samples of shape (height, width, channels) linearly to uint8. NaN becomes black."""
    black, white = _black_and_white(samples)
    levels = samples.astype(np.float64)
    levels -= black
    levels *= 256
    levels /= white - black
    return np.nan_to_num(levels, copy=False).clip(0, 255, out=levels).astype(np.uint8)


def _black_and_white(samples: NDArray[Any]) -> tuple[float, float]:
    """Return the two sample values that the mapping takes to 0 and to 256.

    An image that fills enough of one of `FULL_SCALES` keeps that scale, and so its brightness. Any
    other image is stretched over the range of its typical values.
    """
    if samples.dtype.kind == "u" and samples.itemsize == 2 and not (samples % 257).any():
        return 0, 2**16  # an 8-bit image that was saved with 16 bits, as 257 times each value
    values = _typical_values(samples)
    if not values.size:
        return 0, 1
    low = float(values.min())
    high = float(values.max())
    scale = next((scale for scale in FULL_SCALES if scale >= high), None)
    if scale and low >= 0 and (high == low or high - low >= MIN_SHARE_OF_SCALE * scale):
        return 0, scale
    return low, (high if high > low else np.inf)  # an infinite range makes a flat image black


def _typical_values(samples: NDArray[Any]) -> NDArray[Any]:
    """Return the image's values without outliers such as hot pixels.

    These are the medians of the 3x3 blocks of each channel, skipping blocks with a non-finite
    sample. If all the medians are equal, every finite sample is returned instead.
    """
    side = BLOCK_SIDE_PIXELS
    rows = samples.shape[0] // side
    columns = samples.shape[1] // side
    grid = samples[: rows * side, : columns * side]
    grid = grid.reshape(rows, side, columns, side, samples.shape[2])
    blocks = grid.transpose(0, 2, 4, 1, 3).reshape(-1, side**2)
    blocks = blocks[np.isfinite(blocks).all(axis=1)]
    blocks.sort(axis=1)
    medians: NDArray[Any] = blocks[:, side**2 // 2]
    if (medians == medians[:1]).all():
        medians = samples[np.isfinite(samples)]
    return medians


def read_deep(image: ImageFile.ImageFile, file: IO[bytes]) -> tuple[Pixels, bool] | None:
    """Decode an image that is deeper than 8 bits, or return `None` for any other.

    Returns:
        uint8 of shape (height, width, 1 or 3), and whether that differs from what mapping
        version 1 gave.
    """
    tags = getattr(image, "tag_v2", {})
    is_signed = SIGNED_INTEGERS in tags.get(Tiff.SAMPLEFORMAT, ())
    if image.mode.startswith(("I", "F")) or is_signed:
        samples = np.asarray(image)[..., None]
        version_1_pixels = samples if image.mode == "L" else samples.clip(0, 65535) / 256
        # Pillow has neither signed bytes nor unsigned 32-bit integers, and lets both wrap around.
        if image.mode == "L":
            samples = samples.view(np.int8)
        elif image.mode == "I" and tags and not is_signed:
            samples = samples.view(np.uint32)
    elif _is_deep_colour(image, file):
        colour = _colour_samples(image, file)
        if colour is None:
            _require_wide_range(image)
            return None
        samples = colour
        version_1_pixels = np.asarray(image.convert("RGB"))
    else:
        return None
    with suppress(KeyError, ValueError):
        samples = np.where(samples == float(tags[NO_DATA_TAG]), np.nan, samples)
    pixels = map_to_8_bits(samples)
    if tags.get(Tiff.PHOTOMETRIC_INTERPRETATION) == 0:  # the file says that zero is white
        pixels = 255 - pixels
    return pixels, bool((pixels != np.floor(version_1_pixels)).any())


def _is_deep_colour(image: ImageFile.ImageFile, file: IO[bytes]) -> bool:
    """Return whether Pillow would cut this image's samples down to their upper 8 bits."""
    if isinstance(image, Tiff.TiffImageFile):
        return 16 in image.tag_v2.get(Tiff.BITSPERSAMPLE, ())
    if image.format == "PNG":
        return any(";16" in str(tile.args) for tile in image.tile)
    if image.format == "PPM":
        arguments = image.tile[0].args
        return isinstance(arguments, tuple) and arguments[-1] > 255  # the header's maximum value
    if image.format == "JPEG2000":
        file.seek(0)
        content = file.read()
        offset = content.index(JPEG2000_START) + JPEG2000_DEPTH_OFFSET_BYTES
        bits = (int.from_bytes(content[offset : offset + 1]) & 0x7F) + 1  # the top bit is the sign
        return bits > 8
    return False


def _colour_samples(image: ImageFile.ImageFile, file: IO[bytes]) -> NDArray[Any] | None:
    """Return the colour channels as uint16, or `None` if Pillow cannot decode all 16 bits."""
    first_tile = image.tile[0]
    if first_tile.codec_name == "ppm":
        file.seek(first_tile.offset)
        stored = np.frombuffer(file.read(image.height * image.width * 6), ">u2")
        return stored.reshape(image.height, image.width, 3).astype(np.uint16)
    if (
        first_tile.args == "LA;16B"
    ):  # its four bytes are grey and alpha, each with the upper byte first
        pairs = _decode_as(file, image, ["RGBA"])
        return pairs[..., :1] << 8 | pairs[..., 1:2]
    raw_modes = [
        str(tile.args[0] if isinstance(tile.args, tuple) else tile.args) for tile in image.tile
    ]
    is_planar = getattr(image, "tag_v2", {}).get(Tiff.PLANAR_CONFIGURATION) == 2
    if (
        is_planar and first_tile.codec_name == "libtiff"
    ):  # that decoder picks a byte order by itself
        return None
    if ";16" not in raw_modes[0] or raw_modes[0].startswith("RGBa") or image.mode == "CMYK":
        return None
    # Pillow keeps the upper byte of each sample. Told the opposite byte order, it keeps the lower.
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    lower = _decode_as(file, image, [name[:-1] + opposite[name[-1]] for name in raw_modes])
    return (np.asarray(image, np.uint16) << 8 | lower)[..., :3]


def _decode_as(file: IO[bytes], image: Image.Image, raw_modes: list[str]) -> NDArray[np.uint16]:
    """Decode the file again, with another of Pillow's raw modes for each tile."""
    reopened = Image.open(file, formats=[str(image.format)])
    reopened.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile, raw_mode in zip(reopened.tile, raw_modes, strict=True)
    ]
    return np.asarray(reopened, np.uint16)


def _require_wide_range(image: Image.Image) -> None:
    """Refuse an image of which only the upper 8 bits can be decoded, if they vary too little."""
    if np.ptp(_typical_values(np.asarray(image.convert("RGB")))) < MIN_SHARE_OF_SCALE * 256:
        raise ValueError(
            f"only the upper 8 bits of this kind of {image.format} file can be decoded, and they "
            "hold little of the picture. Save it as a 16-bit PNG."
        )
