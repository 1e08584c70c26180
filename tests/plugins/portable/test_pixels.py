import cv2
import numpy as np
import pytest
import torch
from transformers.image_transforms import get_size_with_aspect_ratio

from detbench.models.card import Resize
from detbench_plugins.portable import pixels


@pytest.mark.parametrize("seed", range(12))
def test_resizing_gives_opencvs_bytes_and_torchs_floats(seed):
    rng = np.random.default_rng(seed)
    rows, columns, height, width = rng.integers(1, 300, 4).tolist()
    image = rng.integers(0, 256, (rows, columns, 3), np.uint8)

    def resized(interpolation):
        rule = Resize(mode="stretch", width=width, height=height, interpolation=interpolation)
        return pixels.draw(rule, [image], pixels.place(rule, [image], clip=False))[0]

    np.testing.assert_array_equal(resized("opencv"), cv2.resize(image, (width, height)))
    planes = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    [theirs] = torch.nn.functional.interpolate(planes, (height, width), mode="bilinear")
    np.testing.assert_allclose(resized("float"), theirs.permute(1, 2, 0), atol=0.01)


def test_detrs_sizes_are_those_of_transformers():
    rng = np.random.default_rng(0)
    for shorter, longer in (800, 1333), (640, 640), (500, 500):
        rule = Resize(mode="fit", width=longer, height=longer, shorter=shorter, rounding="detr")
        for shape in rng.integers(100, 2000, (2000, 2)).tolist():
            theirs = get_size_with_aspect_ratio(shape, shorter, longer)
            assert pixels.resized_shape(rule, *shape) == theirs
