"""Predictions as data frames."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from detbench.core.arrays import Floats
from detbench.core.boxes import xyxy_to_xywh
from detbench.core.dataset import Predictions
from detbench.core.errors import DetbenchError, summary_of
from detbench.datasets.prediction_table import Coded, Table

XYWH = ["x", "y", "width", "height"]
CORNERS = (["x1", "y1", "x2", "y2"], ["xmin", "ymin", "xmax", "ymax"])


def read_frame(path: Path) -> pd.DataFrame:
    """A Parquet file, or a CSV file whose ids and names stay text."""
    try:
        if path.suffix.lower() == ".parquet":
            return pd.read_parquet(path)
        with open(path, "rb") as file:
            header = file.readline(1 << 16)
        # A row longer than the header has its numbers in the wrong columns.
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            frame = pd.read_csv(
                path,
                sep=max(",;\t", key=lambda separator: header.count(separator.encode())),
                dtype=dict.fromkeys(("image_id", "category_id", "category_name"), "category"),
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                index_col=False,
            )
    except pd.errors.ParserWarning:
        raise DetbenchError(f"{path}: a row has more cells than the header, on line 1") from None
    except (OSError, ValueError) as error:
        raise DetbenchError(f"{path}: {summary_of(error)}") from None
    return frame.dropna(how="all")


def frame_table(frame: Any, source: object) -> Table:
    """Take the columns of a frame of predictions."""
    if not isinstance(frame, pd.DataFrame):
        raise DetbenchError(
            f"Cannot read predictions from a {type(frame).__name__}. Give a path, a list of COCO "
            "results or a DataFrame; for arrays and tensors use detbench.Collector."
        )
    frame = frame.rename(columns=lambda name: str(name).strip().lower())
    has = set(frame.columns).issuperset
    box_columns = next(filter(has, (XYWH, *CORNERS, ["bbox"])), None)
    if not (box_columns and has(["image_id", "score"]) and frame.columns.is_unique):
        raise DetbenchError(
            f"{source}: needs, once each, the columns image_id, category_name or category_id, "
            f"score, and x,y,width,height or x1,y1,x2,y2. It has {list(frame.columns)}."
        )
    if box_columns == ["bbox"]:
        if not all(np.shape(box) == (4,) for box in frame["bbox"]):
            raise DetbenchError(f"{source}: each bbox must be a list of x, y, width and height")
        boxes = np.array(frame["bbox"].tolist(), np.float64).reshape(-1, 4)
    else:
        boxes = np.stack([_numbers(frame, name, source) for name in box_columns], 1)
    return Table(
        image_id=_coded(frame, "image_id"),
        category_id=_coded(frame, "category_id"),
        category_name=_coded(frame, "category_name"),
        xywh=xyxy_to_xywh(boxes) if box_columns in CORNERS else boxes,
        scores=_numbers(frame, "score", source),
        masks=frame["segmentation"].to_numpy(object) if has(["segmentation"]) else None,
    )


def _numbers(frame: pd.DataFrame, name: str, source: object) -> Floats:
    numbers: Floats = np.array(pd.to_numeric(frame[name], errors="coerce"), np.float64)
    if np.isnan(numbers).any():
        row = int(np.argmax(np.isnan(numbers)))
        value = frame[name].iloc[row]
        raise DetbenchError(f"{source}: prediction {row + 1}: {name} is '{value}', not a number")
    return numbers


def _coded(frame: pd.DataFrame, name: str) -> Coded:
    if name not in frame:
        return Coded(np.zeros(len(frame), np.int32), [None])
    codes, values = pd.factorize(frame[name], use_na_sentinel=False)
    distinct = [value.strip() if isinstance(value, str) else value for value in values.tolist()]
    return Coded(codes, [None if pd.isna(value) else value for value in distinct])


def to_frame(predictions: Predictions) -> pd.DataFrame:
    """A frame that `load_predictions` reads back to the same predictions."""
    dataset = predictions.dataset
    image_ids = pd.Index([str(name) for name in dataset.image_ids])
    names, name_of_label = np.unique(np.array(dataset.class_names, object), return_inverse=True)
    columns: dict[str, Any] = {
        "image_id": pd.Categorical.from_codes(predictions.image, image_ids),
        "category_id": predictions.label,
        "category_name": pd.Categorical.from_codes(
            name_of_label[predictions.label], pd.Index(names)
        ),
        **dict(zip(XYWH, predictions.xywh.T, strict=True)),
        "score": predictions.scores,
    }
    if all(isinstance(name, int) and abs(name) < 2**63 for name in dataset.image_ids):
        columns["image_id"] = np.array(dataset.image_ids, np.int64)[predictions.image]
    if predictions.masks is not None:
        columns["segmentation"] = [bytes(mask) for mask in predictions.masks]
    return pd.DataFrame(columns)
