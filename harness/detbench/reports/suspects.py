"""Suspect labels: as a table, and as crops for the page."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from detbench.core.boxes import xywh_to_xyxy
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError, counted
from detbench.core.images import read_image
from detbench.metrics.suspect_labels import Suspect
from detbench.reports.blocks import Block, Table

SHOWN, CROP_SIDE = 12, 240
CONTEXT, LEAST_SIDE = 1.6, 64  # times the boxes' extent; pixels


def suspect_blocks(suspects: Sequence[Suspect]) -> list[Block]:
    if not suspects:
        return ["The run's detectors doubt none of these labels."]
    lines = [
        [s.image, s.kind, s.label or "-", s.seen_as, _place(s), s.detectors, f"{s.score:.2f}"]
        for s in suspects[:SHOWN]
    ]
    headers = ["image", "kind", "label", "seen as", "x, y, width, height", "detectors", "score"]
    return [
        f"The likeliest of {counted(len(suspects), 'suspect label')}. --json has all, and the "
        "run's report has crops. No label was changed.",
        Table(headers, lines, left=5),
    ]


def _place(suspect: Suspect) -> str:
    return ", ".join(f"{value:.0f}" for value in suspect.bbox)


def suspect_crops(
    suspects: Sequence[Suspect], dataset: Dataset, with_images: bool
) -> list[dict[str, Any]]:
    """A square around each, in the image's own pixels, with the labels that reach into it."""
    crops, position = [], {name: at for at, name in enumerate(dataset.image_ids)}
    for suspect in suspects:
        xyxy, image = xywh_to_xyxy([suspect.bbox, suspect.seen_bbox]), position[suspect.image_id]
        low, high = xyxy[:, :2].min(0), xyxy[:, 2:].max(0)
        side = round(max(LEAST_SIDE, CONTEXT * (high - low).max()))
        left, top = np.rint((low + high - side) / 2).astype(int).tolist()
        window = left, top, left + side, top + side
        labels = dataset.objects.xywh[dataset.objects.image == image]
        corners = xywh_to_xyxy(labels)
        is_near = (corners[:, 2:] > window[:2]).all(1) & (corners[:, :2] < window[2:]).all(1)
        crop = {
            "suspect": suspect,
            "window": (left, top, side, side),
            "near": labels[is_near].tolist(),
        }
        crops.append(crop | {"jpeg": _jpeg(dataset, image, window) if with_images else ""})
    return crops


def _jpeg(dataset: Dataset, image: int, window: tuple[int, int, int, int]) -> str:
    try:
        picture = Image.fromarray(read_image(dataset.path_of(image)))
    except DetbenchError:
        return ""
    zoom = min(1, CROP_SIDE / (window[2] - window[0]))
    small = picture.resize([max(1, round(zoom * side)) for side in picture.size])
    left, top, right, bottom = (round(zoom * value) for value in window)
    small.crop((left, top, right, bottom)).save(packed := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(packed.getvalue()).decode()
