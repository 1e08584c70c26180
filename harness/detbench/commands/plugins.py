"""`list_plugins`, `fetch`, `new_plugin` and `check_plugin`"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from detbench.commands.arguments import PathLike, Texts, paths
from detbench.core.errors import DetbenchError
from detbench.models.listing import Catalogue
from detbench.models.registry import Registry
from detbench.models.scaffold import write_package

if TYPE_CHECKING:
    from detbench.core.dataset import Dataset
    from detbench.models.check import Findings

CHECKED_FROM = 200  # images, among which the check looks for labelled ones


def list_plugins(plugin: Texts = None) -> Catalogue:
    """The detectors, runtimes and NMS methods, and what is installed and cached.

    Args:
        plugin: `.py` files to load beside the installed plugins.

    Example:
        >>> detbench.list_plugins().table.query("weights == 'cached'")
    """
    return Catalogue.of(Registry(paths(plugin)))


def fetch(name: str, *, plugin: Texts = None) -> Path | None:
    """Download a detector's weights or a built-in dataset now, for use offline later.

    Args:
        name: `NAME`, `NAME=WEIGHTS` or `coco-val2017`.
        plugin: `.py` files to load.

    Returns:
        Where it is; `None` for a detector that has nothing to download.

    Raises:
        Unavailable: If it cannot be had.

    Example:
        >>> detbench.fetch("detr-r50")
    """
    from detbench.data.loading import BUILT_IN, Source
    from detbench.models.weights import find_weights

    if name in BUILT_IN:
        return Source(name).load().image_root
    detector, _, weights = name.partition("=")
    spec = Registry(paths(plugin)).detector(detector)
    if missing := spec.missing():
        raise DetbenchError(missing)
    return find_weights(spec, weights)


def new_plugin(name: str, *, out: PathLike | None = None) -> Path:
    """Write a small working package with a detector and a test.

    Args:
        name: The detector's name: letters, digits and hyphens.
        out: An empty folder. Default: one of that name.

    Returns:
        The file that holds the detector.

    Example:
        >>> file = detbench.new_plugin("my-detector")
        >>> detbench.check_plugin("my-detector", plugins=file).faults
    """
    return write_package(name, Path(out or name).expanduser())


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
        data: Images in which it finds things: a `Dataset`, or what `load_dataset` takes.
        split: Default: `val`, else `test`, else the only one.
        images: The folder of images, if it is not found.
        options: For the plugin, as with `--option`.
        device: `cpu`, `cuda` or `cuda:N`.
        plugins: `.py` files to load.

    Returns:
        `Findings`. It passes if their `faults` are empty.

    Example:
        >>> assert detbench.check_plugin("my-detector", "data.yaml").faults == []
    """
    from detbench.commands.detectors import load_detector
    from detbench.commands.scoring import load_dataset
    from detbench.core.dataset import Dataset
    from detbench.models.check import check_detector

    if not isinstance(data, Dataset):
        data = load_dataset(data, split=split, images=images, limit=CHECKED_FROM, plugins=plugins)
    load = partial(
        load_detector,
        name,
        options=options,
        device=device,
        class_names=data.class_names,
        plugins=plugins,
    )
    return check_detector(load, data)
