"""Any ONNX file, with its preprocessing and output layout declared in TOML beside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import onnx
import torch
from torch import Tensor

import detbench
from detbench import Batch, Detections
from detbench_plugins.pytorch.detector import best_pairs, require_device
from detbench_plugins.pytorch.letterbox import centred, resize

Triple = tuple[float, float, float]
Side = Annotated[int, msgspec.Meta(ge=1, le=8192)]
CANDIDATES = 30_000
NMS_FREE = detbench.Recipe("none", score_floor=0.001, max_detections=300)


class Declared(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """Nothing that changes the boxes has a default, since a wrong guess gives a wrong AP."""

    class_names: list[str]
    width: Side
    height: Side
    resize: Literal["letterbox", "stretch"]
    channels: Literal["rgb", "bgr"]
    mean: Triple
    std: Triple
    """The network sees (pixel / 255 - mean) / std."""
    output: Literal["yolov8", "yolov5", "detections", "sigmoid", "softmax"]
    boxes: Literal["xyxy", "cxcywh", "xywh"]
    normalised: bool
    recipe: detbench.Recipe | None = None


def load(options: detbench.LoadOptions) -> detbench.Detector:
    if options.weights is None or options.weights.suffix != ".onnx":
        raise detbench.DetbenchError("Write onnx=MODEL.onnx, with MODEL.toml beside it")
    if not (card := options.weights.with_suffix(".toml")).exists():
        fields = ", ".join(Declared.__struct_fields__[:-1])
        raise detbench.DetbenchError(f"{card}: is missing. It declares {fields}.")
    declared = detbench.read_record(card, Declared)
    if options.size not in (None, max(declared.width, declared.height)):
        raise detbench.Unsupported(f"{card.name} fixes its size")
    try:
        onnx.checker.check_model(options.weights)
    except (onnx.checker.ValidationError, ValueError):
        raise detbench.DetbenchError(f"{options.weights}: not a whole ONNX model") from None
    return OnnxFile(options.weights, declared, require_device(options.device))


class OnnxFile(detbench.StagedDetector):
    def __init__(self, file: Path, declared: Declared, device: torch.device) -> None:
        self.declared, self.device, self.class_names = declared, device, declared.class_names
        self.networks, self.input_size = {"model": file}, max(declared.width, declared.height)
        usual = msgspec.structs.replace(NMS_FREE, method="greedy", iou=0.7)
        self.recipe = declared.recipe or (usual if declared.output.startswith("yolo") else NMS_FREE)
        self._mean, self._std = (
            torch.tensor(values, device=device)[:, None, None]
            for values in (declared.mean, declared.std)
        )

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def preprocess(self, images: Sequence[detbench.Pixels]) -> Batch:
        shape, resized = (self.declared.height, self.declared.width), []
        for image in images:
            (rows, columns), stretch = image.shape[:2], self.declared.resize == "stretch"
            scale = min(shape[0] / rows, shape[1] / columns)
            resized.append(resize(image, *(shape if stretch else (rows * scale, columns * scale))))
        [pixels], transforms = centred(images, resized, shape, self.device)
        pixels = pixels.flip(1) if self.declared.channels == "bgr" else pixels
        return Batch((((pixels - self._mean) / self._std).contiguous(),), transforms)

    def decode(self, outputs: Any, batch: Batch, score_floor: float) -> list[Detections]:
        found, declared = [], self.declared
        for of_image in zip(*outputs, strict=True):
            boxes, scores, labels = self._candidates(
                [output.float() for output in of_image], score_floor
            )
            if declared.normalised:
                boxes = boxes * boxes.new_tensor([declared.width, declared.height] * 2)
            if declared.boxes != "xyxy":
                boxes = getattr(detbench.boxes, f"{declared.boxes}_to_xyxy")(boxes)
            found.append(Detections(boxes, scores, labels))
        return found

    def _candidates(self, outputs: list[Tensor], floor: float) -> tuple[Tensor, Tensor, Tensor]:
        layout, classes = self.declared.output, len(self.class_names)
        columns = {
            "yolov8": [4 + classes],
            "yolov5": [5 + classes],
            "detections": [6],
            "sigmoid": [classes, 4],
            "softmax": [classes + 1, 4],
        }[layout]
        table = outputs[0].mT if layout == "yolov8" and outputs[0].ndim == 2 else outputs[0]
        if [output.shape[1:] for output in (table, *outputs[1:])][: len(columns)] != [
            (n,) for n in columns
        ]:
            raise detbench.DetbenchError(
                f"output = {layout!r} with {classes} class names needs {columns} values per box, "
                f"but per image the model gives {[list(output.shape) for output in outputs]}"
            )
        if layout == "detections":
            table = table[~(table[:, 4] < floor)]
            return table[:, :4], table[:, 4], table[:, 5]
        if layout.startswith("yolo"):
            boxes, chances = table[:, :4], table[:, -classes:]
            chances = chances * table[:, 4:5] if layout == "yolov5" else chances
        else:
            boxes, chances = (
                outputs[1],
                table.sigmoid() if layout == "sigmoid" else table.softmax(1)[:, :-1],
            )
        if layout == "softmax":  # one class per box
            chances = chances.where(chances == chances.amax(1, keepdim=True), -torch.inf)
        rows, labels, scores = best_pairs(
            chances, lambda values, _: values, max(floor, -1), CANDIDATES
        )
        return boxes[rows], scores, labels
