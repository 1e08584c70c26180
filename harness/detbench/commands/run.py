"""`detbench run`: measure detectors' accuracy and latency, and store the results in a run folder.

A row is one detector measured under one setting. An axis is a setting that takes a list of
values, such as `runtime` or `size`; a run has a row for each combination. `search` shares this
module's flags and its way of opening a run.
"""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from detbench.commands import flags
from detbench.commands.arguments import (
    ClassRules,
    Function,
    Numbers,
    PathLike,
    Texts,
    class_groups,
    documenting_axes,
    numbers,
    paths,
    texts,
)
from detbench.commands.exit_codes import FAILED
from detbench.core.errors import DetbenchError
from detbench.models.setting import AXES, parse_options, require_axes
from detbench.reports import outputs
from detbench.reports.row_tables import plan_lines
from detbench.reports.run_summary import terminal_blocks
from detbench.reports.terminal import log, progress_bars, show_blocks
from detbench.runs import runner
from detbench.runs.planning.config_file import read_settings
from detbench.runs.planning.start import Request, Work, extended_run, new_run, resumed_run
from detbench.runs.run import Run, select_rows
from detbench.runs.workers.cluster import Cluster
from detbench.runs.workers.executor import Local

# Each of these flags turns off a field of the run's configuration.
NEGATED_FIELDS = {"no_timing": "timing", "no_candidates": "candidates", "no_photos": "photos"}
# These say where the work is done and stored, so they are no part of the run's configuration.
LOCATIONS = ("cluster", "add_to", "out")
# How to bring each argument into the form that the configuration has. The rest need no change.
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("data", "images", "calibration", "metadata"), os.fspath),
    **dict.fromkeys(("detector", "classes", "read_as", "by"), texts),
    **{
        axis.flag: texts if axis.kind is str else partial(numbers, kind=axis.kind, flag=axis.flag)
        for axis in AXES
    },
    "map": class_groups,
    "option": parse_options,
    "plugin": paths,
}


@documenting_axes(AXES)
def run(
    config: PathLike | None = None,
    *,
    detector: Texts = None,
    data: PathLike | None = None,
    split: str | None = None,
    images: PathLike | None = None,
    limit: int | None = None,
    classes: Texts = None,
    map: ClassRules = None,
    group: str | None = None,
    max_detections: int | None = None,
    read_as: Texts = None,
    subset: bool = False,
    option: Mapping[str, Any] | str | Iterable[str] | None = None,
    by: Texts = None,
    metadata: PathLike | None = None,
    survey: bool = False,
    repeats: int | None = None,
    calibration: PathLike | None = None,
    no_timing: bool = False,
    no_candidates: bool = False,
    no_photos: bool = False,
    cross_check_all: bool = False,
    timeout: float | None = None,
    plugin: Texts = None,
    cluster: PathLike | None = None,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    add_to: PathLike | None = None,
    **axes: Texts | Numbers,
) -> Run:
    """Measure detectors' accuracy and latency under every combination of the settings.

    `detector` and each axis take one value or a list. Progress goes to standard
    error. A row that fails raises nothing: see its `status` and `caveats`.

    Args:
        config: A TOML file of these settings, which the others override.
        detector: `NAME`, `NAME=WEIGHTS`, the path of a model, or `predictions=FILE`. Default: one
            of each main family.
        data: A label file or folder, `coco-val2017` or `sample`.
        split: Default: `val`, else `test`, else the only one.
        images: The folder of images, if it is not found.
        limit: Use a seeded sample of this many images.
        classes: Score only these classes.
        map: Lets one class stand for several, as in `{"vehicle": ["car", "bus"]}`.
        group: The images' field, or `folder`, whose equal values are not independent; `time` to
            cut videos into blocks; or `none`. Default: found from the labels and the images.
        max_detections: The cap per image and class. Default: 100, or more for dense scenes.
        read_as: What the numbers in `predictions=FILE` mean, as in `evaluate`.
        subset: Leave out a file's predictions on images that the labels lack.
        option: Plugin options, as in `{"key": "value"}`. A list of values makes a row for each, and
            `env:NAME` gives the plugin that variable's value. The run stores only `env:NAME`.
        by: Fields to slice the images by: the labels' own, columns of `metadata`, `folder`,
            `brightness`, `sharpness` or `crowding`.
        metadata: A CSV file with a line per image. Without `by`, all its columns slice.
        survey: Add the faster runtimes and devices that this machine has.
        repeats: Time each setting in this many fresh processes.
        calibration: A folder or `.txt` of images for int8. Default: the training split.
        no_timing: Measure accuracy only.
        no_candidates: Store no boxes from before NMS, which sweeps need.
        no_photos: Keep images out of the report.
        cross_check_all: Check every image against pycocotools, not a sample.
        timeout: Seconds that one call may take.
        plugin: `.py` files to load.
        cluster: The address or file of a dask scheduler.
        out: An empty folder for the run. Default: a new one in `results`.
        resume: A run to finish.
        add_to: A run to add rows to. It gives the data, and every setting that is left out;
            `RUN:3` gives that row's settings alone.
        **axes: The values to try on any of these.

    Raises:
        DetbenchError: For bad input, before any work starts.

    Example:
        >>> run = detbench.run(detector=["best.onnx", "other.onnx"], data="data.yaml", out="a")
        >>> detbench.run(add_to=run, nms="greedy:0.5").table
    """
    arguments = dict(locals())
    request = make_request(arguments, "run")
    with closing(request.executor), open_work(request, arguments) as work:
        log("\n".join(plan_lines(Run(work.folder), [row.plan.number for row in work.rows])))
        tables = outputs.LiveTables(work.folder)
        with suggesting_resume("run", work):
            tables.update()
            with progress_bars() as show_progress:

                def show_job(job: runner.JobProgress) -> None:
                    show_progress(f"[{job.place}] {job.name}", job.share_done, job.status)

                runner.Runner(work, request.executor, show_job, tables.update).run()
            finished = Run(work.folder)
            outputs.write_all(finished)
        return finished


