"""The columns of results.csv, and CSV files in which text stays text."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import pandas as pd

from detbench.core.errors import DetbenchError, summary_of
from detbench.core.files import write_file
from detbench.metrics.protocols import COCO_METRICS

SETTINGS = (
    "detector",
    "weights",
    "device",
    "runtime",
    "precision",
    "threads",
    "batch",
    "size",
    "nms",
)
COLUMNS = (
    *("row", "detector", "family", *SETTINGS[1:], "dataset", "split", "images", "status", "note"),
    *COCO_METRICS,
    *"""AP_low AP_high AP_change AP_change_low AP_change_high mask_AP cross_check_gap
    cross_check_images preprocess_ms network_ms decode_ms nms_ms finish_ms p50_ms p50_low_ms
    p50_high_ms p95_ms p95_low_ms p95_high_ms images_per_s samples repeats flags load_s
    first_call_ms peak_mb gpu_peak_mb parameters gflops nms_method nms_iou score_floor
    max_detections provider hardware allocator licence""".split(),
)
TEXT = """detector family weights device runtime precision nms dataset split status note flags
    nms_method provider hardware allocator licence class method""".split()
WHOLE = """row threads batch size images cross_check_images samples repeats parameters
    max_detections""".split()
_FORMULA = (
    r"^(?=\s*[=+\-@]|['\t\r])"  # a spreadsheet would run these; the quote is for the way back
)


def as_table(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    return _typed(pd.DataFrame(list(rows), columns=list(COLUMNS)))


def _typed(table: pd.DataFrame) -> pd.DataFrame:
    for name in table:
        if name in TEXT:
            table[name] = table[name].astype(object).where(table[name].notna(), "").astype(str)
        elif name in COLUMNS:
            table[name] = table[name].astype("Int64" if name in WHOLE else float)
    return table


def write_table(path: Path, table: pd.DataFrame) -> None:
    quoted = {
        n: table[n].astype(object).str.replace(_FORMULA, "'", regex=True)
        for n in TEXT
        if n in table
    }
    write_file(path, table.assign(**quoted).to_csv(index=False, lineterminator="\n"))


def read_table(path: Path, required: Sequence[str] = COLUMNS) -> pd.DataFrame:
    try:
        table = _typed(
            pd.read_csv(
                path,
                dtype=dict.fromkeys(TEXT, str),
                keep_default_na=False,
                na_values=[""],
                index_col=False,
            ).dropna(how="all")
        )
    except OSError as error:
        raise DetbenchError(f"{path}: {error.strerror}") from None
    except (ValueError, TypeError) as error:
        raise DetbenchError(f"{path}: {summary_of(error)}") from None
    if absent := [name for name in required if name not in table]:
        raise DetbenchError(f"{path}: has no column {absent[0]}")
    return table.assign(**{n: table[n].str.removeprefix("'") for n in TEXT if n in table})


def detector_names(table: pd.DataFrame) -> list[str]:
    """Each row's detector, with just enough of its weights' path to tell it from a namesake."""
    names = []
    for detector, weights in zip(table["detector"], table["weights"], strict=True):
        kin = set(table["weights"][table["detector"] == detector])
        generic = detector in ("predictions", "onnx", "ultralytics", "transformers")
        if not weights or (len(kin) == 1 and not generic):
            names.append(detector)
            continue
        parts = PurePath(weights).parts
        tails = (os.path.join(*parts[-depth:]) for depth in range(1, len(parts) + 1))
        tail = next((t for t in tails if sum(k.endswith(t) for k in kin) == 1), weights)
        names.append(tail if generic else f"{detector}={tail}")
    return names


def varying(table: pd.DataFrame) -> list[str]:
    """The settings that are not the same in every row that has them."""
    return [
        name
        for name in SETTINGS[2:]
        if table[name][table["device"] != ""].nunique(dropna=False) > 1
    ]


def setting_names(table: pd.DataFrame) -> list[str]:
    """Each row's settings, where rows differ in them."""
    shown = varying(table)
    return [" ".join(setting_words(line, shown)) for line in table.to_dict("records")]


def setting_words(line: Mapping[Any, Any], names: Sequence[str]) -> list[str]:
    forms = {"threads": "{} threads", "batch": "batch {}", "size": "{} px"}
    words = [forms.get(name, "{}").format(line[name]) for name in names if not pd.isna(line[name])]
    return ["1 thread" if word == "1 threads" else word for word in words if word]
