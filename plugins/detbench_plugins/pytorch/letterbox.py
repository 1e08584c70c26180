"""Fit photos on a grey canvas, as YOLO models expect."""

from collections.abc import Sequence

import torch

import detbench
from detbench_plugins.pytorch.detector import as_planes

GREY = 114


def centred(
    photos: Sequence[detbench.Pixels],
    resized: Sequence[torch.Tensor],
    shape: Sequence[int],
    device: torch.device,
) -> detbench.Batch:
    """Put each photo's resized (3, height, width) bytes in the middle of a canvas, as 0 to 1."""
    canvas = torch.full((len(photos), *shape, 3), GREY, dtype=torch.uint8).permute(0, 3, 1, 2)
    transforms = []
    for index, (photo, small) in enumerate(zip(photos, resized, strict=True)):
        (rows, columns), (height, width) = photo.shape[:2], small.shape[1:]
        top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
        canvas[index, :, top : top + height, left : left + width] = small
        scales = width / columns, height / rows
        transforms.append(detbench.Transform(columns, rows, *scales, left, top, clip=True))
    return detbench.Batch((canvas.to(device).float().div_(255),), transforms)


def resize(photo: detbench.Pixels, height: float, width: float) -> torch.Tensor:
    """Bilinear, with no antialiasing, like OpenCV's."""
    size = max(1, round(height)), max(1, round(width))
    planes = as_planes(photo, torch.device("cpu")).unsqueeze(0)
    small: torch.Tensor = torch.nn.functional.interpolate(planes, size, mode="bilinear")[0]
    return small
