"""`detbench run` and `search`"""

from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import detbench
from detbench.cli import options
from detbench.cli.exit_codes import DONE, FAILED
from detbench.cli.options import Texts, joined, many
from detbench.render.terminal import show_blocks, show_json


def _settings(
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
    device: Annotated[Texts, many("D", "cpu, cuda or cuda:N.")] = None,
    runtime: Annotated[Texts, many("R", "See `detbench list`.")] = None,
    precision: Annotated[Texts, many("P", "fp32, fp16, bf16, int8, int8-bf16.")] = None,
    threads: Annotated[Texts, many("N", "Default: one per physical core.")] = None,
    batch: Annotated[Texts, many("N", "Images per call.")] = None,
    size: Annotated[
        Texts, many("N", "The input's longer side. Default: the detector's own.")
    ] = None,
    nms: Annotated[Texts, many("M", "native, deploy, METHOD, METHOD:IOU or RECIPE.toml.")] = None,
    tile: Annotated[Texts, many("PIXELS", "Also run on tiles of this size; 0 for none.")] = None,
    corrupt: Annotated[
        Texts,
        many("KIND[:LEVEL]", "all, low-light, low-contrast, defocus, motion-blur, noise, jpeg."),
    ] = None,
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
) -> dict[str, Any]:
    """The flags that both commands take, as keywords for their functions."""
    return {
        "config": config,
        "detector": joined(detector),
        "data": data,
        "split": split,
        "images": images,
        "limit": limit,
        "classes": joined(classes),
        "map": class_rules,
        "group": group,
        "max_detections": max_detections,
        "read_as": joined(read_as),
        "subset": subset,
        "option": option,
        "device": joined(device),
        "runtime": joined(runtime),
        "precision": joined(precision),
        "threads": joined(threads),
        "batch": joined(batch),
        "size": joined(size),
        "nms": joined(nms),
        "tile": joined(tile),
        "corrupt": joined(corrupt),
        "by": joined(by),
        "metadata": metadata,
        "survey": survey,
        "repeats": repeats,
        "calibration": calibration,
        "no_timing": no_timing,
        "no_candidates": no_candidates,
        "no_photos": no_photos,
        "cross_check_all": cross_check_all,
        "timeout": timeout,
        "plugin": plugins,
        "cluster": cluster,
        "out": out,
        "resume": resume,
        "add_to": add_to,
    }


def _taking_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of `_settings` as well as its own. They arrive as one argument."""
    shared, (_, *own) = signature(_settings).parameters, signature(command).parameters.values()

    @wraps(command)
    def with_settings(**flags: Any) -> None:
        command(_settings(**{name: flags.pop(name) for name in shared}), **flags)

    first, *rest = shared.values()
    with_settings.__signature__ = Signature([first, *own, *rest])  # type: ignore[attr-defined]
    with_settings.__annotations__ = _settings.__annotations__ | command.__annotations__
    del with_settings.__wrapped__, with_settings.__annotations__["settings"]
    return with_settings


@_taking_settings
def search(
    settings: dict[str, Any],
    budget: options.Budget = None,
    minutes: Annotated[float | None, Option(help="Stop by then, with the best so far.")] = None,
    as_json: options.Json = False,
) -> None:
    """Find the best setting under a budget, or with none the frontier. Exit 1 if none fits."""
    from detbench.render.searches import search_blocks, search_json

    found = detbench.search(budget=joined(budget), minutes=minutes, **settings)
    if as_json:
        show_json(search_json(found))
    else:
        show_blocks(search_blocks(found))
    raise Exit(DONE if found.row else FAILED)


@_taking_settings
def run(settings: dict[str, Any]) -> None:
    """Measure detectors' accuracy and latency, under every combination of the settings."""
    from detbench.render.runs import terminal_blocks

    finished = detbench.run(**settings)
    show_blocks([*terminal_blocks(finished), f"Open {finished.folder / 'report.html'}"])
    asked_for = finished.manifest.invocations[-1].requested
    if any(finished.rows[number - 1].status == "failed" for number in asked_for):
        raise Exit(FAILED)
