"""Open transformers models from a folder, contacting no host and running no code of theirs."""

import inspect
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import detbench
from detbench_plugins.detectors.catalogue import catalogue
from detbench_plugins.hub import PROMPTED
from detbench_plugins.pytorch.checkpoints import first_line, timm_backbone
from detbench_plugins.pytorch.detector import seeded

_FROM_DISK = {"local_files_only": True, "trust_remote_code": False}


@contextmanager
def _offline_and_quiet() -> Iterator[None]:
    """Even a local config can ask the Hub about its backbone."""
    log = transformers.logging
    level = log.get_verbosity()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True), seeded():
            yield
    finally:
        log.set_verbosity(level)


def restore(name: str, options: detbench.LoadOptions) -> tuple[Any, Any]:
    """The model and its processor."""
    with _offline_and_quiet():
        if options.weights is None:
            return _seeded(name, options.backbone)
        folder = options.weights if options.weights.is_dir() else options.weights.parent
        try:
            config = transformers.AutoConfig.from_pretrained(folder, **_FROM_DISK)
            _allow_any_input_size(config)
            prompted = config.model_type in PROMPTED
            kind = (
                "AutoModelForZeroShotObjectDetection" if prompted else "AutoModelForObjectDetection"
            )
            model, report = getattr(transformers, kind).from_pretrained(
                folder, config=config, dtype=torch.float32, output_loading_info=True, **_FROM_DISK
            )
            processor = transformers.AutoImageProcessor.from_pretrained(
                folder, backend="torchvision", **_FROM_DISK
            )
        except Exception as error:  # transformers raises many kinds
            cause = first_line(str(error))
            raise detbench.DetbenchError(
                f"{folder}: not a detection model and processor from save_pretrained: {cause}"
            ) from None
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise detbench.DetbenchError(
            f"{folder}: lacks {len(missing)} tensors, such as {missing[0]}"
        )
    return model, processor


def _allow_any_input_size(config: Any) -> None:
    """Make RT-DETR, D-FINE and DEIMv2 compute position embeddings and anchors for each input.

    With `eval_size` set, the original models use a stored position embedding, but transformers
    uses none at all. With `anchor_image_size` set, its anchors fit that one input size.
    """
    for name in ("eval_size", "anchor_image_size"):
        if hasattr(config, name):
            setattr(config, name, None)


def tokenizer_of(options: detbench.LoadOptions) -> Any:
    assert options.weights is not None
    folder = options.weights if options.weights.is_dir() else options.weights.parent
    with _offline_and_quiet():
        return transformers.AutoTokenizer.from_pretrained(folder, **_FROM_DISK)


def from_config(config: Any, seed: int = 0) -> Any:
    """A model with fresh weights."""
    with _offline_and_quiet(), seeded(seed):
        return transformers.AutoModelForObjectDetection.from_config(config)


def _seeded(name: str, backbone: str | None) -> tuple[Any, Any]:
    if not (entry := catalogue()[name]).layout:
        raise detbench.Unsupported(f"{name} has no untrained form")
    layouts = tomllib.loads(Path(__file__).with_name("untrained.toml").read_text("utf-8"))
    layout = layouts[entry.layout]
    names = detbench.COCO_SLOTS if layout.get("has_coco_slots") else detbench.COCO_CLASSES
    config = transformers.AutoConfig.for_model(
        entry.model,
        id2label=dict(enumerate(names)),
        backbone_config=layout.get("backbone"),
        **layout.get("config", {}),
    )
    if backbone:
        put_on_backbone(name, config, backbone)
    square = (
        {"size": dict.fromkeys(("height", "width"), layout["size"])} if "size" in layout else {}
    )
    return from_config(config), getattr(transformers, layout["processor"])(**square)


def put_on_backbone(name: str, config: Any, backbone: str, pretrained: bool = False) -> Any:
    """Put a timm model into a config, and give that model."""
    if not hasattr(config, "encoder_in_channels"):
        raise detbench.DetbenchError(f"{name} takes no other backbone than its own")
    levels = list(range(-len(config.encoder_in_channels), 0))
    trunk = timm_backbone(backbone, levels, pretrained)
    stages = len(trunk.feature_info.info)
    config.backbone_config = transformers.TimmBackboneConfig(
        backbone=backbone, out_indices=[stages + level for level in levels]
    )
    config.encoder_in_channels = trunk.feature_info.channels()
    return trunk


def set_input_size(model: Any, processor: Any, size: int | None) -> None:
    """Scale every image so that its longer side has this length."""
    if not size:
        return
    if processor.size.get("longest_edge") or processor.size.get("max_height"):
        bounds = (
            "max_height max_width"
            if processor.size.get("max_height")
            else "shortest_edge longest_edge"
        )
        processor.size = type(processor.size)(**dict.fromkeys(bounds.split(), size))
    elif model.config.model_type.startswith("owl") and size != processor.size["height"]:
        raise detbench.Unsupported(f"OWL-ViT is made for size {processor.size['height']} alone")
    else:
        step = _size_step(model.config)
        side = -(-size // step) * step
        processor.size = type(processor.size)(height=side, width=side)
    if pads_to_a_size(processor):
        side = max(size, processor.size.get("height") or 0)
        processor.pad_size = type(processor.size)(height=side, width=side)


def _size_step(config: Any) -> int:
    """RF-DETR's and LW-DETR's backbones cut their input into windows of whole patches."""
    backbone = getattr(config, "backbone_config", None)
    windows = getattr(backbone, "num_windows_side", None) or getattr(backbone, "num_windows", 0)
    return int(windows * backbone.patch_size) if backbone and windows else 32


def pads_to_a_size(processor: Any) -> bool:
    return bool(getattr(processor, "do_pad", False) and getattr(processor, "pad_size", None))


def takes_a_mask(model: Any) -> bool:
    return "pixel_mask" in inspect.signature(model.forward).parameters


def box_frames(
    model: Any, processor: Any, inputs: Any, images: Sequence[detbench.Pixels]
) -> list[tuple[float, float]]:
    """For each image: the width and height, in its own pixels, that boxes are fractions of.

    That takes in the padding where the processor's labels do, or the model cannot tell it apart.
    """
    sizes = [(float(image.shape[1]), float(image.shape[0])) for image in images]
    if "pixel_mask" not in inputs or (takes_a_mask(model) and not pads_to_a_size(processor)):
        return sizes
    mask = inputs["pixel_mask"]
    used = zip(mask[:, 0].sum(1).tolist(), mask[:, :, 0].sum(1).tolist(), strict=True)
    return [
        (width * mask.shape[2] / columns, height * mask.shape[1] / rows)
        for (width, height), (columns, rows) in zip(sizes, used, strict=True)
    ]
