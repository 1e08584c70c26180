"""Convert a run's rows to the columns of results.csv, and read that file back."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from detbench.core.errors import DetbenchError, summary_of
from detbench.core.interval import Interval
from detbench.core.tables import read_csv
from detbench.metrics.protocols import COCO_METRICS
from detbench.models.detector import STAGES
from detbench.models.setting import AXES
from detbench.runs.row import Row
from detbench.runs.row_names import axis_values

TEXT_COLUMNS = [
    *"detector family weights options dataset split status note flags nms_method".split(),
    *"provider hardware allocator licence".split(),
    *(axis.name for axis in AXES if axis.kind is str),
]
INTEGER_COLUMNS = [
    *"row images cross_check_images samples repeats parameters max_detections".split(),
    *"groups copies AP_max_detections".split(),
    *(axis.name for axis in AXES if axis.kind is int),
]


def columns_of(row: Row) -> dict[str, Any]:
    """Return a row's line of results.csv. A value that was not measured is `None` or empty text."""
    accuracy = row.accuracy
    latency = row.latency
    execution = row.execution
    recipe = execution.recipe
    data = row.manifest.data
    axes = axis_values(row)
    # These three go further right, so that older columns keep their places.
    options = axes.pop("options")
    tile = axes.pop("tile")
    corruption = axes.pop("corruption")
    line = {
        "row": row.number,
        "detector": row.setting.detector,
        "family": row.plan.family,
        "weights": row.plan.shown_weights,
        **axes | {"size": execution.size or row.setting.size},
        "dataset": data.name,
        "split": data.split,
        "images": row.images,
        "status": row.status,
        "note": " ".join(caveat.text for caveat in row.caveats),
        **{name: accuracy.metrics.get(name) for name in COCO_METRICS},
        **_interval_columns("AP", accuracy.ap),
        **_interval_columns("AP_change", accuracy.change),
        "mask_AP": accuracy.mask_ap,
        "cross_check_gap": accuracy.cross_check_gap,
        "cross_check_images": accuracy.cross_check_images,
        **{f"{stage}_ms": latency.stages.get(stage) for stage in STAGES},
        **_interval_columns("p50", latency.p50, "_ms"),
        **_interval_columns("p95", latency.p95, "_ms"),
        "images_per_s": latency.images_per_s,
        "samples": latency.samples,
        "repeats": latency.repeats,
        "flags": " ".join(latency.flags),
        "load_s": latency.load_s,
        "first_call_ms": latency.first_call_ms,
        "peak_mb": row.memory.peak_mb,
        "gpu_peak_mb": row.memory.gpu_peak_mb,
        "parameters": execution.parameters,
        "gflops": execution.gflops,
        "nms_method": recipe.method if recipe else None,
        "nms_iou": recipe.iou if recipe else None,
        "score_floor": recipe.score_floor if recipe else None,
        "max_detections": recipe.max_detections if recipe else None,
        "provider": execution.provider,
        "hardware": execution.hardware,
        "allocator": latency.allocator,
        "licence": row.plan.licence,
        "options": options,
        **_interval_columns("p99", latency.p99, "_ms"),
        "first_shape_ms": latency.first_shape_ms,
        "groups": data.groups,
        "copies": None if data.groups is None else sum(data.leaks.values()),
        **_interval_columns("AP_without_copies", accuracy.ap_without_copies),
        "AP_max_detections": data.max_detections,
        "AR_max": accuracy.metrics.get(f"AR{data.max_detections}"),
        "tile": tile,
        "corruption": corruption,
        **_interval_columns("AP_kept", accuracy.kept),
    }
    return {name: _cell_value(name, value) for name, value in line.items()}


def as_table(rows: Iterable[Row]) -> pd.DataFrame:
    """Return the rows as a table with the columns of results.csv."""
    return _with_dtypes(pd.DataFrame([columns_of(row) for row in rows]))


def read_published(path: Path) -> pd.DataFrame:
    """Read a results.csv on its own, without its run folder."""
    try:
        return _with_dtypes(read_csv(path, TEXT_COLUMNS, ["row", "detector", "status", "AP"]))
    except (ValueError, TypeError) as error:
        raise DetbenchError(f"{path}: {summary_of(error)}") from None


def _interval_columns(name: str, interval: Interval, unit: str = "") -> dict[str, float]:
    """Return an interval as three columns: the value, its lower bound and its upper bound."""
    names = f"{name}{unit}", f"{name}_low{unit}", f"{name}_high{unit}"
    return dict(zip(names, interval, strict=True))


def _cell_value(column: str, value: Any) -> Any:
    """Normalise a missing value: to empty text in a text column, and to `None` in any other."""
    if column in TEXT_COLUMNS:
        return value or ""
    return None if value is None or math.isnan(value) else value


def _with_dtypes(table: pd.DataFrame) -> pd.DataFrame:
    dtypes = dict.fromkeys(TEXT_COLUMNS, "str") | dict.fromkeys(INTEGER_COLUMNS, "Int64")
    return table.astype({name: dtypes.get(name, "float64") for name in table.columns})
