"""What exporters write into their files, or beside them, as a declared card."""

import ast
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

import detbench
from detbench_plugins.foreign.declared import GREY, Declared, knowledge
from detbench_plugins.foreign.graph_files import GraphFile
from detbench_plugins.portable.processors import resize_rule, scaling

MOST_BYTES = 2 << 20
SOFTMAX_TYPES = ("detr", "yolos", "table-transformer")
Fields = dict[str, Any]


def from_metadata(graph: GraphFile) -> Declared:
    """The first source that gives a field settles it."""
    fields: Fields = {}
    for source in (_class_list, _mmdeploy, _paddle, _transformers, _rf_detr, _yolo):
        try:
            fields |= source(graph)
            declared = msgspec.convert(fields, Declared, strict=False)
        except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
            raise detbench.DetbenchError(
                f"{graph.path}: its metadata cannot be read ({error}). Declare its card in "
                f"{graph.path.with_suffix('.toml')}."
            ) from None
    return declared


def _beside(graph: GraphFile, name: str) -> Any:
    """A small file in the graph's folder; an empty mapping if there is none."""
    file = graph.path.with_name(name)
    if not file.is_file() or file.stat().st_size > MOST_BYTES:
        return {}
    text = file.read_text("utf-8-sig")
    if file.suffix == ".txt":
        return [line.strip() for line in text.rstrip().splitlines()]
    return json.loads(text) if file.suffix == ".json" else yaml.safe_load(text)


def _by_number(names: Mapping[Any, Any] | list[Any]) -> list[str]:
    if isinstance(names, list):
        return list(map(str, names))
    known = {int(number): str(name) for number, name in names.items()}
    listed = [known.get(number, "") for number in range(min(max(known) + 1, 100_000))]
    return ["" if name == "N/A" else name for name in listed]


def _class_list(graph: GraphFile) -> Fields:
    names = _beside(graph, "classes.txt")
    return {"class_names": names} if names else {}


def _value(written: Any) -> Any:
    """ultralytics writes Python's str() of each value, and others write JSON."""
    try:
        return ast.literal_eval(written) if isinstance(written, str) else written
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return written


def _yolo(graph: GraphFile) -> Fields:
    written = graph.metadata or _beside(graph, "metadata.yaml")
    about = {key: _value(value) for key, value in written.items()}
    fields: Fields = {"class_names": _by_number(about["names"])} if "names" in about else {}
    if "imgsz_h" in about:  # LibreYOLO
        fields |= {"height": about["imgsz_h"], "width": about["imgsz_w"]}
    if about.get("author") != "Ultralytics":
        return fields
    if about.get("task", "detect") != "detect":
        raise detbench.DetbenchError(f"{graph.path}: its task is {about['task']}, not detection")
    arguments = about.get("args") or {}
    is_detr = about.get("head") == "RTDETRDecoder" or "RT-DETR" in str(about.get("description"))
    has_rows = arguments.get("nms") or about.get("end2end")
    fields |= msgspec.to_builtins(knowledge().preparations["stretch" if is_detr else "letterbox"])
    fields |= {"height": about["imgsz"][0], "width": about["imgsz"][1], "licence": "AGPL-3.0"}
    if "head" in about or not is_detr:
        fields["output"] = (
            "ultralytics-rt-detr" if is_detr else "detections" if has_rows else "yolov8"
        )
    if arguments.get("dynamic") and not is_detr:
        fields["stride"] = about["stride"]
    return fields


def _rf_detr(graph: GraphFile) -> Fields:
    if not (about := json.loads(graph.metadata.get("rfdetr_inference", "{}"))):
        return {}
    names = _by_number(about.get("class_id_to_name") or about["class_names"])
    scale = {"mean": about["means"], "std": about["stds"], "channels": "rgb"}
    return {"class_names": names, "resize": "stretch", "output": "rf-detr", **scale}


def _transformers(graph: GraphFile) -> Fields:
    config, settings = _beside(graph, "config.json"), _beside(graph, "preprocessor_config.json")
    fields: Fields = {}
    if "id2label" in config:
        fields["class_names"] = _by_number(config["id2label"])
    if "logits" in graph.outputs and "model_type" in config:
        fields["output"] = "softmax" if config["model_type"] in SOFTMAX_TYPES else "sigmoid"
    if settings:
        rule, (mean, std) = resize_rule(settings), scaling(settings)
        fields |= {"width": rule.width, "height": rule.height, "shorter": rule.shorter}
        fields |= {"resize": "corner" if rule.mode == "fit" else "stretch", "channels": "rgb"}
        fields |= {"stride": rule.multiple or None, "interpolation": rule.interpolation}
        fields |= {"mean": mean, "std": std}
    return fields


