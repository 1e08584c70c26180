"""Build and open ultralytics models, without the side effects of importing that library."""

import importlib
import os
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import torch
from PIL import Image

import detbench
from detbench_plugins.pytorch.batch_norm import settle_batch_norms
from detbench_plugins.pytorch.checkpoints import CheckpointInfo, load_state, read_checkpoint
from detbench_plugins.pytorch.detector import seeded
from detbench_plugins.pytorch.pickles import WHICH, choose_copy

DEFAULT_SIZE = 640


def _import_tasks() -> Any:
    """The import replaces two functions and changes thread counts; put all of that back."""
    threads = torch.get_num_threads(), cv2.getNumThreads()
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(Image, "open", Image.open),
        mock.patch.object(torch, "save", torch.save),
    ):
        module = importlib.import_module("ultralytics.nn.tasks")
    torch.set_num_threads(threads[0])
    cv2.setNumThreads(threads[1])
    return module


tasks = _import_tasks()


def build(name: str, class_names: list[str]) -> Any:
    """A model with fresh weights, from a layout that ships with ultralytics."""
    shipped = Path(tasks.__file__).parents[1].glob("cfg/models/*/*.yaml")
    layouts = {path.stem: path for path in shipped}
    if name not in layouts and name[:-1] not in layouts:
        raise detbench.DetbenchError(f"ultralytics has no model {name!r}")
    layout = tasks.YAML.load(layouts.get(name) or layouts[name[:-1]])
    if "scales" in layout:
        layout["scale"] = name[-1]
    kind = tasks.RTDETRDetectionModel if name.startswith("rtdetr") else tasks.DetectionModel
    return kind(layout, nc=len(class_names), verbose=False)


def restore(name: str, options: detbench.LoadOptions) -> tuple[Any, CheckpointInfo, list[str]]:
    """The model in `options.weights`, or a seeded one with COCO's classes; and notes on it."""
    path = options.weights
    if path is None:
        card = CheckpointInfo(list(detbench.COCO_CLASSES), name)
        with seeded():
            model = build(name, card.class_names)
            settle_batch_norms(model, model)
        return model, card, []
    if path.suffix == ".pt":
        return _open_pickle(path, name, options.options.get(WHICH))
    state, card, *_ = read_checkpoint(path)
    if not card.architecture.startswith("yolo"):
        raise detbench.DetbenchError(f"{path}: not an ultralytics .pt, nor from `detbench train`")
    # By name alone: ultralytics evaluates the text in a layout, so none is taken from a file.
    with seeded():
        model = build(card.architecture, card.class_names)
    load_state(model, state, path, card.architecture)
    return model, card, []


def input_channels(model: Any) -> int:
    """Return how many channels a model's images have."""
    first = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    return first.in_channels


def _open_pickle(path: Path, name: str, which: str | None) -> tuple[Any, CheckpointInfo, list[str]]:
    if not tasks._SafeLoad.SUPPORTED:
        raise detbench.Unsupported("This torch is too old to open an ultralytics .pt safely")
    try:
        # As a file that is known to exist, so that ultralytics has nothing to download.
        with mock.patch("ultralytics.utils.downloads.attempt_download_asset", str):
            saved, _ = tasks.torch_safe_load(str(path), safe_only=True)
        copies = [key for key in ("model", "ema") if saved.get(key) is not None] or ["model"]
        key, notes = choose_copy(copies, which, path)
        model = saved[key].float()
        head, names = type(model.model[-1]).__name__, model.names
    except (TypeError, KeyError, AttributeError, RuntimeError, ImportError, OSError):
        raise detbench.DetbenchError(
            f"{path}: not a whole ultralytics checkpoint, or it holds objects that could run code"
        ) from None
    if head not in ("Detect", "v10Detect", "RTDETRDecoder"):
        raise detbench.DetbenchError(
            f"{path}: has a {head} head; only plain detection is supported"
        )
    if (channels := input_channels(model)) not in (1, 3):
        raise detbench.DetbenchError(
            f"{path}: takes images of {channels} channels; only grey and RGB are supported"
        )
    size = (saved.get("train_args") or {}).get("imgsz")
    class_names = [str(names[label]) for label in range(len(names))]
    return (
        model,
        CheckpointInfo(class_names, name, max(size) if isinstance(size, list) else size),
        notes,
    )
