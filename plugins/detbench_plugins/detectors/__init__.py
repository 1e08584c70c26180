"""The catalogue of built-in detectors. Importing it imports no framework."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import detbench
from detbench_plugins.detectors.identify import (
    MODEL_TYPES,
    architectures,
    is_a_checkpoint,
    model_type,
)
from detbench_plugins.hub import HubModel, hub_model
from detbench_plugins.lazy import lazy

TORCHVISION_HOST = "https://download.pytorch.org/models"
ULTRALYTICS_HOST = "https://github.com/ultralytics/assets/releases/download/v8.4.0"

TORCHVISION = {  # name: family, builder, start of the weights' SHA-256, published AP
    "faster-rcnn-r50": ("Faster R-CNN", "fasterrcnn_resnet50_fpn", "258fb6c6", 37.0),
    "faster-rcnn-r50-v2": ("Faster R-CNN", "fasterrcnn_resnet50_fpn_v2", "dd69338a", 46.7),
    "faster-rcnn-mobilenet": (
        "Faster R-CNN", "fasterrcnn_mobilenet_v3_large_fpn", "fb6a3cc7", 32.8,
    ),
    "faster-rcnn-mobilenet-320": (
        "Faster R-CNN", "fasterrcnn_mobilenet_v3_large_320_fpn", "907ea3f9", 22.8,
    ),
    "mask-rcnn-r50": ("Mask R-CNN", "maskrcnn_resnet50_fpn", "bf2d0c1e", 37.9),
    "mask-rcnn-r50-v2": ("Mask R-CNN", "maskrcnn_resnet50_fpn_v2", "73cbd019", 47.4),
    "retinanet-r50": ("RetinaNet", "retinanet_resnet50_fpn", "eeacb38b", 36.4),
    "retinanet-r50-v2": ("RetinaNet", "retinanet_resnet50_fpn_v2", "5905b1c5", 41.5),
    "fcos-r50": ("FCOS", "fcos_resnet50_fpn", "99b0c9b7", 39.2),
    "ssd300": ("SSD", "ssd300_vgg16", "b556d3b4", 25.1),
    "ssdlite320": ("SSD", "ssdlite320_mobilenet_v3_large", "a79551df", 21.3),
}  # fmt: skip
ULTRALYTICS: dict[str, dict[str, float | None]] = {  # family: published AP by name
    "YOLOv8": {"yolov8n": 37.3, "yolov8s": 44.9, "yolov8m": 50.2, "yolov8l": 52.9, "yolov8x": 53.9},
    "YOLOv3": {"yolov3-tiny": None},
    "YOLOv5": {"yolov5n": 34.3, "yolov5s": 43.0},
    "YOLOv10": {"yolov10n": 38.5, "yolov10s": 46.3},
    "YOLO11": {"yolo11n": 39.5, "yolo11s": 47.0},
    "RT-DETR": {"rtdetr-l": 53.0},
}
TRANSFORMERS = {  # name: family, repository, published AP
    "detr-r50": ("DETR", "facebook/detr-resnet-50", 42.0),
    "rtdetr-r18": ("RT-DETR", "PekingU/rtdetr_r18vd", 46.5),
    "rtdetr-r50": ("RT-DETR", "PekingU/rtdetr_r50vd", 53.1),
    "owlvit-b32": ("OWL-ViT", "google/owlvit-base-patch32", None),
    "grounding-dino-tiny": ("Grounding DINO", "IDEA-Research/grounding-dino-tiny", 48.4),
}
PROMPTED = ("OWL-ViT", "Grounding DINO")
SAVED_MODEL_SUFFIXES = (".json", ".txt", ".safetensors", ".bin")
EXPORTED = ("onnx", "openvino", "bundle")
DEFAULTS = ("faster-rcnn-r50", "retinanet-r50", "fcos-r50", "yolov8n", "detr-r50")


@detbench.hookimpl
def detbench_detectors() -> Iterator[detbench.DetectorSpec]:
    specs = list(_catalogue())
    by_name = {name: spec for spec in specs for name in (spec.name, *spec.aliases)}
    held_by = cache(partial(architectures, known=by_name.keys()))
    for spec in specs:
        yield replace(
            spec,
            default=spec.name in DEFAULTS,
            options=spec.options or (),
            opens=partial(_opens, {spec.name, *spec.aliases}, held_by),
            identify=partial(_identify, spec, by_name, held_by),
        )


def _opens(names: set[str], held_by: Callable[[Path], Sequence[str]], path: Path) -> bool:
    return not names.isdisjoint(held_by(path))


def _identify(
    asked: detbench.DetectorSpec,
    by_name: Mapping[str, detbench.DetectorSpec],
    held_by: Callable[[Path], Sequence[str]],
    path: Path,
) -> str:
    """ultralytics and transformers load any model of their own, so a row takes its file's name."""
    held = [by_name[name] for name in held_by(path) if name in by_name]
    is_exported = any(spec.name in EXPORTED for spec in held)
    if asked.extra == "transformers" and not is_exported and (kind := model_type(path)):
        return asked.name if asked.name in MODEL_TYPES.get(kind, ()) else "transformers"
    opens_checkpoints = asked.extra != "transformers" and asked.name not in EXPORTED
    if asked in held or (not held and opens_checkpoints and is_a_checkpoint(path)):
        return asked.name
    if held and asked.extra == held[0].extra == "ultralytics":
        return asked.name if asked.named_by_weights else held[0].name
    if held:
        kind = held[0].family.removeprefix("any ") if held[0].named_by_weights else held[0].name
        raise detbench.DetbenchError(
            f"{path}: its kind is {kind}, not {asked.name}. Give the path alone, without a name."
        )
    wanted = "a folder from save_pretrained" if asked.extra == "transformers" else "a whole file"
    raise detbench.DetbenchError(f"{path}: is not {wanted} of weights for {asked.name}")