def _paddle(graph: GraphFile) -> Fields:
    if not (about := _beside(graph, "infer_cfg.yml")):
        return {}
    fields: Fields = {"class_names": _by_number(about["label_list"]), "channels": "rgb"}
    fields |= _scaled([0] * 3, [1] * 3, 255)
    for step in about["Preprocess"]:
        if step["type"] == "Resize":
            height, width = _pair(step["target_size"])
            fields |= _resized(width, height, step.get("keep_ratio", True))
        elif step["type"] == "NormalizeImage":
            unit = 1 if step.get("is_scale", True) else 255
            if step.get("norm_type") == "none":
                fields |= _scaled([0] * 3, [1] * 3, unit)
            else:
                fields |= _scaled(step["mean"], step["std"], unit)
        elif step["type"] == "Pad":
            height, width = _pair(step["size"])
            fields |= {"width": width, "height": height, "stride": None}
            fields["padding"] = round(_pair(step.get("fill_value", GREY))[0])
        elif step["type"] == "PadStride" and step.get("stride", 0) > 0:
            fields |= _padded_to_stride(fields, step["stride"])
    return fields


def _mmdeploy(graph: GraphFile) -> Fields:
    tasks = _beside(graph, "pipeline.json").get("pipeline", {}).get("tasks", [{}])
    fields: Fields = {}
    for step in tasks[0].get("transforms", []):
        if step["type"] == "Resize":
            width, height = _pair(step.get("size") or step.get("scale"))
            fields |= _resized(width, height, step.get("keep_ratio", False))
        elif step["type"] == "LetterResize":
            width, height = _pair(step["scale"])
            fields |= {"resize": "letterbox", "width": width, "height": height}
            fields |= {"shorter": None, "stride": None, "padding": _mmdeploy_grey_level(step)}
        elif step["type"] == "Normalize":
            fields |= _scaled(step["mean"], step["std"], 255)
            fields["channels"] = "rgb" if step.get("to_rgb") else "bgr"
        elif step["type"] == "Pad":
            fields |= _mmdeploy_padding(fields, step)
    return fields


def _mmdeploy_padding(earlier: Fields, step: Fields) -> Fields:
    fields: Fields = {}
    if step.get("size"):
        height, width = _pair(step["size"])
        fields = {"width": width, "height": height, "stride": None}
    elif step.get("pad_to_square"):
        fields = {"stride": None}
    elif (step.get("size_divisor") or 1) > 1:
        fields = _padded_to_stride(earlier, step["size_divisor"])
    if fields and not any(earlier.get("mean", ())) and "padding" not in earlier:
        fields["padding"] = _mmdeploy_grey_level(step)
    return fields


def _mmdeploy_grey_level(step: Fields) -> int:
    value = step.get("pad_val", 0)
    return int(_pair(value.get("img", 0) if isinstance(value, dict) else value)[0])


def _pair(value: Any) -> tuple[Any, Any]:
    """Return a list's first two values, or a single value twice."""
    return (value[0], value[1]) if isinstance(value, list) else (value, value)


def _resized(width: int | None, height: int | None, keeps_ratio: bool) -> Fields:
    """Describe the Resize step of mmdetection and of PaddleDetection.

    When it keeps the ratio, its two sizes limit the image's longer and shorter side, whichever
    way up the image is, and it adds no padding.
    """
    if not (keeps_ratio and width and height):
        return {"resize": "corner" if keeps_ratio else "stretch", "width": width, "height": height}
    shorter, longer = sorted((width, height))
    fields = {"resize": "corner", "width": longer, "height": longer, "stride": 1}
    return fields if shorter == longer else fields | {"shorter": shorter, "rounding": "nearest"}


def _padded_to_stride(earlier: Fields, stride: int) -> Fields:
    """Describe padding with zeros, after normalisation, up to a multiple of `stride`."""
    if "padding" in earlier:  # an earlier step has already filled the canvas
        return {}
    # A card that has a mean pads with it by default.
    return {"stride": stride} if any(earlier.get("mean", ())) else {"stride": stride, "padding": 0}


def _scaled(mean: Sequence[float], std: Sequence[float], unit: float) -> Fields:
    return {"mean": [value / unit for value in mean], "std": [value / unit for value in std]}


def sidecar_of(graph: GraphFile) -> Path:
    return graph.path.with_suffix(".toml")
