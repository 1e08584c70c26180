"""Read what exporters write into a model's file, or beside it, as a partial `Description`.

There is one reader for each exporter. It returns the description's fields that it finds, and
nothing for another exporter's model.
"""

import ast
import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import yaml

import detbench
from detbench_plugins.foreign.description import PADDING_GREY_LEVEL, Description, conventions
from detbench_plugins.foreign.graph_files import GraphFile
from detbench_plugins.portable.processors import resize_rule, scaling

MAX_CONFIG_BYTES = 2 << 20  # Set by judgement: a larger file is not an exporter's config.
MAX_CLASSES = 100_000  # Set by judgement: one huge class id must not make a huge list.
SOFTMAX_MODEL_TYPES = ("detr", "yolos", "table-transformer")  # transformers' others use a sigmoid
Fields = dict[str, Any]


def from_metadata(graph: GraphFile) -> Description:
    """Combine what every reader finds. Where two give the same field, the later reader wins."""
    fields: Fields = {}
    try:
        for reader in (_classes_txt, _mmdeploy, _paddle, _transformers, _rf_detr, _yolo):
            fields |= reader(graph)
        return msgspec.convert(fields, Description, strict=False)
    except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise detbench.DetbenchError(
            f"{graph.path}: its metadata cannot be read ({error}). Describe the model in "
            f"{graph.description_file}."
        ) from None


def _read_beside(graph: GraphFile, name: str) -> Any:
    """Parse a small text, JSON or YAML file in the graph's folder. Return {} if there is none."""
    file = graph.path.with_name(name)
    if not file.is_file() or file.stat().st_size > MAX_CONFIG_BYTES:
        return {}
    text = file.read_text("utf-8-sig")
    if file.suffix == ".txt":
        return [line.strip() for line in text.rstrip().splitlines()]
    return json.loads(text) if file.suffix == ".json" else yaml.safe_load(text)


def _names_by_label(names: Mapping[Any, Any] | list[Any]) -> list[str]:
    """Turn a list of names, or a mapping from label to name, into a list. Gaps get empty names."""
    if isinstance(names, list):
        return list(map(str, names))
    by_label = {int(label): str(name) for label, name in names.items()}
    listed = [by_label.get(label, "") for label in range(min(max(by_label) + 1, MAX_CLASSES))]
    return ["" if name == "N/A" else name for name in listed]


def _classes_txt(graph: GraphFile) -> Fields:
    names = _read_beside(graph, "classes.txt")
    return {"class_names": names} if names else {}


def _parse_literal(value: Any) -> Any:
    """Parse a metadata value. ultralytics writes Python's str() of each, and others write JSON."""
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return value


def _yolo(graph: GraphFile) -> Fields:
    """Read ultralytics' or LibreYOLO's metadata, from the ONNX file or from metadata.yaml."""
    raw = graph.metadata or _read_beside(graph, "metadata.yaml")
    metadata = {key: _parse_literal(value) for key, value in raw.items()}
    fields: Fields = {}
    if "names" in metadata:
        fields["class_names"] = _names_by_label(metadata["names"])
    if "imgsz_h" in metadata:  # LibreYOLO
        fields |= {"height": metadata["imgsz_h"], "width": metadata["imgsz_w"]}
    if metadata.get("author") != "Ultralytics":
        return fields
    if metadata.get("task", "detect") != "detect":
        raise detbench.DetbenchError(f"{graph.path}: its task is {metadata['task']}, not detection")
    arguments = metadata.get("args") or {}
    head = metadata.get("head")
    is_detr = head == "RTDETRDecoder" or "RT-DETR" in str(metadata.get("description"))
    preprocessing = conventions().preprocessing["stretch" if is_detr else "letterbox"]
    fields |= msgspec.to_builtins(preprocessing)
    fields |= {"height": metadata["imgsz"][0], "width": metadata["imgsz"][1], "licence": "AGPL-3.0"}
    if not is_detr:
        has_final_boxes = arguments.get("nms") or metadata.get("end2end")
        fields["output"] = "detections" if has_final_boxes else "yolov8"
        if arguments.get("dynamic"):
            fields["stride"] = metadata["stride"]
    elif "head" in metadata:  # without this key, an RT-DETR's layout is left to its shapes
        fields["output"] = "ultralytics-rt-detr"
    return fields


def _rf_detr(graph: GraphFile) -> Fields:
    """Read the JSON that RF-DETR's exporter stores in the ONNX file."""
    if not (metadata := json.loads(graph.metadata.get("rfdetr_inference", "{}"))):
        return {}
    return {
        "class_names": _names_by_label(metadata.get("class_id_to_name") or metadata["class_names"]),
        "resize": "stretch",
        "output": "rf-detr",
        "mean": metadata["means"],
        "std": metadata["stds"],
        "channels": "rgb",
    }


