"""Rows as the columns of results.csv."""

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
WHOLE_COLUMNS = [
    *"row images cross_check_images samples repeats parameters max_detections".split(),
    *"groups copies AP_max_detections".split(),
    *(axis.name for axis in AXES if axis.kind is int),
]


def columns_of(row: Row) -> dict[str, Any]:
    """One line of results.csv. What was not measured is `None`, or empty text."""
    accuracy, latency, execution = row.accuracy, row.latency, row.execution
    axes, data, recipe = axis_values(row), row.manifest.data, execution.recipe
    options, tile, corruption = (axes.pop(name) for name in ("options", "tile", "corruption"))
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
    return {name: _plain(name, value) for name, value in line.items()}


def as_table(rows: Iterable[Row]) -> pd.DataFrame:
    return _typed(pd.DataFrame([columns_of(row) for row in rows]))


def read_published(path: Path) -> pd.DataFrame:
    """A results.csv that has been copied out of its run folder."""
    try:
        return _typed(read_csv(path, TEXT_COLUMNS, ["row", "detector", "status", "AP"]))
    except (ValueError, TypeError) as error:
        raise DetbenchError(f"{path}: {summary_of(error)}") from None


def _interval_columns(name: str, interval: Interval, unit: str = "") -> dict[str, float]:
    names = f"{name}{unit}", f"{name}_low{unit}", f"{name}_high{unit}"
    return dict(zip(names, interval, strict=True))


def _plain(column: str, value: Any) -> Any:
    if column in TEXT_COLUMNS:
        return value or ""
    return None if value is None or math.isnan(value) else value


def _typed(table: pd.DataFrame) -> pd.DataFrame:
    kinds = dict.fromkeys(TEXT_COLUMNS, "str") | dict.fromkeys(WHOLE_COLUMNS, "Int64")
    return table.astype({name: kinds.get(name, "float64") for name in table.columns})
