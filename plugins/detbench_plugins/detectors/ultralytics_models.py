"""Build and load ultralytics' models, without the side effects of importing that library."""

import importlib
import os
from pathlib import Path
from typing import Any

import cv2
import torch
from PIL import Image

import detbench
from detbench_plugins.lazy import overridden
from detbench_plugins.pytorch.batch_norm import settle_batch_norms
from detbench_plugins.pytorch.checkpoints import CheckpointInfo, load_state, read_checkpoint
from detbench_plugins.pytorch.detector import seeded
from detbench_plugins.pytorch.pickles import WEIGHTS_OPTION, choose_copy


def _import_ultralytics(module: str) -> Any:
    """Import a module of ultralytics, and undo what that does to the rest of the process.

    The import replaces `Image.open` and `torch.save`, sets environment variables, and changes the
    thread counts of torch and OpenCV.
    """
    environment = dict(os.environ)
    torch_threads = torch.get_num_threads()
    opencv_threads = cv2.getNumThreads()
    try:
        with overridden(Image, "open", Image.open), overridden(torch, "save", torch.save):
            return importlib.import_module(f"ultralytics.{module}")
    finally:
        os.environ.clear()
        os.environ.update(environment)
        torch.set_num_threads(torch_threads)
        cv2.setNumThreads(opencv_threads)


tasks = _import_ultralytics("nn.tasks")
downloads = _import_ultralytics("utils.downloads")


def build(name: str, class_names: list[str]) -> Any:
    """Build a model with random weights, from a YAML config that ships with ultralytics.

    A name may end in a scale's letter: `yolov8n` is yolov8.yaml at scale `n`.
    """
    files = {
        path.stem: path for path in Path(tasks.__file__).parents[1].glob("cfg/models/*/*.yaml")
    }
    file = files.get(name) or files.get(name[:-1])
    if not file:
        raise detbench.DetbenchError(f"ultralytics has no model {name!r}")
    config = tasks.YAML.load(file)
    if "scales" in config:
        config["scale"] = name[-1]
    model_class = tasks.RTDETRDetectionModel if name.startswith("rtdetr") else tasks.DetectionModel
    return model_class(config, nc=len(class_names), verbose=False)


def restore(name: str, options: detbench.LoadOptions) -> tuple[Any, CheckpointInfo, list[str]]:
    """Return the model in `options.weights`, what its checkpoint records, and notes for the user.

    Without weights, the model is random but seeded, and has COCO's classes.
    """
    path = options.weights
    if path is None:
        info = CheckpointInfo(list(detbench.COCO_CLASSES), name)
        with seeded():
            model = build(name, info.class_names)
            settle_batch_norms(model, model)
        return model, info, []
    if path.suffix == ".pt":
        return _load_pt(path, name, options.options.get(WEIGHTS_OPTION))
    state, info, *_ = read_checkpoint(path)
    if not info.architecture.startswith("yolo"):
        raise detbench.DetbenchError(f"{path}: not an ultralytics .pt, nor from `detbench train`")
    # ultralytics evaluates the text in a config as code, so we take only a name from the file.
    with seeded():
        model = build(info.architecture, info.class_names)
    load_state(model, state, path, info.architecture)
    return model, info, []


def input_channels(model: Any) -> int:
    """Return how many channels a model's images have."""
    first = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    return first.in_channels


def _load_pt(path: Path, name: str, which: str | None) -> tuple[Any, CheckpointInfo, list[str]]:
    """Load ultralytics' own checkpoint, a pickled model, allowing only its known classes.

    `which` chooses between the trained weights and their moving average, if the file has both.
    """
    if not tasks._SafeLoad.SUPPORTED:
        raise detbench.Unsupported("This torch is too old to open an ultralytics .pt safely")
    try:
        # Make ultralytics take the path as it is. It would otherwise rewrite some names, such as
        # yolov5n.pt, and download the file that it then fails to find.
        with overridden(downloads, "attempt_download_asset", str):
            saved, _ = tasks.torch_safe_load(str(path), safe_only=True)
        copies = [key for key in ("model", "ema") if saved.get(key) is not None] or ["model"]
        key, notes = choose_copy(copies, which, path)
        model = saved[key].float()
        head = type(model.model[-1]).__name__
        names = model.names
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
    longer_side = max(size) if isinstance(size, list) else size
    class_names = [str(names[label]) for label in range(len(names))]
    return model, CheckpointInfo(class_names, name, longer_side), notes
