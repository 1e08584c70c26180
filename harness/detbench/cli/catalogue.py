"""`detbench list` and `detbench fetch`"""

from typing import Annotated

from typer import Argument, Exit

from detbench.cli import options
from detbench.cli.console import say, show, show_table
from detbench.core.errors import DetbenchError, Unavailable


def list_plugins(plugins: options.Plugins = None) -> None:
    """Show the detectors, runtimes and NMS methods, and what is installed and cached."""
    from detbench.plugin.registry import Registry

    registry, rows = Registry(plugins or []), []
    for spec in sorted(
        registry.detectors.values(), key=lambda each: (each.family.lower(), each.name)
    ):
        if missing := spec.missing():
            state = (
                f"needs .[{spec.extra}]" if spec.extra else missing.removeprefix(f"{spec.name} ")
            )
        elif spec.weights:
            state = "cached" if spec.weights.cached() else "to download"
        else:
            state = "give =WEIGHTS" if spec.needs_weights else "built in"
        published = "-" if spec.published_ap is None else f"{spec.published_ap:.1f}"
        rows.append(
            [spec.name, spec.family, spec.licence, state, "yes" if spec.train else "", published]
        )
    show_table(["detector", "family", "licence", "weights", "trains", "published AP"], rows, left=5)
    runtimes = [
        s.name + f" (needs .[{s.extra}])" * bool(s.missing()) for s in registry.runtimes.values()
    ]
    show(
        f"\nRuntimes: {', '.join(runtimes)}\nNMS methods: {', '.join(registry.nms_methods)}",
        indent="  ",
    )
    show("predictions=FILE adds a row from a file of predictions.")
    for problem in registry.problems:
        say(problem)


def fetch(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Detectors, or coco-val2017.")],
    plugins: options.Plugins = None,
) -> None:
    """Download weights or COCO now, for use offline later. Exit 1 if any cannot be had."""
    from detbench.datasets.loading import BUILT_IN, load_dataset
    from detbench.plugin.loading import find_weights
    from detbench.plugin.registry import Registry

    registry, failed = Registry(plugins or []), False
    for entry in options.listed(names, str, "NAME"):
        name, _, written = entry.partition("=")
        try:
            if name in BUILT_IN:
                show(f"{name}: {load_dataset(name).image_root}")
                continue
            spec = registry.detector(name)
            if missing := spec.missing():
                raise DetbenchError(missing)
            show(f"{name}: {find_weights(spec, written or None).path or 'nothing to download'}")
        except Unavailable as error:
            say(f"{name}: {error}")
            failed = True
    raise Exit(int(failed))
