"""Which detector a file holds, from the names in it. Nothing is unpickled or imported."""

import json
import pickletools
import zipfile
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import detbench

MOST_HEADER_BYTES = 64 << 20
# Tensors that only one model has all of, among those that come later here.
MARKS = {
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
_SCRIPT = "can run code, so it is not opened. Export the model to ONNX"
UNREADABLE = {
    ".torchscript": f"is TorchScript, which {_SCRIPT}",
    ".pt2": f"is a torch.export program, which {_SCRIPT}",
    ".engine": "is a TensorRT engine. Give its ONNX file, with --runtime tensorrt",
    ".tflite": "is a LiteRT model. Export the model to ONNX",
}
_OLD_TORCH_START = b"\x80\x02\x8a\x0a"


def architectures(path: Path, known: Collection[str]) -> Sequence[str]:
    """The detectors, by name or alias, that a file or folder could be for. It may be none.

    Raises `DetbenchError` for a model of a kind that is never opened.
    """
    suffix = path.suffix.lower()
    if suffix in UNREADABLE:
        raise detbench.DetbenchError(f"{path}: {UNREADABLE[suffix]}.")
    try:
        if path.is_dir():
            return _in_folder(path)
        if suffix in (".onnx", ".xml"):
            return ["onnx" if suffix == ".onnx" else "openvino"]
        return _in_safetensors(path) if suffix == ".safetensors" else _in_torch_file(path, known)
    except (OSError, ValueError, zipfile.BadZipFile):
        return []


def _in_folder(path: Path) -> Sequence[str]:
    if (path / "card.json").is_file():
        return ["bundle"]
    if any(file.with_suffix(".bin").is_file() for file in path.glob("*.xml")):
        return ["openvino"]
    has_tensors = any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*"))
    if any(path.glob("*.onnx")) and not has_tensors:
        return ["onnx"]
    return ["transformers"] if (path / "config.json").is_file() else []


def model_type(path: Path) -> str:
    """Of a transformers folder, or of the one that a file lies in; empty if it is none."""
    try:
        config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
        return str(config["model_type"])
    except (OSError, ValueError, LookupError, TypeError):
        return ""


def is_a_checkpoint(path: Path) -> bool:
    """Whether a file is whole, as far as its frame shows, and from torch or safetensors."""
    if path.is_dir():
        return False
    with open(path, "rb") as file:
        start = file.read(9)
    is_safetensors = path.suffix.lower() == ".safetensors" and start[8:] == b"{"
    return is_safetensors or start.startswith(_OLD_TORCH_START) or zipfile.is_zipfile(path)


def backbone_in(path: Path) -> str:
    """The timm model that `detbench train` gave it, if any."""
    try:
        if path.is_dir():
            config = json.loads((path / "config.json").read_bytes())["backbone_config"]
            return str(config["backbone"]) if config["model_type"] == "timm_backbone" else ""
        return str(_header(path)[1]["backbone"]) if path.suffix == ".safetensors" else ""
    except (OSError, ValueError, LookupError, TypeError):
        return ""


def _header(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A safetensors file's tensors by name, and our card in it."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header: dict[str, Any] = dict(json.loads(file.read(min(length, MOST_HEADER_BYTES))))
    return header, json.loads(header.get("__metadata__", {}).get("detbench", "{}"))


def _in_safetensors(path: Path) -> Sequence[str]:
    header, card = _header(path)
    if architecture := card.get("architecture"):
        return [architecture]
    return _by_marks(header) or (["transformers"] if model_type(path) else [])


def _in_torch_file(path: Path, known: Collection[str]) -> Sequence[str]:
    with zipfile.ZipFile(path) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise detbench.DetbenchError(f"{path}: {UNREADABLE['.torchscript']}.")
        if not pickles:
            return []
        with archive.open(pickles[0]) as pickle:
            texts = _texts_in(pickle)
    if any(text.startswith("torchvision.models.detection.") for text in texts):
        raise detbench.DetbenchError(f"{path}: is a whole pickled model. Save model.state_dict().")
    if any(text.startswith("models.yolo ") for text in texts):
        raise detbench.DetbenchError(f"{path}: needs its own repository's code. Export it to ONNX.")
    if not any(text.startswith("ultralytics.") for text in texts):
        return _by_marks(texts)
    following = dict(reversed(list(pairwise(texts))))
    layout = PureWindowsPath(following.get("yaml_file", "")).stem.removesuffix("u")
    names = layout, layout + following.get("scale", "")
    return [next((name for name in names if name in known), "ultralytics")]


def _texts_in(pickle: IO[bytes]) -> list[str]:
    return [value for _, value, _ in pickletools.genops(pickle) if isinstance(value, str)]


def _by_marks(tensor_names: Collection[str]) -> Sequence[str]:
    for detectors, marks in MARKS.items():
        if all(any(mark in name for name in tensor_names) for mark in marks):
            return detectors
    return []