def _catalogue() -> Iterator[detbench.DetectorSpec]:
    yield from _torchvision()
    yield from _ultralytics()
    yield from _transformers()
    yield detbench.DetectorSpec(
        name="yolo-grid",
        family="YOLO (anchors)",
        licence="MIT",
        requires=("torch", "timm", "safetensors"),
        extra="torchvision",
        needs_weights=True,
        load=lazy("detectors.yolo_grid:load"),
        train=lazy("detectors.yolo_grid:train"),
    )
    of_a_file = partial(detbench.DetectorSpec, needs_weights=True, named_by_weights=True)
    for name, family, extra in (
        ("onnx", "ONNX file", "onnxruntime"),
        ("openvino", "OpenVINO file", "openvino"),
    ):
        yield of_a_file(
            name=name,
            family=family,
            requires=(name,),
            extra=extra,
            weight_files=lazy("foreign.graph_files:files_of"),
            examine=lazy("foreign.inference:examine"),
            load=lazy("foreign.inference:load"),
        )
    yield of_a_file(name="bundle", family="bundle", load=lazy("portable.detector:load"))


def _torchvision() -> Iterator[detbench.DetectorSpec]:
    for name, (family, builder, sha256, ap) in TORCHVISION.items():
        file = builder if builder.startswith("fasterrcnn_mobilenet") else f"{builder}_coco"
        adapter = "torchvision_rcnn" if "rcnn" in builder else "torchvision"
        yield detbench.DetectorSpec(
            name=name,
            aliases=(builder,),
            family=family,
            licence="BSD-3-Clause",
            published_ap=ap,
            requires=("torch", "torchvision", "safetensors"),
            extra="torchvision",
            weights=detbench.Download(f"{TORCHVISION_HOST}/{file}-{sha256}.pth", sha256),
            options=("weights",),
            load=lazy(f"detectors.{adapter}:load", builder),
            train=None if family == "Mask R-CNN" else lazy("training.torchvision:train", builder),
        )


def _ultralytics_asset(written: str) -> detbench.Download | None:
    is_asset = written.startswith(("yolo", "rtdetr")) and "/" not in written
    file = written.removesuffix(".pt") + ".pt"
    return detbench.Download(f"{ULTRALYTICS_HOST}/{file}") if is_asset else None


def _ultralytics() -> Iterator[detbench.DetectorSpec]:
    named = [(name, family, ap) for family, aps in ULTRALYTICS.items() for name, ap in aps.items()]
    for name, family, ap in [*named, ("ultralytics", "any ultralytics", None)]:
        generic = name == "ultralytics"
        # ultralytics publishes YOLOv3 and YOLOv5 only with its anchor-free head, marked "u".
        asset = f"{name}u" if family in ("YOLOv3", "YOLOv5") else name
        yield detbench.DetectorSpec(
            name=name,
            family=family,
            licence="AGPL-3.0",
            published_ap=ap,
            requires=("torch", "ultralytics", "safetensors"),
            extra="ultralytics",
            weights=None if generic else _ultralytics_asset(asset),
            find_weights=_ultralytics_asset if generic else None,
            needs_weights=generic,
            named_by_weights=generic,
            options=("weights",) if family == "RT-DETR" else ("weights", "padding"),
            alternatives=() if family == "RT-DETR" else ({"padding": "tight"},),
            load=lazy("detectors.ultralytics:load", name),
            train=lazy("training.ultralytics:train", name) if name.startswith("yolo") else None,
        )


def _saved_model_files(weights: Path) -> list[Path]:
    """transformers reads the whole folder that a given file lies in."""
    return [file for file in weights.parent.iterdir() if file.suffix in SAVED_MODEL_SUFFIXES]


def _transformers() -> Iterator[detbench.DetectorSpec]:
    generic = {"transformers": ("any transformers", None, None)}
    for name, (family, repository, ap) in {**TRANSFORMERS, **generic}.items():
        yield detbench.DetectorSpec(
            name=name,
            family=family,
            licence="Apache-2.0" if repository else "",
            published_ap=ap,
            requires=("torch", "torchvision", "transformers", "timm"),
            extra="transformers",
            weights=HubModel(repository) if repository else None,
            find_weights=hub_model,
            needs_weights=not repository,
            named_by_weights=not repository,
            weight_files=_saved_model_files,
            load=lazy("detectors.transformers_loading:load", name),
            train=None if family in PROMPTED else lazy("training.transformers:train", name),
        )
