"""`run`"""

import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import Any

from detbench.commands.arguments import (
    ClassRules,
    Numbers,
    PathLike,
    Texts,
    class_map,
    documenting_axes,
    numbers,
    paths,
    texts,
)
from detbench.core.errors import DetbenchError
from detbench.models.setting import AXES, parse_options, require_axes
from detbench.reports import outputs
from detbench.reports.tables import plan_lines
from detbench.reports.terminal import log, progress_bars
from detbench.runs import runner
from detbench.runs.planning.config_file import read_settings
from detbench.runs.planning.start import Request, Work, extended_run, new_run, resumed_run
from detbench.runs.run import Run, select_rows
from detbench.runs.workers.cluster import Cluster
from detbench.runs.workers.executor import Executor, Local

NEGATED = {"no_timing": "timing", "no_candidates": "candidates", "no_photos": "photos"}
PLACES = ("cluster", "add_to", "out", "resume")
_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("data", "images", "calibration", "metadata"), os.fspath),
    **dict.fromkeys(("detector", "classes", "read_as", "by"), texts),
    **{
        axis.flag: texts if axis.kind is str else partial(numbers, kind=axis.kind, flag=axis.flag)
        for axis in AXES
    },
    "map": class_map,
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
        classes: Score only these.
        map: Lets one class stand for several, as in `{"vehicle": ["car", "bus"]}`.
        group: The images' field, or `folder`, whose equal values are not independent; `time` to
            cut videos into blocks; or `none`. Default: found from the labels and the images.
        max_detections: The cap per image and class. Default: 100, or more for dense scenes.
        read_as: Like `subset`, as in `evaluate`; for `predictions=FILE`.
        subset: Leave out a file's predictions on images that the labels lack.
        option: For plugins, as in `{"key": "value"}`. A list of values makes a row for each, and
            `env:NAME` passes that variable without storing it.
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
        >>> run = detbench.run(detector=["yolov8n=best.pt", "detr-r50"], data="data.yaml", out="a")
        >>> detbench.run(add_to=run, runtime="openvino").table
    """
    arguments = dict(locals())
    request = request_of(arguments, "run")
    with closing(request.executor), started(request, arguments) as work:
        return _finish(work, request.executor)


def request_of(arguments: Mapping[str, Any], command: str, more: Sequence[str] = ()) -> Request:
    """From the arguments of `run`, by name. `more` ends the command line that does the same."""
    require_axes(arguments["axes"], AXES)
    flags = {
        name: _READERS.get(name, lambda value: value)(value)
        for name, value in {**arguments, **arguments["axes"]}.items()
        if name not in ("config", "axes", *PLACES) and value is not None and value is not False
    }
    flags = {name: value for name, value in flags.items() if value not in ([], {})}
    fields = {NEGATED.get(name, name): False if name in NEGATED else flags[name] for name in flags}
    given = read_settings(_path(arguments["config"]), fields)
    places = {name: os.fspath(arguments[name]) for name in PLACES[:-1] if arguments[name]}
    words = ["detbench", command, *paths(arguments["config"]), *_words(flags | places), *more]
    executor: Executor = Cluster(places["cluster"]) if "cluster" in places else Local(log)
    return Request(given, shlex.join(words), executor, log, retimes_disturbed=runner.RETIMINGS > 0)


def _path(given: PathLike | None) -> Path | None:
    return None if given is None else Path(given).expanduser()


def started(request: Request, arguments: Mapping[str, Any]) -> AbstractContextManager[Work]:
    out, resume, add_to = (_path(arguments[name]) for name in ("out", "resume", "add_to"))
    if resume and add_to:
        raise DetbenchError("Give --resume to finish a run, or --add-to for new rows; not both")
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


def _finish(work: Work, executor: Executor) -> Run:
    log("\n".join(plan_lines(Run(work.folder), [row.plan.number for row in work.rows])))
    tables = outputs.LiveTables(work.folder)
    try:
        tables.update()
        with progress_bars() as show_progress:
            runner.Runner(work, executor, show_progress, tables.update).run()
        finished = Run(work.folder)
        outputs.write_all(finished)
    except (KeyboardInterrupt, OSError):
        log(f"Stopped. To finish: detbench run --resume {shlex.quote(str(work.folder.path))}")
        raise
    return finished


def _words(flags: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
            continue
        if name == "map":
            values = [f"{group}={','.join(members)}" for group, members in value.items()]
        elif name == "option":
            values = [f"{key}={item}" for key, items in value.items() for item in items]
        elif name == "plugin":
            values = value
        else:
            values = [",".join(str(item) for item in value) if isinstance(value, list) else value]
        words += [word for item in values for word in (flag, str(item))]
    return words
