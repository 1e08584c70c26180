"""`detbench train`"""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

import detbench
from detbench.commands import options
from detbench.reports.blocks import Code, Table
from detbench.reports.figures import points
from detbench.reports.terminal import show_blocks


def train(
    detector: Annotated[
        list[str],
        Option(
            metavar="NAME[=START],...", help="START: WEIGHTS, timm:MODEL or scratch. Default: COCO."
        ),
    ],
    data: Annotated[str, Option(metavar="DATASET", help="A dataset with train and val splits.")],
    out: Annotated[Path, Option(help="The folder for checkpoints. Repeat the command to resume.")],
    epochs: Annotated[int | None, Option(min=1, help="Default: 10.")] = None,
    minutes: Annotated[
        float | None, Option(min=0.001, help="Of training steps, per detector.")
    ] = None,
    size: Annotated[int | None, Option(min=32, max=8192, help="The input's longer side.")] = None,
    batch: Annotated[int, Option(min=1)] = 4,
    seed: Annotated[int, Option(min=0, max=2**31)] = 0,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    threads: Annotated[int | None, Option(min=1)] = None,
    images: options.Images = None,
    group: options.Group = None,
    plugins: options.Plugins = None,
) -> None:
    """Fine-tune detectors on your own classes, all under one budget."""
    detbench.keep_freed_memory()
    trained = detbench.train(
        detector=options.joined(detector),
        data=data,
        out=out,
        epochs=epochs,
        minutes=minutes,
        size=size,
        batch=batch,
        seed=seed,
        device=device,
        threads=threads,
        images=images,
        group=group,
        plugin=plugins,
    )
    lines = [
        (name, record.start, record.status.partition(",")[0], points(record.val_ap))
        for name, record in trained.records.items()
    ]
    table = Table(["detector", "start", "reached", "val AP"], lines, left=3)
    command = f"detbench search {shlex.quote(str(trained.config))} --budget 'p95<=50ms'"
    show_blocks([table, "To find what to ship, give your own budget to:", Code(command)])
