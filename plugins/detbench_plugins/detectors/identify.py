"""Work out which detector a weights file or folder is for, from the names that it contains.

Nothing is unpickled and no framework is imported, so this is quick, and safe on untrusted files.
"""

import json
import pickletools
import zipfile
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any

import detbench
from detbench_plugins.hub import model_type

# Set by judgement: a damaged safetensors file may claim any header length.
MAX_HEADER_BYTES = 64 << 20
# A checkpoint is for the first of these detectors whose fragments all occur in its tensors' names.
TENSOR_NAME_FRAGMENTS = {
    ("mask-rcnn-r50-v2",): ("roi_heads.mask_head", "rpn.head.conv.1."),
    ("mask-rcnn-r50",): ("roi_heads.mask_head",),
    ("faster-rcnn-r50-v2",): ("roi_heads.box_predictor", "rpn.head.conv.1."),
    ("faster-rcnn-mobilenet", "faster-rcnn-mobilenet-320"): ("roi_heads.", "backbone.body.0.0."),
    ("faster-rcnn-r50",): ("roi_heads.box_predictor",),
    ("fcos-r50",): ("head.regression_head.bbox_ctrness",),
    ("retinanet-r50-v2",): ("head.classification_head.conv.0.1.weight",),
    ("retinanet-r50",): ("head.classification_head.cls_logits",),
    ("ssd300",): ("backbone.scale_weight",),
    ("ssdlite320",): ("head.classification_head.module_list.0.0.0.",),
    ("yolov1",): ("yolo1.layers.",),
    ("yolov2",): ("yolo2.layers.",),
    ("yolov4",): ("yolo4.layers.",),
    ("yolov7",): ("layers.105.heads.0.implicit_a",),
    ("yolox-s",): ("head.stems.", "backbone.backbone.stem."),
}
_RUNS_CODE = "can run code, so it is not opened. Export the model to ONNX"
REFUSAL_BY_SUFFIX = {
    ".torchscript": f"is TorchScript, which {_RUNS_CODE}",
    ".pt2": f"is a torch.export program, which {_RUNS_CODE}",
    ".engine": "is a TensorRT engine. Give its ONNX file, with --runtime tensorrt",
    ".tflite": "is a LiteRT model. Export the model to ONNX",
}
_LEGACY_TORCH_MAGIC = b"\x80\x02\x8a\x0a"  # torch.save's first bytes, before it wrote zip files


def detectors_for(path: Path, known_names: Collection[str]) -> Sequence[str]:
    """Return the names or aliases of the detectors that a file or folder could be for, if any.

    An ultralytics model that is not in `known_names` is called `ultralytics`. A kind of model that
    we never open raises `DetbenchError`.
    """
    suffix = path.suffix.lower()
    if suffix in REFUSAL_BY_SUFFIX:
        raise detbench.DetbenchError(f"{path}: {REFUSAL_BY_SUFFIX[suffix]}.")
    try:
        if path.is_dir():
            return _for_folder(path)
        if suffix in (".onnx", ".xml"):
            return ["onnx" if suffix == ".onnx" else "openvino"]
        if suffix == ".safetensors":
            return _for_safetensors(path)
        return _for_torch_file(path, known_names)
    except (OSError, ValueError, zipfile.BadZipFile):
        return []


def is_checkpoint(path: Path) -> bool:
    """Return whether a file is a torch or safetensors checkpoint, judging by its container."""
    if path.is_dir():
        return False
    with open(path, "rb") as file:
        start = file.read(9)
    is_safetensors = path.suffix.lower() == ".safetensors" and start[8:] == b"{"
    return is_safetensors or start.startswith(_LEGACY_TORCH_MAGIC) or zipfile.is_zipfile(path)


def backbone_in(path: Path) -> str:
    """Return the timm backbone that `detbench train` recorded with a model, or "" if none."""
    try:
        if path.is_dir():
            config = json.loads((path / "config.json").read_bytes())["backbone_config"]
            return str(config["backbone"]) if config["model_type"] == "timm_backbone" else ""
        return str(_read_header(path)[1]["backbone"]) if path.suffix == ".safetensors" else ""
    except (OSError, ValueError, LookupError, TypeError):
        return ""


def _for_folder(path: Path) -> Sequence[str]:
    if (path / "card.json").is_file():
        return ["bundle"]
    if any(file.with_suffix(".bin").is_file() for file in path.glob("*.xml")):
        return ["openvino"]
    has_tensors = any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*"))
    if any(path.glob("*.onnx")) and not has_tensors:
        return ["onnx"]
    return ["transformers"] if (path / "config.json").is_file() else []


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a safetensors header, keyed by tensor name, and the metadata that we stored in it."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header: dict[str, Any] = dict(json.loads(file.read(min(length, MAX_HEADER_BYTES))))
    return header, json.loads(header.get("__metadata__", {}).get("detbench", "{}"))


def _for_safetensors(path: Path) -> Sequence[str]:
    header, metadata = _read_header(path)
    if architecture := metadata.get("architecture"):
        return [architecture]
    return _by_tensor_names(header) or (["transformers"] if model_type(path) else [])


def _for_torch_file(path: Path, known_names: Collection[str]) -> Sequence[str]:
    """Identify a `torch.save` archive from the strings in its pickle, without unpickling it."""
    with zipfile.ZipFile(path) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise detbench.DetbenchError(f"{path}: {REFUSAL_BY_SUFFIX['.torchscript']}.")
        if not pickles:
            return []
        with archive.open(pickles[0]) as file:
            strings = [value for _, value, _ in pickletools.genops(file) if isinstance(value, str)]

    def mentions(module: str) -> bool:
        return any(string.startswith(module) for string in strings)

    if mentions("torchvision.models.detection."):
        raise detbench.DetbenchError(f"{path}: is a whole pickled model. Save model.state_dict().")
    if mentions("models.yolo "):  # the original YOLOv5 and YOLOv7 repositories
        raise detbench.DetbenchError(f"{path}: needs its own repository's code. Export it to ONNX.")
    if not mentions("ultralytics."):
        return _by_tensor_names(strings)
    # A dict's value follows its key in the pickle. Reversing keeps each key's first value.
    value_of = dict(reversed(list(pairwise(strings))))
    # PureWindowsPath splits at both kinds of slash.
    config_name = PureWindowsPath(value_of.get("yaml_file", "")).stem.removesuffix("u")
    names = config_name, config_name + value_of.get("scale", "")
    return [next((name for name in names if name in known_names), "ultralytics")]


def _by_tensor_names(tensor_names: Collection[str]) -> Sequence[str]:
    for detectors, fragments in TENSOR_NAME_FRAGMENTS.items():
        if all(any(fragment in name for name in tensor_names) for fragment in fragments):
            return detectors
    return []
