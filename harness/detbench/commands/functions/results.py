"""`detbench.slices` and `detbench.read_results`: tables of results that are already measured.

A slice is the subset of the images that share a value, such as one camera or low brightness.
"""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from detbench.commands.arguments import PathLike, Texts, texts
from detbench.core.dataset import Dataset
from detbench.core.errors import DetbenchError
from detbench.data.slicing import sliced
from detbench.decide.slice_ranking import Slices, slice_rows
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.slice_scores import score_slices
from detbench.runs.comparability import on_common_images, require_same_data
from detbench.runs.run import Rows, open_run, select_rows
from detbench.runs.table import read_published


def slices(
    source: Rows | Evaluation, *, by: Texts = None, metadata: PathLike | None = None
) -> Slices:
    """Compute AP on slices of the images, and find weak slices and changes in the rows' ranking.

    Args:
        source: Runs or rows on the same data, or an `Evaluation`.
        by: Fields to slice by, as in `run`, besides those that the source has already.
        metadata: A CSV file with a line per image.

    Example:
        >>> detbench.slices("results/latest", by="brightness").table
    """
    if isinstance(source, Evaluation):
        dataset = _with_slices(source.dataset, by, metadata)
        predictions = replace(source.predictions, dataset=dataset)
        return Slices({None: score_slices(replace(source, predictions=predictions))})
    rows = select_rows(source)
    require_same_data(rows, "be sliced together")
    rows = on_common_images(rows)
    return slice_rows(rows, _with_slices(rows[0].judged_images, by, metadata))


def _with_slices(dataset: Dataset, by: Texts, metadata: PathLike | None) -> Dataset:
    """Add these slices to a dataset, and refuse if it then has none."""
    dataset = sliced(dataset, texts(by), metadata)
    if not dataset.slices:
        raise DetbenchError("Name a field to slice by, such as by='brightness'")
    return dataset


def read_results(run: PathLike) -> pd.DataFrame:
    """Read a run's table, with accuracy in unrounded fractions and latency in milliseconds.

    Args:
        run: A run, or a `results.csv` that was published without its run, or that file's folder.

    Example:
        >>> detbench.read_results("results/latest")[["detector", "AP", "p50_ms"]]
    """
    path = Path(run).expanduser()
    if (path / "manifest.json").exists():
        return open_run(path).table
    return read_published(path if path.suffix == ".csv" else path / "results.csv")
