"""Predictions as data frames."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from detbench.core.arrays import Floats
from detbench.core.dataset import Predictions
from detbench.core.errors import DetbenchError, summary_of
from detbench.core.files import MAX_TABLE_BYTES, require_size
from detbench.data.predictions.raw_table import Coded, Table
from detbench.data.spreadsheets import FILE, NAME, NUMBER, SCORE, Sheet, box_columns

XYWH = ["x", "y", "width", "height"]


def read_parquet(path: Path) -> pd.DataFrame:
    try:
        require_size(path, path.stat().st_size, MAX_TABLE_BYTES)
        return pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise DetbenchError(f"{path}: {summary_of(error)}") from None


def sheet_of(source: Any) -> Sheet:
    """A DataFrame, or a Parquet or CSV file."""
    if isinstance(source, Path):
        is_parquet = source.suffix.lower() == ".parquet"
        return Sheet(read_parquet(source), source) if is_parquet else Sheet.read(source)
    if not isinstance(source, pd.DataFrame):
        raise DetbenchError(
            f"Cannot read predictions from a {type(source).__name__}. Give a path, a list of COCO "
            "results or a DataFrame; for arrays and tensors use detbench.Collector."
        )
    return Sheet(source, "DataFrame")


def frame_table(sheet: Sheet) -> Table:
    """Take the columns of a frame of predictions."""
    image, file, score = sheet.key(["imageid", *FILE]), sheet.key(FILE), sheet.key(SCORE)
    layout, box_keys = box_columns(sheet.names) or ("xywh", [])
    if not (image and score and (box_keys or "bbox" in sheet.names)):
        raise DetbenchError(
            f"{sheet.source}: needs the columns image_id, category_name or category_id, score, and "
            f"x,y,width,height or x1,y1,x2,y2. It has {list(sheet.frame.columns)}."
        )
    numbers = sheet.numbers([score, *box_keys])
    if len(empty := np.argwhere(np.isnan(numbers))):
        row, column = empty[0].tolist()
        raise sheet.refusal(row, f"{sheet.names[[score, *box_keys][column]]} is empty")
    ids, names = _coded(sheet, sheet.key(NUMBER)), _coded(sheet, sheet.key(NAME))
    is_loose = sheet.key(NAME) in ("class", "label", "category") and not sheet.key(NUMBER)
    if is_loose and all(str(name).isdecimal() for name in names.values):
        ids, names = names, ids
    return Table(
        image_id=_coded(sheet, image),
        category_id=ids,
        category_name=names,
        boxes=numbers[:, 1:].copy() if box_keys else _listed_boxes(sheet),
        scores=numbers[:, 0].copy(),
        masks=sheet.column(key).to_numpy(object) if (key := sheet.key(["segmentation"])) else None,
        file_name=_coded(sheet, file) if file else None,
        layout=layout,
        place=sheet.place,
    )


def _listed_boxes(sheet: Sheet) -> Floats:
    """A column of lists, which CSV holds as text."""
    boxes = []
    for row, box in enumerate(sheet.column("bbox")):
        try:
            numbers = box.strip("[]() ").replace(",", " ").split() if isinstance(box, str) else box
            boxes.append(np.array(numbers, np.float64).reshape(4))
        except (ValueError, TypeError):
            raise sheet.refusal(row, "bbox must be a list of x, y, width and height") from None
    return np.array(boxes).reshape(-1, 4)


def _coded(sheet: Sheet, key: str | None) -> Coded:
    if key is None:
        return Coded.empty(len(sheet.frame))
    codes, values = pd.factorize(sheet.column(key), use_na_sentinel=False)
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
