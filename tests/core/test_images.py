import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

import detbench
from detbench.core import images
from detbench.core.files import file_digest
from detbench.data.image_summaries import summarise


def test_every_kind_of_image_becomes_the_same_upright_rgb():
    grey = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    upright, exif = Image.fromarray(grey), Image.Exif()
    exif[274] = 6
    upright.rotate(90, expand=True).save("turned.png", exif=exif)
    upright.convert("RGBA").save("alpha.png")
    upright.convert("RGB").convert("CMYK").save("print.tif")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    for name in ("turned.png", "alpha.png", "print.tif", "deep.png"):
        np.testing.assert_array_equal(detbench.read_image(name), np.dstack([grey] * 3))
        assert detbench.photo_size(name) == (6, 4)


def test_the_limit_on_pixels(monkeypatch):
    Image.new("RGB", (200, 100)).save("wide.jpg")
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    with pytest.raises(detbench.DetbenchError, match=r"wide.jpg.*megapixels"):
        detbench.read_image("wide.jpg")


def scene(channels=1):
    """Dark noise with one bright square, in 8 bits."""
    random = np.random.default_rng(0)
    pixels = random.integers(10, 70, (30, 36, channels))
    pixels[6:15, 9:18] = random.integers(200, 250, channels)
    return pixels


def as_rgb(pixels):
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


def save_png(name, samples):
    """Write 16 bits per sample, which Pillow can do only for grey."""
    height, width, channels = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    with open(name, "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for kind, content in (b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b""):
            PngImagePlugin.putchunk(file, kind, content)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_sensor_of_any_depth_gives_its_8_bit_twin(bits, channels):
    twin = scene(channels)
    fine_detail = np.random.default_rng(1).integers(2 ** (bits - 8), size=twin.shape)
    samples = (twin << (bits - 8) | fine_detail).astype(np.uint16)
    save_png("deep.png", samples)
    if channels != 2:
        kind = "rgb" if channels > 1 else "minisblack"
        tifffile.imwrite("big.tif", samples.squeeze(), photometric=kind, byteorder=">")
        tifffile.imwrite("zip.tif", samples.squeeze(), photometric=kind, compression="zlib")
    if channels == 3:
        Path("deep.ppm").write_bytes(b"P6 36 30 65535\n" + samples.astype(">u2").tobytes())
        planes = samples.transpose(2, 0, 1)
        tifffile.imwrite("planes.tif", planes, photometric="rgb", planarconfig="separate")
    expected = as_rgb(twin[..., : 3 if channels > 2 else 1])
    for file in [*Path().glob("*.tif"), *Path().glob("deep.*")]:
        np.testing.assert_array_equal(detbench.read_image(file), expected, str(file))
        np.testing.assert_array_equal(images.read_small(file, (36, 30))[0], expected)


def test_dark_widened_images_unit_floats_and_inverted_files_give_their_twins():
    twin = scene()
    save_png("dark.png", twin // 8 * 257)
    tifffile.imwrite("unit.tif", np.float32(twin[..., 0] / 255))
    tifffile.imwrite("inverted.tif", np.uint16(twin[..., 0] * 16), photometric="miniswhite")
    for name, expected in {
        "dark.png": twin // 8,
        "unit.tif": twin,
        "inverted.tif": 255 - twin,
    }.items():
        np.testing.assert_array_equal(detbench.read_image(name), as_rgb(expected))


@pytest.mark.parametrize(
    ("kind", "offset"),
    [("u2", 7700), ("i1", -60), ("i2", -1000), ("i4", 10**6), ("u4", 2**31 - 50), ("f4", 293.5)],
)
def test_a_narrow_range_is_stretched_in_spite_of_hot_and_dead_pixels(kind, offset):
    steps = np.repeat([0, 32, 64, 128], 9) * np.ones((30, 1), int)
    samples = (steps + offset).astype(kind)
    expected = np.minimum(2 * steps, 255)
    limits = np.finfo(kind) if kind == "f4" else np.iinfo(kind)
    samples[:, 4] = limits.max
    expected[:, 4] = 255
    samples[7, 30] = np.nan if kind == "f4" else limits.min
    expected[7, 30] = 0
    tifffile.imwrite("thermal.tif", samples)
    np.testing.assert_array_equal(detbench.read_image("thermal.tif")[..., 1], expected)


def test_gaps_are_black_and_do_not_count_towards_the_range():
    samples = np.float32(np.repeat([-9999, 300, 301, 302], 3) * np.ones((3, 1)))
    tifffile.imwrite("gaps.tif", samples, extratags=[(42113, "s", 0, "-9999")])
    assert detbench.read_image("gaps.tif")[0, ::3, 0].tolist() == [0, 0, 128, 255]
    for value in np.nan, -5:
        tifffile.imwrite("empty.tif", np.full((2, 2), value, np.float32))
        assert not detbench.read_image("empty.tif").any()


@pytest.mark.parametrize(
    ("shape", "kind", "layout", "cause"),
    [
        ((3, 8, 8), "u1", {"photometric": "minisblack"}, "3 full-size pages"),
        ((2, 8, 8), "u2", {"photometric": "minisblack", "bigtiff": True}, "2 full-size pages"),
        ((8, 8, 5), "u1", {"photometric": "rgb", "planarconfig": "contig"}, "5 bands of 8-bit"),
        ((8, 8, 9), "u2", {"photometric": "minisblack", "planarconfig": "contig"}, "9 bands"),
        ((3, 8, 8), "u1", {"photometric": "minisblack", "planarconfig": "separate"}, "3 bands"),
        ((8, 8, 3), "f4", {"photometric": "rgb"}, "3 bands of 32-bit floats"),
        (
            (3, 8, 8),
            "u2",
            {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"},
            "only the upper 8 bits",
        ),
    ],
)
def test_a_file_that_cannot_be_read_whole_is_refused_with_the_cause(shape, kind, layout, cause):
    tifffile.imwrite("bands.tif", np.full(shape, 100, kind), **layout)
    with pytest.raises(detbench.DetbenchError, match=f"bands.tif: .*{cause}"):
        detbench.read_image("bands.tif")


def test_previews_masks_and_further_frames_are_passed_over():
    picture = Image.new("RGB", (32, 16), (200, 200, 200))
    picture.save("phone.mpo", save_all=True, append_images=[Image.new("RGB", (32, 16))])
    picture.save("pyramid.tif", save_all=True, append_images=[Image.new("RGB", (16, 8))])
    with tifffile.TiffWriter("marked.tif") as file:
        file.write(np.asarray(picture))
        file.write(np.zeros((16, 32), np.uint8), subfiletype=1)
    picture.save("plain.jp2")
    picture.save("plain.ppm")
    for name in "phone.mpo", "pyramid.tif", "marked.tif", "plain.jp2", "plain.ppm":
        np.testing.assert_array_equal(detbench.read_image(name), picture)


def test_only_a_file_whose_pixels_changed_with_the_mapping_has_a_new_hash():
    Image.fromarray(np.uint8(scene(3))).save("eight.png")
    for channels in 1, 3:
        save_png(f"full-{channels}.png", scene(channels) * 256 + 7)
        save_png(f"twelve-{channels}.png", scene(channels) * 16)
    files = sorted(map(str, Path.cwd().glob("*.png")))
    changed = [
        Path(file).name
        for file, summary in zip(files, summarise(files), strict=True)
        if summary.sha256 != file_digest(file)
    ]
    assert changed == ["twelve-1.png", "twelve-3.png"]
