"""`detbench run`"""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from detbench.cli import options
from detbench.cli.console import progress_bars, say, show, show_blocks
from detbench.cli.options import listed, many
from detbench.core.errors import DetbenchError

Texts = list[str] | None


def run(
    config: Annotated[Path | None, Argument(help="A TOML file of these settings.")] = None,
    detector: Annotated[Texts, many("NAME[=WEIGHTS]", "Default: one of each main family.")] = None,
    data: Annotated[str | None, Option(metavar="DATASET", help=options.DATA_HELP)] = None,
    split: options.Split = None,
    images: options.Images = None,
    limit: Annotated[int | None, Option(help="Only the first photos.")] = None,
    classes: options.Classes = None,
    class_rules: options.ClassRules = None,
    out: Annotated[
        Path | None, Option(help="The run folder. Default: a new one in results/.")
    ] = None,
    device: Annotated[Texts, many("D", "cpu, cuda or cuda:N.")] = None,
    runtime: Annotated[
        Texts, many("R", "torch, torch-compile, onnxruntime, tensorrt, openvino.")
    ] = None,
    precision: Annotated[Texts, many("P", "fp32, fp16, bf16, int8.")] = None,
    threads: Annotated[Texts, many("N", "Default: one per physical core.")] = None,
    batch: Annotated[Texts, many("N", "Photos per call.")] = None,
    size: Annotated[
        Texts, many("N", "The input's longer side. Default: the detector's own.")
    ] = None,
    nms: Annotated[Texts, many("M", "native, deploy, METHOD, METHOD:IOU or RECIPE.toml.")] = None,
    survey: Annotated[
        bool, Option("--survey", help="Add OpenVINO, and CUDA if it is there.")
    ] = False,
    repeats: Annotated[
        int | None, Option(help="Time each cell in this many fresh processes.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(help="Photos for int8. Default: the train split.")
    ] = None,
    no_timing: Annotated[bool, Option("--no-timing", help="Measure accuracy only.")] = False,
    no_candidates: Annotated[bool, Option("--no-candidates", help="Store none: no sweep.")] = False,
    no_photos: options.NoPhotos = False,
    cross_check_all: Annotated[
        bool, Option("--cross-check-all", help="Not just 300 photos.")
    ] = False,
    timeout: Annotated[float | None, Option(help="Seconds for one call. Default: 600.")] = None,
    plugins: options.Plugins = None,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="A dask scheduler.")] = None,
    resume: Annotated[Path | None, Option(metavar="RUN", help="Finish this run.")] = None,
) -> None:
    """Measure detectors' accuracy and latency, under every combination of the settings."""
    from detbench.datasets.classes import parse_class_map

    texts = {"detector": detector, "device": device, "runtime": runtime, "precision": precision}
    flags: dict[str, Any] = {
        **{
            name: listed(given, str, name)
            for name, given in (texts | {"nms": nms, "classes": classes}).items()
        },
        **{
            name: listed(given, int, f"--{name}")
            for name, given in {"threads": threads, "batch": batch, "size": size}.items()
        },
        **{
            name: path and str(path)
            for name, path in (("images", images), ("calibration", calibration))
        },
        "data": data,
        "split": split,
        "limit": limit,
        "repeats": repeats,
        "timeout": timeout,
        **{
            name: False
            for name, off in (
                ("timing", no_timing),
                ("candidates", no_candidates),
                ("photos", no_photos),
            )
            if off
        },
        **{
            name: True
            for name, on in (("survey", survey), ("cross_check_all", cross_check_all))
            if on
        },
        "map": parse_class_map(class_rules or []),
        "plugin": [str(file) for file in plugins or []],
    }
    if resume and out and out.resolve() != resume.resolve():
        raise DetbenchError("--resume finishes a run in its own folder, so leave out --out")
    given = {name: value for name, value in flags.items() if value not in (None, [], {})}
    _run(config, given, out, resume, cluster)


def _run(
    file: Path | None,
    flags: dict[str, Any],
    out: Path | None,
    resume: Path | None,
    address: str | None,
) -> None:
    from detbench.report.html import write_reports
    from detbench.report.summary import plan_lines, summary
    from detbench.run.cluster import Cluster
    from detbench.run.folder import Run
    from detbench.run.runner import Runner, run_locally
    from detbench.run.start import start_run

    cluster = Cluster(address) if address else None
    try:
        command = shlex.join(["detbench", *sys.argv[1:]])
        started = start_run(file, flags, out, resume, command, cluster, say)
        say("\n".join(plan_lines(started)))
        try:
            with progress_bars() as report:
                Runner(started, report).carry_out(cluster or run_locally)
            finished = Run(started.folder)
            write_reports(finished)
        except (KeyboardInterrupt, OSError):
            say(f"Stopped. To finish: detbench run --resume {shlex.quote(str(started.folder))}")
            raise
    finally:
        if cluster:
            cluster.close()
    show_blocks(summary(finished))
    show(f"\nOpen {finished.folder / 'report.html'}")
    if any(row["status"] == "failed" for row in finished.rows):
        raise Exit(1)
