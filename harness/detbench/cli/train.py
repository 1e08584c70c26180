"""`detbench train`"""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from detbench.cli import options
from detbench.cli.console import progress_bars, show, show_table
from detbench.report.formats import points

DEFAULT_EPOCHS = 10


def train(
    detector: Annotated[
        list[str],
        Option(
            metavar="NAME[=START],...", help="START: WEIGHTS, timm:MODEL or scratch. Default: COCO."
        ),
    ],
    data: Annotated[str, Option(metavar="DATASET", help="A dataset with train and val splits.")],
    out: Annotated[Path, Option(help="The folder for checkpoints. Repeat the command to resume.")],
    epochs: Annotated[int | None, Option(min=1, help=f"Default: {DEFAULT_EPOCHS}.")] = None,
    minutes: Annotated[
        float | None, Option(min=0.001, help="Of training steps, per detector.")
    ] = None,
    size: Annotated[int | None, Option(min=32, max=8192, help="The input's longer side.")] = None,
    batch: Annotated[int, Option(min=1)] = 4,
    seed: Annotated[int, Option(min=0, max=2**31)] = 0,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    threads: Annotated[int | None, Option(min=1)] = None,
    images: options.Images = None,
    plugins: options.Plugins = None,
) -> None:
    """Fine-tune detectors on your own classes, all under one budget."""
    from detbench.plugin.specs import LoadOptions
    from detbench.run.machine import keep_freed_memory
    from detbench.run.training import Budget, train_all

    keep_freed_memory()
    budget = Budget(epochs or (None if minutes else DEFAULT_EPOCHS), minutes, size, batch, seed)
    names = options.listed(detector, str, "--detector")
    where = LoadOptions(device=device, threads=threads)
    with progress_bars() as report:
        records = train_all(names, data, images, out, budget, where, plugins or [], report)
    rows = [
        (name, r.start, r.status.partition(",")[0], points(r.val_ap)) for name, r in records.items()
    ]
    show_table(["detector", "start", "reached", "val AP"], rows, left=3)
    show(f"\nNext: detbench run {shlex.quote(str(out / 'run.toml'))}")
