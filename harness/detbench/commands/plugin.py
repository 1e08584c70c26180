"""`detbench plugin new` and `detbench plugin check`: start a detector plugin, and test it."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from detbench.commands import flags
from detbench.commands.arguments import PathLike, Texts
from detbench.commands.exit_codes import DONE, FAILED
from detbench.commands.functions.load_dataset import load_dataset
from detbench.commands.functions.load_detector import load_detector
from detbench.core.dataset import Dataset
from detbench.models.check import Findings, check_detector
from detbench.models.scaffold import write_package
from detbench.reports.terminal import show

# The check looks for labelled images among this many. Set by judgement.
SAMPLE_IMAGES = 200

plugin_command = Typer(
    help="Write and check a detector plugin.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


def new_plugin(name: str, *, out: PathLike | None = None, torch: bool = False) -> Path:
    """Write a small working package with a detector and a test.

    Args:
        name: The detector's name: letters, digits and hyphens.
        out: An empty folder. Default: one of that name.
        torch: Write a small PyTorch detector that can be trained and exported.

    Returns:
        The file that holds the detector.

    Example:
        >>> file = detbench.new_plugin("my-detector")
        >>> detbench.check_plugin("my-detector", plugins=file).faults
    """
    return write_package(name, Path(out or name).expanduser(), torch=torch)


@plugin_command.command("new")
def new_command(
    name: Annotated[str, Argument(help="The detector's name, such as my-detector.")],
    out: Annotated[Path | None, Option(help="Default: a folder of that name.")] = None,
    torch: Annotated[
        bool, Option("--torch", help="A PyTorch detector that trains and exports.")
    ] = False,
) -> None:
    """Write a small working package with a test."""
    module = new_plugin(name, out=out, torch=torch)
    show(f"Wrote {module}. Put your model in it, then:\n")
    # `show` would wrap these lines, and they must stay fit to paste into a shell.
    print(f"  pip install -e {shlex.quote(str(module.parent.absolute()))}")
    if torch:
        print(f"  detbench train --detector {name} --data DATASET --out trained")
    else:
        print(f"  detbench plugin check {name}\n  detbench run --detector {name} --data DATASET")


def check_plugin(
    name: str,
    data: PathLike | Dataset = "sample",
    *,
    split: str | None = None,
    images: PathLike | None = None,
    options: Mapping[str, object] | Sequence[str] | None = None,
    device: str = "cpu",
    plugins: Texts = None,
) -> Findings:
    """Load a detector and look for the classic mistakes on a few images.

    Args:
        name: `NAME` or `NAME=WEIGHTS`.
        data: Images in which the detector finds things: a `Dataset`, or what `load_dataset` takes.
        split: Default: `val`, else `test`, else the only one.
        images: The folder of images, if it is not found.
        options: Options for the plugin, as with `--option`.
        device: `cpu`, `cuda` or `cuda:N`.
        plugins: `.py` files to load.

    Returns:
        `Findings`. The detector passes if `faults` is empty.

    Example:
        >>> detbench.check_plugin("best.onnx", "data.yaml").faults
    """
    if not isinstance(data, Dataset):
        data = load_dataset(data, split=split, images=images, limit=SAMPLE_IMAGES, plugins=plugins)
    load = partial(
        load_detector,
        name,
        options=options,
        device=device,
        class_names=data.class_names,
        plugins=plugins,
    )
    return check_detector(load, data)


@plugin_command.command("check")
def check_command(
    name: Annotated[str, Argument(metavar="NAME[=WEIGHTS]")],
    data: Annotated[
        str, Option(metavar="DATASET", help="Images in which it finds things.")
    ] = "sample",
    split: flags.Split = None,
    images: flags.Images = None,
    options: flags.PluginOptions = None,
    device: str = "cpu",
    plugins: flags.Plugins = None,
) -> None:
    """Look for the classic mistakes in a detector. Exit 1 if there is one."""
    findings = flags.forward(check_plugin, locals(), name, data)
    for fault in findings.faults:
        show(f"Fault: {fault}", indent="  ")
    for note in findings.notes:
        show(f"Note: {note}", indent="  ")
    verdict = "fails" if findings.faults else "passes"
    show(f"{name}: {verdict} on {findings.images} images of {findings.dataset}.")
    raise Exit(FAILED if findings.faults else DONE)
