"""What a transformers image processor's settings mean for a card."""

from collections.abc import Mapping
from typing import Any

from detbench.models.card import Resize, Triple

BICUBIC = 3


def resize_rule(settings: Mapping[str, Any]) -> Resize:
    """From `preprocessor_config.json`, or the same keys from a processor."""
    size, pad = _sides(settings.get("size")), _sides(settings.get("pad_size"))
    kind: Any = "bicubic" if settings.get("resample") == BICUBIC else "antialias"
    if str(settings.get("image_processor_type")).startswith("RfDetr") and kind == "antialias":
        kind = "opencv"  # RfDetrImageProcessor passes antialias=False, and no setting says so
    if "height" in size:
        return Resize(
            mode="stretch", width=size["width"], height=size["height"], interpolation=kind
        )
    longest = size.get("longest_edge", settings.get("max_size") or 1333)
    keeps_shape = not (pad and settings.get("do_pad"))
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
    """The mean and the standard deviation, of pixels from 0 to 1."""
    gain = (
        255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    )
    mean, std = (0, 0, 0), (1, 1, 1)
    if settings.get("do_normalize", True):
        mean, std = settings.get("image_mean") or mean, settings.get("image_std") or std
    return (
        (mean[0] / gain, mean[1] / gain, mean[2] / gain),
        (std[0] / gain, std[1] / gain, std[2] / gain),
    )


def _sides(size: Any) -> dict[str, int]:
    if isinstance(size, int):  # as older files have it
        return {"shortest_edge": size}
    if isinstance(size, list | tuple):
        return {"height": size[0], "width": size[1]}
    return {name: side for name, side in dict(size or {}).items() if side}
