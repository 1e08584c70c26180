"""Fit images on a grey canvas, as YOLO models expect."""

from collections.abc import Sequence

import torch

import detbench
from detbench_plugins.pytorch.detector import as_planes

GREY = 114


def centred(
    images: Sequence[detbench.Pixels],
    resized: Sequence[torch.Tensor],
    shape: Sequence[int],
    device: torch.device,
) -> detbench.Batch:
    """Put each image's resized (3, height, width) bytes in the middle of a canvas, as 0 to 1."""
    canvas = torch.full((len(images), *shape, 3), GREY, dtype=torch.uint8).permute(0, 3, 1, 2)
    transforms = []
    for index, (image, small) in enumerate(zip(images, resized, strict=True)):
        (rows, columns), (height, width) = image.shape[:2], small.shape[1:]
        top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
        canvas[index, :, top : top + height, left : left + width] = small
        scales = width / columns, height / rows
        transforms.append(detbench.Transform(columns, rows, *scales, left, top, clip=True))
    return detbench.Batch((canvas.to(device).float().div_(255),), transforms)


def resize(image: detbench.Pixels, height: float, width: float) -> torch.Tensor:
    """Bilinear, with no antialiasing, like OpenCV's."""
    size = max(1, round(height)), max(1, round(width))
    planes = as_planes(image, torch.device("cpu")).unsqueeze(0)
    small: torch.Tensor = torch.nn.functional.interpolate(planes, size, mode="bilinear")[0]
    return small