def make_request(
    arguments: Mapping[str, Any], command: str, extra_words: Sequence[str] = ()
) -> Request:
    """Turn all the arguments of `run`, by name, into a request for the planner.

    The request holds only the settings that the user gave, so that a TOML file or an earlier run
    can supply the rest. It also records the command line that would do the same: `command`, the
    flags, and then `extra_words`.
    """
    require_axes(arguments["axes"], AXES)
    given = {}
    for name, value in {**arguments, **arguments["axes"]}.items():
        if name in ("config", "axes", "resume", *LOCATIONS) or value is None or value is False:
            continue
        if name in _CONVERTERS:
            value = _CONVERTERS[name](value)
        if value not in ([], {}):
            given[name] = value
    fields = {
        NEGATED_FIELDS.get(name, name): False if name in NEGATED_FIELDS else value
        for name, value in given.items()
    }
    settings = read_settings(_optional_path(arguments["config"]), fields)

    locations = {name: os.fspath(arguments[name]) for name in LOCATIONS if arguments[name]}
    words = [*paths(arguments["config"]), *_as_flags(given | locations), *extra_words]
    command_line = shlex.join(["detbench", command, *words])
    executor = Cluster(locations["cluster"]) if "cluster" in locations else Local(log)
    # A timing is disturbed if it was flagged, for example because the machine was busy. If the
    # runner retimes those, the planner also has a finished but disturbed row timed again when it is
    # requested again.
    return Request(settings, command_line, executor, log, retimes_disturbed=runner.RETIMINGS > 0)


def _as_flags(arguments: Mapping[str, Any]) -> list[str]:
    """Return the command-line words that stand for these converted keyword arguments."""
    words = []
    for name, value in arguments.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
            continue
        # `--map`, `--option` and `--plugin` are repeated for each value. The others take commas.
        if name == "map":
            values = [f"{group}={','.join(members)}" for group, members in value.items()]
        elif name == "option":
            values = [f"{key}={item}" for key, items in value.items() for item in items]
        elif name == "plugin":
            values = value
        else:
            values = [",".join(map(str, value)) if isinstance(value, list) else value]
        for item in values:
            words += [flag, str(item)]
    return words


