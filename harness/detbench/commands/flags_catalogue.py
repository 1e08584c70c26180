"""`detbench list` and `detbench fetch`"""

from typing import Annotated

from typer import Argument, Exit

import detbench
from detbench.commands import options
from detbench.commands.arguments import texts
from detbench.core.errors import Unavailable
from detbench.reports.terminal import log, show, show_blocks


def list_plugins(plugins: options.Plugins = None) -> None:
    """Show the detectors, runtimes and NMS methods, and what is installed and cached."""
    from detbench.reports.plugin_list import catalogue_blocks

    catalogue = detbench.list_plugins(plugins)
    show_blocks(catalogue_blocks(catalogue))
    for problem in catalogue.problems:
        log(problem)


def fetch(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Detectors, or coco-val2017.")],
    plugins: options.Plugins = None,
) -> None:
    """Download weights or COCO now, for use offline later. Exit 1 if any cannot be had."""
    exit_code = 0
    for name in texts(options.joined(names)):
        try:
            show(f"{name}: {detbench.fetch(name, plugin=plugins) or 'nothing to download'}")
        except Unavailable as error:
            log(f"{name}: {error}")
            exit_code = 1
    raise Exit(exit_code)
