"""`detbench list` and `detbench fetch`: show what the plugins offer, and download it in advance."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from detbench.commands import flags
from detbench.commands.arguments import Texts, paths
from detbench.commands.exit_codes import DONE, FAILED
from detbench.core.errors import DetbenchError, Unavailable
from detbench.models.listing import Catalogue
from detbench.models.registry import Registry
from detbench.models.weights import find_weights
from detbench.reports.plugin_list import catalogue_blocks
from detbench.reports.terminal import log, show, show_blocks


def list_plugins(plugin: Texts = None) -> Catalogue:
    """List the detectors, runtimes and NMS methods, and what is installed and cached.

    Args:
        plugin: `.py` files to load beside the installed plugins.

    Example:
        >>> detbench.list_plugins().table.query("weights == 'cached'")
    """
    return Catalogue.of(Registry(paths(plugin)))


def list_command(plugin: flags.Plugins = None) -> None:
    """Show the detectors, runtimes and NMS methods, and what is installed and cached."""
    catalogue = list_plugins(plugin)
    show_blocks(catalogue_blocks(catalogue))
    for problem in catalogue.problems:
        log(problem)


def fetch(name: str, *, plugin: Texts = None) -> Path | None:
    """Download a detector's weights or a built-in dataset now, for use offline later.

    Args:
        name: `NAME`, `NAME=WEIGHTS` or `coco-val2017`.
        plugin: `.py` files to load.

    Returns:
        The path on disk, or `None` for a detector that has nothing to download.

    Raises:
        Unavailable: If the download fails.

    Example:
        >>> detbench.fetch("detr-r50")  # doctest: +SKIP
    """
    from detbench.data.loading import BUILT_IN, Source  # `list` does not need the label readers.

    if name in BUILT_IN:
        return Source(name).load().image_root
    detector, _, weights = name.partition("=")
    spec = Registry(paths(plugin)).detector(detector)
    if missing := spec.missing():
        raise DetbenchError(missing)
    return find_weights(spec, weights)


def fetch_command(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Detectors, or coco-val2017.")],
    plugin: flags.Plugins = None,
) -> None:
    """Download weights or COCO now, for use offline later. Exit 1 if any cannot be had."""
    exit_code = DONE
    for name in flags.split_commas(names):
        try:
            show(f"{name}: {fetch(name, plugin=plugin) or 'nothing to download'}")
        except Unavailable as error:
            log(f"{name}: {error}")
            exit_code = FAILED
    raise Exit(exit_code)
