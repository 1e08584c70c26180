"""Load and build transformers' detection models, without contacting a host or running their code.

A processor is transformers' image processor, which resizes, normalises and pads a model's input.
"""

import inspect
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import transformers

import detbench
from detbench_plugins.detectors.catalogue import catalogue
from detbench_plugins.hub import OPEN_VOCABULARY_TYPES, model_folder
from detbench_plugins.lazy import overridden
from detbench_plugins.pytorch.checkpoints import first_line, timm_backbone
from detbench_plugins.pytorch.detector import as_planes, round_up, seeded

_FROM_DISK = {"local_files_only": True, "trust_remote_code": False}


@contextmanager
def _offline_and_quiet(seed: int = 0) -> Iterator[None]:
    """Silence transformers, seed torch, and switch the Hub client off.

    `local_files_only` is not enough, because a local config can ask the Hub about its backbone.
    """
    log = transformers.logging
    level = log.get_verbosity()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        with overridden(huggingface_hub.constants, "HF_HUB_OFFLINE", True), seeded(seed):
            yield
    finally:
        log.set_verbosity(level)


def restore(name: str, options: detbench.LoadOptions) -> tuple[Any, Any]:
    """Return the model and processor in `options.weights`, or a seeded random model without it."""
    with _offline_and_quiet():
        if options.weights is None:
            return _untrained(name, options.backbone)
        folder = model_folder(options.weights)
        try:
            config = transformers.AutoConfig.from_pretrained(folder, **_FROM_DISK)
            _allow_any_input_size(config)
            auto_model = (
                transformers.AutoModelForZeroShotObjectDetection
                if config.model_type in OPEN_VOCABULARY_TYPES
                else transformers.AutoModelForObjectDetection
            )
            model, report = auto_model.from_pretrained(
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


def load_tokenizer(options: detbench.LoadOptions) -> Any:
    """Load the tokenizer that is saved with an open-vocabulary model's weights."""
    assert options.weights is not None
    folder = model_folder(options.weights)
    with _offline_and_quiet():
        return transformers.AutoTokenizer.from_pretrained(folder, **_FROM_DISK)


def from_config(config: Any, seed: int = 0) -> Any:
    """Build a model with random weights."""
    with _offline_and_quiet(seed):
        return transformers.AutoModelForObjectDetection.from_config(config)


def _untrained(name: str, backbone: str | None) -> tuple[Any, Any]:
    """Build a model with COCO's classes, and its processor, from their table in untrained.toml."""
    entry = catalogue()[name]
    if not entry.layout:
        raise detbench.Unsupported(f"{name} has no untrained form")
    tables = tomllib.loads(Path(__file__).with_name("untrained.toml").read_text("utf-8"))
    table = tables[entry.layout]
    class_names = detbench.COCO_SLOTS if table.get("has_coco_slots") else detbench.COCO_CLASSES
    config = transformers.AutoConfig.for_model(
        entry.model,
        id2label=dict(enumerate(class_names)),
        backbone_config=table.get("backbone"),
        **table.get("config", {}),
    )
    if backbone:
        set_backbone(name, config, backbone)
    side = table.get("size")
    settings = {"size": {"height": side, "width": side}} if side else {}
    return from_config(config), getattr(transformers, table["processor"])(**settings)


def set_backbone(name: str, config: Any, backbone: str, pretrained: bool = False) -> Any:
    """Change `config` to use a timm backbone, and return an instance of that backbone."""
    if not hasattr(config, "encoder_in_channels"):
        raise detbench.DetbenchError(f"{name} takes no other backbone than its own")
    levels = list(range(-len(config.encoder_in_channels), 0))
    timm_model = timm_backbone(backbone, levels, pretrained)
    stage_count = len(timm_model.feature_info.info)
    config.backbone_config = transformers.TimmBackboneConfig(
        backbone=backbone, out_indices=[stage_count + level for level in levels]
    )
    config.encoder_in_channels = timm_model.feature_info.channels()
    return timm_model


def set_input_size(model: Any, processor: Any, size: int | None) -> None:
    """Make the processor scale every image's longer side to `size` pixels. None changes nothing.

    If the processor stretches images to a square, the size is rounded up to one the model takes.
    """
    if not size:
        return
    size_type = type(processor.size)
    if processor.size.get("max_height"):
        processor.size = size_type(max_height=size, max_width=size)
    elif processor.size.get("longest_edge"):
        processor.size = size_type(shortest_edge=size, longest_edge=size)
    elif model.config.model_type.startswith("owl") and size != processor.size["height"]:
        raise detbench.Unsupported(f"OWL-ViT is made for size {processor.size['height']} alone")
    else:
        side = round_up(size, _size_multiple(model.config))
        processor.size = size_type(height=side, width=side)
    if pads_to_fixed_size(processor):
        side = max(size, processor.size.get("height") or 0)
        processor.pad_size = size_type(height=side, width=side)


def _size_multiple(config: Any) -> int:
    """Return the number of pixels that the input's sides must be a multiple of.

    RF-DETR's and LW-DETR's backbones cut their input into windows of whole patches. The other
    backbones have a stride of 32.
    """
    backbone = getattr(config, "backbone_config", None)
    windows = getattr(backbone, "num_windows_side", None) or getattr(backbone, "num_windows", 0)
    return int(windows * backbone.patch_size) if backbone and windows else 32


def pads_to_fixed_size(processor: Any) -> bool:
    return bool(getattr(processor, "do_pad", False) and getattr(processor, "pad_size", None))


def takes_pixel_mask(model: Any) -> bool:
    return "pixel_mask" in inspect.signature(model.forward).parameters


def process_images(processor: Any, images: Sequence[detbench.Pixels], device: torch.device) -> Any:
    """Run the processor on the device, and return its `pixel_values` and any `pixel_mask`."""
    return processor(
        images=[as_planes(image, device) for image in images],
        input_data_format="channels_first",
        return_tensors="pt",
    )


def box_reference_sizes(
    model: Any, processor: Any, inputs: Any, images: Sequence[detbench.Pixels]
) -> list[tuple[float, float]]:
    """Return the width and height, in each image's own pixels, that its boxes are fractions of.

    That is the image's size, unless the model's boxes also span the padding. They do if the
    processor pads to a fixed size, or if the model takes no mask to show it where the padding is.
    """
    sizes = [(float(image.shape[1]), float(image.shape[0])) for image in images]
    if "pixel_mask" not in inputs or (
        takes_pixel_mask(model) and not pads_to_fixed_size(processor)
    ):
        return sizes
    mask = inputs["pixel_mask"]
    resized_sizes = zip(mask[:, 0].sum(1).tolist(), mask[:, :, 0].sum(1).tolist(), strict=True)
    return [
        (width * mask.shape[2] / columns, height * mask.shape[1] / rows)
        for (width, height), (columns, rows) in zip(sizes, resized_sizes, strict=True)
    ]
