"""`detbench run` and `search`"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option, Typer
from typer.core import TyperCommand
from typer.main import get_command

import detbench
from detbench.commands import options
from detbench.commands.exit_codes import DONE, FAILED
from detbench.commands.options import Texts, joined, many
from detbench.reports.terminal import show_blocks, show_json


def _shared_flags(
    config: Annotated[Path | None, Argument(help="A TOML file of these settings.")] = None,
    detector: Annotated[
        Texts, many("NAME[=WEIGHTS]", "Or a path. Default: one of each main family.")
    ] = None,
    data: Annotated[str | None, Option(metavar="DATASET", help=options.DATA_HELP)] = None,
    split: options.Split = None,
    images: options.Images = None,
    limit: Annotated[int | None, Option(help="A seeded sample of this many images.")] = None,
    classes: options.Classes = None,
    class_rules: options.ClassRules = None,
    group: options.Group = None,
    max_detections: options.MaxDetections = None,
    read_as: options.ReadAs = None,
    subset: options.Subset = False,
    out: Annotated[
        Path | None, Option(help="The run folder. Default: a new one in results/.")
    ] = None,
    add_to: Annotated[
        Path | None, Option(metavar="RUN", help="Add rows to this run, with its data and settings.")
    ] = None,
    resume: Annotated[Path | None, Option(metavar="RUN", help="Finish this run.")] = None,
    by: options.By = None,
    metadata: options.Metadata = None,
    option: options.PluginOptions = None,
    survey: Annotated[
        bool, Option("--survey", help="Add the faster runtimes and devices that are here.")
    ] = False,
    repeats: Annotated[
        int | None, Option(help="Time each setting in this many fresh processes.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(help="Images for int8. Default: the train split.")
    ] = None,
    no_timing: Annotated[bool, Option("--no-timing", help="Measure accuracy only.")] = False,
    no_candidates: Annotated[bool, Option("--no-candidates", help="Store none: no sweep.")] = False,
    no_photos: options.NoPhotos = False,
    cross_check_all: Annotated[
        bool, Option("--cross-check-all", help="Every image, not a sample.")
    ] = False,
    timeout: Annotated[float | None, Option(help="Seconds for one call. Default: 600.")] = None,
    plugins: options.Plugins = None,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="A dask scheduler.")] = None,
) -> None:
    """Declare the flags that `run` and `search` share, apart from the axes."""


class MeasuringCommand(TyperCommand):
    """A command that also takes the shared flags and one for each axis.

    Their values reach the command's function as keywords for `run`, in its context's `obj`.
    """

    def get_params(self, ctx: Any) -> list[Any]:
        return [*self._shared_params, *super().get_params(ctx)]

    def invoke(self, ctx: Any) -> Any:
        ctx.obj = {}
        for param in self._shared_params:
            keyword = param.opts[0].removeprefix("--").replace("-", "_")
            value = ctx.params.pop(param.name)
            takes_commas = param.multiple and keyword not in ("map", "option", "plugin")
            ctx.obj[keyword] = joined(value) if takes_commas else value
        return super().invoke(ctx)

    @cached_property
    def _shared_params(self) -> list[Any]:
        from detbench.models.setting import AXES

        axes = [_axis_option(axis.flag, axis.kind, axis.help) for axis in AXES]
        return [*_params_of(_shared_flags), *axes]


def _axis_option(flag: str, kind: type, explanation: str) -> Any:
    """Make the option for one axis, which takes a list with commas."""
    metavar = "NAME,..." if kind is str else "N,..."

    def declare(
        values: Annotated[Texts, Option(f"--{flag}", metavar=metavar, help=explanation)] = None,
    ) -> None:
        """Declare one flag."""

    [option] = _params_of(declare)
    option.name = flag
    return option


def _params_of(function: Callable[..., None]) -> list[Any]:
    """Return the command-line parameters that Typer makes of a function's signature."""
    app = Typer(add_completion=False)
    app.command()(function)
    return list(get_command(app).params)


def search(
    context: Context,
    budget: options.Budget = None,
    minutes: Annotated[float | None, Option(help="Stop by then, with the best so far.")] = None,
    as_json: options.Json = False,
) -> None:
    """Find the best setting under a budget, or with none the frontier. Exit 1 if none fits."""
    from detbench.reports.searches import search_blocks, search_json

    found = detbench.search(budget=joined(budget), minutes=minutes, **context.obj)
    if as_json:
        show_json(search_json(found))
    else:
        show_blocks(search_blocks(found))
    raise Exit(DONE if found.row else FAILED)


def run(context: Context) -> None:
    """Measure detectors' accuracy and latency, under every combination of the settings."""
    from detbench.reports.run_summary import terminal_blocks

    finished = detbench.run(**context.obj)
    show_blocks([*terminal_blocks(finished), f"Open {finished.folder / 'report.html'}"])
    asked_for = finished.manifest.invocations[-1].requested
    if any(finished.rows[number - 1].status == "failed" for number in asked_for):
        raise Exit(FAILED)
