"""`detbench train`: fine-tune detectors on a dataset, each with the same epochs or minutes."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from detbench.commands import flags
from detbench.commands.arguments import PathLike, Texts, paths, texts
from detbench.core.machine import keep_freed_memory
from detbench.models.specs import LoadOptions
from detbench.reports.blocks import Code, Table
from detbench.reports.figures import points
from detbench.reports.terminal import progress_bars, show_blocks
from detbench.training.driver import Budget, Training, train_all

# Training runs for this many epochs if neither epochs nor minutes are given. Set by judgement.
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

    Repeating the call skips the detectors that are done, and resumes the rest. It refuses a folder
    whose models were trained on other data, and never overwrites a finished checkpoint.

    Args:
        detector: `NAME` for its published weights, `NAME=WEIGHTS`, `NAME=timm:MODEL` for an
            ImageNet backbone, or `NAME=scratch`.
        data: A dataset with `train` and `val` splits.
        out: The folder for checkpoints.
        epochs: Passes over the data, per detector. Default: 10, unless `minutes` is given.
        minutes: The time for training steps, per detector.
        size: The longer side of the network's input, in pixels.
        batch: Images per step.
        seed: The seed for the new layers, the order of images and their augmentation.
        device: `cpu`, `cuda` or `cuda:N`.
        threads: CPU threads. Default: the framework's own.
        images: The folder of images, if it is not found.
        group: Which images belong together, as in `run`. Without a test split, whole groups are
            held out to choose the checkpoint. It is passed on in `run.toml`.
        plugin: `.py` files to load.

    Example:
        >>> settings = {"detector": ["fcos-r50", "yolov8n"], "data": "data.yaml"}
        >>> trained = detbench.train(**settings, out="trained")  # doctest: +SKIP
        >>> detbench.run(trained.config)  # doctest: +SKIP
    """
    if epochs is None and minutes is None:
        epochs = DEFAULT_EPOCHS
    budget = Budget(epochs, minutes, size, batch, seed)
    load_options = LoadOptions(device=device, threads=threads)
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
            load_options,
            plugins,
            show_progress,
        )


def train_command(
    detector: Annotated[
        list[str],
        flags.comma_list("NAME[=START]", "START: WEIGHTS, timm:MODEL or scratch. Default: COCO."),
    ],
    data: Annotated[str, Option(metavar="DATASET", help="A dataset with train and val splits.")],
    out: Annotated[Path, Option(help="The folder for checkpoints. Repeat the command to resume.")],
    epochs: Annotated[int | None, Option(min=1, help="Default: 10.")] = None,
    minutes: Annotated[
        float | None, Option(min=0.001, help="The time limit on each detector's training steps.")
    ] = None,
    size: Annotated[int | None, Option(min=32, max=8192, help="The input's longer side.")] = None,
    batch: Annotated[int, Option(min=1)] = 4,
    seed: Annotated[int, Option(min=0, max=2**31)] = 0,
    device: flags.Device = "cpu",
    threads: Annotated[int | None, Option(min=1)] = None,
    images: flags.Images = None,
    group: flags.Group = None,
    plugin: flags.Plugins = None,
) -> None:
    """Fine-tune detectors on your own classes, all under one budget."""
    keep_freed_memory()
    trained = flags.forward(train, locals())
    lines = [
        (name, record.start, record.status, points(record.val_ap))
        for name, record in trained.records.items()
    ]
    table = Table(["detector", "start", "reached", "val AP"], lines, left=3)
    next_command = f"detbench search {shlex.quote(str(trained.config))} --budget 'p95<=50ms'"
    show_blocks([table, "To find what to ship, give your own budget to:", Code(next_command)])
