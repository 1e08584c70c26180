"""`train`"""

import os
from pathlib import Path

from detbench.commands.arguments import PathLike, Texts, paths, texts
from detbench.models.specs import LoadOptions
from detbench.reports.terminal import progress_bars
from detbench.training.driver import Budget, Training, train_all

DEFAULT_EPOCHS = 10


def train(
    *,
    detector: Texts,
    data: PathLike,
    out: PathLike,
    epochs: int | None = None,
    minutes: float | None = None,
    size: int | None = None,
    batch: int = 4,
    seed: int = 0,
    device: str = "cpu",
    threads: int | None = None,
    images: PathLike | None = None,
    group: str | None = None,
    plugin: Texts = None,
) -> Training:
    """Fine-tune detectors on your own classes, all under one budget, in this process.

    The same call again skips those that are done, and resumes the rest. It refuses a folder
    whose models were trained on other data, and never overwrites a finished checkpoint.

    Args:
        detector: `NAME` for its published weights, `NAME=WEIGHTS`, `NAME=timm:MODEL` for an
            ImageNet backbone, or `NAME=scratch`.
        data: A dataset with `train` and `val` splits.
        out: The folder for checkpoints.
        epochs: Per detector. Default: 10, unless `minutes` is given.
        minutes: Of training steps, per detector.
        size: The longer side of the network's input, in pixels.
        batch: Images per step.
        seed: For the new layers, the order of images and their augmentation.
        device: `cpu`, `cuda` or `cuda:N`.
        threads: Default: the framework's own.
        images: The folder of images, if it is not found.
        group: Which images belong together, as in `run`. Without a test split, whole groups are
            held out to choose the checkpoint. It is passed on in `run.toml`.
        plugin: `.py` files to load.

    Example:
        >>> trained = detbench.train(detector=["fcos-r50", "yolov8n"], data="data.yaml", out="t")
        >>> detbench.run(trained.config)
    """
    if epochs is None and minutes is None:
        epochs = DEFAULT_EPOCHS
    budget = Budget(epochs, minutes, size, batch, seed)
    where = LoadOptions(device=device, threads=threads)
    image_root = Path(images).expanduser() if images else None
    plugins = [Path(file) for file in paths(plugin)]
    with progress_bars() as show_progress:
        return train_all(
            texts(detector),
            os.fspath(data),
            image_root,
            group,
            Path(out).expanduser(),
            budget,
            where,
            plugins,
            show_progress,
        )
