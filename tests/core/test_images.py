import numpy as np
import pytest
from PIL import Image

import detbench
from detbench.core import images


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
