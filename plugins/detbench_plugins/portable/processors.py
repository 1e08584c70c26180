"""Translate the settings of a transformers image processor into a model card's terms."""

from collections.abc import Mapping
from typing import Any

from detbench.models.card import Resize, Triple

BICUBIC = 3  # Pillow's number for that filter, which the settings use
DEFAULT_LONGEST_EDGE = 1333  # pixels; DETR's


def resize_rule(settings: Mapping[str, Any]) -> Resize:
    """Return how a processor resizes, given its `preprocessor_config.json` or its attributes."""
    size = _sides(settings.get("size"))
    pad = _sides(settings.get("pad_size"))
    kind: Any = "bicubic" if settings.get("resample") == BICUBIC else "antialias"
    if str(settings.get("image_processor_type")).startswith("RfDetr") and kind == "antialias":
        kind = "opencv"  # RfDetrImageProcessor passes antialias=False, and no setting says so
    if "height" in size:
        return Resize(
            mode="stretch", width=size["width"], height=size["height"], interpolation=kind
        )
    longest = size.get("longest_edge", settings.get("max_size") or DEFAULT_LONGEST_EDGE)
    keeps_shape = not (pad and settings.get("do_pad"))
    # Unless it pads to a fixed size, the canvas is as large as the batch's largest image.
    return Resize(
        mode="fit",
        width=size.get("max_width", longest),
        height=size.get("max_height", longest),
        shorter=size.get("shortest_edge"),
        rounding="down" if "max_width" in size else "detr",
        interpolation=kind,
        multiple=int(keeps_shape),
        size_step=int(keeps_shape),
    )


def scaling(settings: Mapping[str, Any]) -> tuple[Triple, Triple]:
    """Return the mean and standard deviation that a processor applies, for pixels from 0 to 1."""
    gain = (
        255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    )
    mean = (0, 0, 0)
    std = (1, 1, 1)
    if settings.get("do_normalize", True):
        mean = settings.get("image_mean") or mean
        std = settings.get("image_std") or std
    return (
        (mean[0] / gain, mean[1] / gain, mean[2] / gain),
        (std[0] / gain, std[1] / gain, std[2] / gain),
    )


def _sides(size: Any) -> dict[str, int]:
    """Return a size setting as a dict, in whichever form it was saved."""
    if isinstance(size, int):  # as older files have it
        return {"shortest_edge": size}
    if isinstance(size, list | tuple):
        return {"height": size[0], "width": size[1]}
    return {name: side for name, side in dict(size or {}).items() if side}
