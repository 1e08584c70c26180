"""Open transformers models from a folder, contacting no host and running no code of theirs."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers

import detbench
from detbench_plugins.pytorch.checkpoints import first_line
from detbench_plugins.pytorch.detector import seeded

PROMPTED = ("owlvit", "owlv2", "grounding-dino")
_FROM_DISK = {"local_files_only": True, "trust_remote_code": False}
_R18 = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}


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
            return _seeded(name)
        folder = options.weights if options.weights.is_dir() else options.weights.parent
        try:
            config = transformers.AutoConfig.from_pretrained(folder, **_FROM_DISK)
            prompted = config.model_type in PROMPTED
            kind = (
                "AutoModelForZeroShotObjectDetection" if prompted else "AutoModelForObjectDetection"
            )
            model, report = getattr(transformers, kind).from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True, **_FROM_DISK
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


def tokenizer_of(options: detbench.LoadOptions) -> Any:
    assert options.weights is not None
    folder = options.weights if options.weights.is_dir() else options.weights.parent
    with _offline_and_quiet():
        return transformers.AutoTokenizer.from_pretrained(folder, **_FROM_DISK)


def from_config(config: Any, seed: int = 0) -> Any:
    """A model with fresh weights."""
    with _offline_and_quiet(), seeded(seed):
        return transformers.AutoModelForObjectDetection.from_config(config)


def _seeded(name: str) -> tuple[Any, Any]:
    if name == "detr-r50":
        config = transformers.DetrConfig(id2label=dict(enumerate(detbench.COCO_SLOTS)))
        return from_config(config), transformers.DetrImageProcessor()
    if not name.startswith("rtdetr"):
        raise detbench.Unsupported(f"{name} has no untrained form")
    smaller = {}
    if name == "rtdetr-r18":
        backbone = transformers.RTDetrResNetConfig(**_R18, out_indices=[2, 3, 4])
        smaller = {"backbone_config": backbone, "encoder_in_channels": [128, 256, 512]}
        smaller |= {"decoder_layers": 3, "hidden_expansion": 0.5}
    config = transformers.RTDetrConfig(id2label=dict(enumerate(detbench.COCO_CLASSES)), **smaller)
    return from_config(config), transformers.RTDetrImageProcessor()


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
        side = -(-size // 32) * 32
        processor.size = type(processor.size)(height=side, width=side)
    if pads_to_a_size(processor):
        side = max(size, processor.size.get("height") or 0)
        processor.pad_size = type(processor.size)(height=side, width=side)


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