def _transformers(graph: GraphFile) -> Fields:
    """Read the model's and the image processor's configs, which optimum saves beside an export."""
    config = _read_beside(graph, "config.json")
    fields: Fields = {}
    if "id2label" in config:
        fields["class_names"] = _names_by_label(config["id2label"])
    if "logits" in graph.outputs and "model_type" in config:
        fields["output"] = "softmax" if config["model_type"] in SOFTMAX_MODEL_TYPES else "sigmoid"
    if processor := _read_beside(graph, "preprocessor_config.json"):
        resize = resize_rule(processor)
        mean, std = scaling(processor)
        fields |= {
            "width": resize.width,
            "height": resize.height,
            "shorter": resize.shorter,
            "resize": "corner" if resize.mode == "fit" else "stretch",
            "stride": resize.multiple or None,
            "interpolation": resize.interpolation,
            "channels": "rgb",
            "mean": mean,
            "std": std,
        }
    return fields


def _paddle(graph: GraphFile) -> Fields:
    """Read the classes and the preprocessing steps in PaddleDetection's infer_cfg.yml."""
    if not (config := _read_beside(graph, "infer_cfg.yml")):
        return {}
    fields: Fields = {"class_names": _names_by_label(config["label_list"]), "channels": "rgb"}
    fields |= _normalisation([0] * 3, [1] * 3, 255)  # without a step for it, pixels stay 0 to 255
    for step in config["Preprocess"]:
        if step["type"] == "Resize":
            height, width = _pair(step["target_size"])
            fields |= _resizing(width, height, step.get("keep_ratio", True))
        elif step["type"] == "NormalizeImage":
            white = 1 if step.get("is_scale", True) else 255
            if step.get("norm_type") == "none":
                fields |= _normalisation([0] * 3, [1] * 3, white)
            else:
                fields |= _normalisation(step["mean"], step["std"], white)
        elif step["type"] == "Pad":
            height, width = _pair(step["size"])
            fields |= {"width": width, "height": height, "stride": None}
            fields["padding"] = round(_pair(step.get("fill_value", PADDING_GREY_LEVEL))[0])
        elif step["type"] == "PadStride" and step.get("stride", 0) > 0:
            fields |= _padding_to_stride(fields, step["stride"])
    return fields


def _mmdeploy(graph: GraphFile) -> Fields:
    """Read the preprocessing steps in mmdeploy's pipeline.json."""
    tasks = _read_beside(graph, "pipeline.json").get("pipeline", {}).get("tasks", [{}])
    fields: Fields = {}
    for step in tasks[0].get("transforms", []):
        if step["type"] == "Resize":
            width, height = _pair(step.get("size") or step.get("scale"))
            fields |= _resizing(width, height, step.get("keep_ratio", False))
        elif step["type"] == "LetterResize":
            width, height = _pair(step["scale"])
            fields |= {"resize": "letterbox", "width": width, "height": height}
            fields |= {"shorter": None, "stride": None, "padding": _mmdeploy_grey_level(step)}
        elif step["type"] == "Normalize":
            fields |= _normalisation(step["mean"], step["std"], 255)
            fields["channels"] = "rgb" if step.get("to_rgb") else "bgr"
        elif step["type"] == "Pad":
            fields |= _mmdeploy_padding(fields, step)
    return fields


def _mmdeploy_padding(earlier: Fields, step: Fields) -> Fields:
    """Describe a Pad step, given the fields from the steps before it."""
    fields: Fields = {}
    if step.get("size"):
        height, width = _pair(step["size"])
        fields = {"width": width, "height": height, "stride": None}
    elif step.get("pad_to_square"):
        fields = {"stride": None}
    elif (step.get("size_divisor") or 1) > 1:
        fields = _padding_to_stride(earlier, step["size_divisor"])
    # The step's value is a grey level only if no mean has been subtracted yet.
    if fields and not any(earlier.get("mean", ())) and "padding" not in earlier:
        fields["padding"] = _mmdeploy_grey_level(step)
    return fields


def _mmdeploy_grey_level(step: Fields) -> int:
    value = step.get("pad_val", 0)
    return int(_pair(value.get("img", 0) if isinstance(value, dict) else value)[0])


def _pair(value: Any) -> tuple[Any, Any]:
    """Return a list's first two values, or a single value twice."""
    return (value[0], value[1]) if isinstance(value, list) else (value, value)


def _resizing(width: int | None, height: int | None, keeps_ratio: bool) -> Fields:
    """Describe the Resize step of mmdetection and of PaddleDetection.

    When it keeps the ratio, its two sizes limit the image's longer and shorter side, whichever
    way up the image is, and it adds no padding.
    """
    if not (keeps_ratio and width and height):
        return {"resize": "corner" if keeps_ratio else "stretch", "width": width, "height": height}
    shorter, longer = sorted((width, height))
    fields = {"resize": "corner", "width": longer, "height": longer, "stride": 1}
    return fields if shorter == longer else fields | {"shorter": shorter, "rounding": "nearest"}


def _padding_to_stride(earlier: Fields, stride: int) -> Fields:
    """Describe padding with zeros, after normalisation, up to a multiple of `stride`."""
    if "padding" in earlier:  # an earlier step has already padded to the full size
        return {}
    # A description that has a mean pads with it by default.
    return {"stride": stride} if any(earlier.get("mean", ())) else {"stride": stride, "padding": 0}


def _normalisation(mean: Sequence[float], std: Sequence[float], white: float) -> Fields:
    """Convert a mean and std for pixels from 0 to `white` into those for pixels from 0 to 1."""
    return {"mean": [value / white for value in mean], "std": [value / white for value in std]}
