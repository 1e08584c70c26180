"""`detbench plugin new` and `detbench plugin check`"""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import detbench
from detbench.commands import options
from detbench.reports.terminal import show

app = Typer(help="Write and check a detector plugin.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def new(
    name: Annotated[str, Argument(help="The detector's name, such as my-detector.")],
    out: Annotated[Path | None, Option(help="Default: a folder of that name.")] = None,
) -> None:
    """Write a small working package with a test."""
    module = detbench.new_plugin(name, out=out)
    show(f"Wrote {module}. Put your model in it, then:\n")
    print(f"  pip install -e {shlex.quote(str(module.parent.absolute()))}")
    print(f"  detbench plugin check {name}\n  detbench run --detector {name} --data DATASET")


@app.command()
def check(
    name: Annotated[str, Argument(metavar="NAME[=WEIGHTS]")],
    data: Annotated[
        str, Option(metavar="DATASET", help="Images in which it finds things.")
    ] = "sample",
    split: options.Split = None,
    images: options.Images = None,
    option: options.PluginOptions = None,
    device: str = "cpu",
    plugins: options.Plugins = None,
) -> None:
    """Look for the classic mistakes in a detector. Exit 1 if there is one."""
    found = detbench.check_plugin(
        name, data, split=split, images=images, options=option, device=device, plugins=plugins
    )
    for fault in found.faults:
        show(f"Fault: {fault}", indent="  ")
    for note in found.notes:
        show(f"Note: {note}", indent="  ")
    verdict = "fails" if found.faults else "passes"
    show(f"{name}: {verdict} on {found.images} images of {found.dataset}.")
    raise Exit(1 if found.faults else 0)