def _optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def open_work(request: Request, arguments: Mapping[str, Any]) -> AbstractContextManager[Work]:
    """Start, resume or extend a run, as `out`, `resume` and `add_to` in `arguments` ask.

    The context gives the run's folder and the rows that are to be measured.
    """
    out, resume, add_to = (_optional_path(arguments[name]) for name in ("out", "resume", "add_to"))
    if resume and add_to:
        raise DetbenchError("Give --resume to finish a run, or --add-to for new rows; not both")
    # `add_to` is a run's folder, for all its rows, or has a suffix as in `RUN:3`. `select_rows`
    # raises if that names no row.
    rows = select_rows(add_to) if add_to else []
    existing = rows[0].run_folder if rows else resume
    if existing is None:
        return new_run(request, out)
    if out and out.resolve() != existing.resolve():
        raise DetbenchError(
            "--resume and --add-to work in the run's own folder, so leave out --out"
        )
    if resume:
        return resumed_run(request, existing)
    return extended_run(request, existing, {row.number for row in rows})


@contextmanager
def suggesting_resume(command: str, work: Work) -> Iterator[None]:
    """Tell the user how to resume, if Ctrl-C or an error such as a full disk stops the work."""
    try:
        yield
    except (KeyboardInterrupt, OSError):
        log(f"Stopped. To finish: detbench {command} --resume {shlex.quote(str(work.folder.path))}")
        raise


def _shared_flags(
    config: Annotated[Path | None, Argument(help="A TOML file of these settings.")] = None,
    detector: Annotated[
        flags.Strings,
        flags.comma_list(
            "NAME[=WEIGHTS]", "A name, or a model's path. Default: one of each main family."
        ),
    ] = None,
    data: Annotated[str | None, Option(metavar="DATASET", help=flags.DATA_HELP)] = None,
    split: flags.Split = None,
    images: flags.Images = None,
    limit: Annotated[int | None, Option(help="A seeded sample of this many images.")] = None,
    classes: flags.Classes = None,
    map: flags.ClassMap = None,
    group: flags.Group = None,
    max_detections: flags.MaxDetections = None,
    read_as: flags.ReadAs = None,
    subset: flags.Subset = False,
    out: Annotated[
        Path | None, Option(help="The run folder. Default: a new one in results/.")
    ] = None,
    add_to: Annotated[
        Path | None, Option(metavar="RUN", help="Add rows to this run, with its data and settings.")
    ] = None,
    resume: Annotated[Path | None, Option(metavar="RUN", help="Finish this run.")] = None,
    by: flags.By = None,
    metadata: flags.Metadata = None,
    option: flags.PluginOptions = None,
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
    no_candidates: Annotated[
        bool, Option("--no-candidates", help="Store no boxes from before NMS, which sweeps need.")
    ] = False,
    no_photos: flags.NoPhotos = False,
    cross_check_all: Annotated[
        bool,
        Option("--cross-check-all", help="Check every image against pycocotools, not a sample."),
    ] = False,
    timeout: Annotated[
        float | None, Option(help="Seconds that one call may take. Default: 600.")
    ] = None,
    plugin: flags.Plugins = None,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="A dask scheduler.")] = None,
) -> None:
    """Declare the flags that `run` and `search` share, apart from the axes."""


def with_run_flags(command: Function) -> Function:
    """Give a command the shared flags and one flag for each axis, in its `**settings`.

    Typer reads a command's flags from its signature, so this replaces the signature.
    """
    parameters = list(signature(_shared_flags).parameters.values())
    for axis in AXES:
        option = flags.comma_list("NAME" if axis.kind is str else "N", axis.help)
        annotation = Annotated[flags.Strings, option]
        parameters.append(
            Parameter(
                axis.flag, Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation
            )
        )
    *own_flags, _settings = signature(command).parameters.values()
    # This sets `command.__signature__`, an attribute that the type of `command` does not declare.
    vars(command)["__signature__"] = Signature(parameters + own_flags)
    return command


@with_run_flags
def run_command(**settings: Any) -> None:
    """Measure detectors' accuracy and latency, under every combination of the settings."""
    finished = run(**settings)
    show_blocks([*terminal_blocks(finished), f"Open {finished.folder / 'report.html'}"])
    # A row that failed under an earlier command does not make this command fail.
    requested = finished.manifest.invocations[-1].requested
    if any(finished.rows[number - 1].status == "failed" for number in requested):
        raise Exit(FAILED)
