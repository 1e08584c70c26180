"""`detbench plugin new` and `detbench plugin check`"""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from detbench.cli import options
from detbench.cli.console import show

app = Typer(help="Write and check a detector plugin.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def new(
    name: Annotated[str, Argument(help="The detector's name, such as my-detector.")],
    out: Annotated[Path | None, Option(help="Default: a folder of that name.")] = None,
) -> None:
    """Write a small working package with a test."""
    from detbench.plugin.scaffold import write_package

    module = write_package(name, out or Path(name))
    show(f"Wrote {module}. Put your model in it, then:\n")
    print(f"  pip install -e {shlex.quote(str(module.parent.absolute()))}")
    print(f"  detbench plugin check {name}\n  detbench run --detector {name} --data DATASET")


@app.command()
def check(
    name: Annotated[str, Argument(metavar="NAME[=WEIGHTS]")],
    data: Annotated[
        str, Option(metavar="DATASET", help="Photos in which it finds things.")
    ] = "sample",
    split: options.Split = None,
    images: options.Images = None,
    device: str = "cpu",
    plugins: options.Plugins = None,
) -> None:
    """Look for the classic mistakes in a detector. Exit 1 if there is one."""
    from detbench.datasets.loading import load_dataset
    from detbench.plugin.check import check_plugin

    dataset = load_dataset(data, split=split, images=images, limit=200)
    found = check_plugin(name, dataset, device=device, plugins=plugins or [])
    for line in [f"Fault: {fault}" for fault in found.faults] + [f"Note: {n}" for n in found.notes]:
        show(line, indent="  ")
    show(
        f"{name}: {'fails' if found.faults else 'passes'} on {found.photos} photos of "
        f"{dataset.name}."
    )
    raise Exit(1 if found.faults else 0)
