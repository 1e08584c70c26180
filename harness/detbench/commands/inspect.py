"""`detbench inspect`: count a dataset's objects, and list what looks wrong in its labels."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from detbench.commands import flags
from detbench.commands.arguments import PathLike, Texts
from detbench.commands.functions.load_dataset import dataset_source
from detbench.core.dataset import Dataset
from detbench.data.similarity.groups import grouped
from detbench.data.similarity.leaks import find_leaks
from detbench.metrics.inspection import Inspection, inspect_dataset
from detbench.reports.evaluations import inspection_blocks
from detbench.reports.terminal import log, show_blocks, show_json

if TYPE_CHECKING:
    from detbench.runs.run import Rows


def inspect(
    dataset: Dataset | PathLike,
    *,
    run: "Rows | None" = None,
    split: str | None = None,
    images: PathLike | None = None,
    max_detections: int = 100,
    group: str | None = None,
    plugin: Texts = None,
) -> Inspection:
    """Count a dataset's objects, and list what looks wrong.

    Given a path, it also looks for images that have a copy in the training split.

    Args:
        dataset: A `Dataset`, or what `load_dataset` takes.
        run: A run on these images. Its detectors then rank `suspect_labels`.
        split: Default: the run's; else `val`, else `test`, else the only one.
        images: The folder of images, if it is not found.
        max_detections: Images with more objects of one class than this are listed.
        group: Which images belong together, as in `run`.
        plugin: `.py` files that bring label formats.

    Example:
        >>> detbench.inspect("data.yaml").findings.get("duplicate boxes")
    """
    rows = []
    if run is not None:
        # Imported here, because only runs need pandas.
        from detbench.decide.label_review import suspects_in
        from detbench.runs.run import select_rows

        rows = select_rows(run)
    leaks = {}
    if not isinstance(dataset, Dataset):
        source = dataset_source(dataset, plugin)
        split_of_run = rows[0].manifest.config.split if rows else None
        dataset = source.load(split=split or split_of_run, images=images)
        leaks = find_leaks(source, dataset, log)
    suspects = suspects_in(dataset, rows) if rows else None
    return inspect_dataset(grouped(dataset, group), max_detections, leaks, suspects)


def inspect_command(
    data: flags.Data,
    run: Annotated[
        str | None, Option("--run", metavar="RUN", help="Rank the labels that its detectors doubt.")
    ] = None,
    split: flags.Split = None,
    images: flags.Images = None,
    max_detections: Annotated[int, Option(min=1, help="The cap per image and class.")] = 100,
    group: flags.Group = None,
    plugin: flags.Plugins = None,
    as_json: flags.Json = False,
) -> None:
    """Count a dataset's objects and list what looks wrong."""
    inspection = flags.forward(inspect, locals(), data)
    if as_json:
        show_json(inspection)
    else:
        show_blocks(inspection_blocks(inspection))
