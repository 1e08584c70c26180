"""Read predictions from pandas DataFrames, CSV and Parquet, and write them to a DataFrame.

A `Sheet` wraps a DataFrame. It finds columns under their usual alternative names, and knows each
row's place in the file for error messages.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from detbench.core.arrays import Floats
from detbench.core.dataset import Predictions
from detbench.core.errors import DetbenchError, summary_of
from detbench.core.files import MAX_TABLE_BYTES, require_size
from detbench.data.predictions.raw_table import CodedColumn, RawTable
from detbench.data.spreadsheets import FILE, NAME, NUMBER, SCORE, Sheet, box_columns


def read_parquet(path: Path) -> pd.DataFrame:
    """Read a Parquet file, with a clear error if it is too large or unreadable."""
    try:
        require_size(path, path.stat().st_size, MAX_TABLE_BYTES)
        return pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise DetbenchError(f"{path}: {summary_of(error)}") from None


def sheet_of(source: Any) -> Sheet:
    """Open a DataFrame, or the path of a Parquet or CSV file."""
    if isinstance(source, Path):
        is_parquet = source.suffix.lower() == ".parquet"
        return Sheet(read_parquet(source), source) if is_parquet else Sheet.read(source)
    if not isinstance(source, pd.DataFrame):
        raise DetbenchError(
            f"Cannot read predictions from a {type(source).__name__}. Give a path, a list of COCO "
            "results or a DataFrame; for arrays and tensors use detbench.Collector."
        )
    return Sheet(source, "DataFrame")


def frame_table(sheet: Sheet) -> RawTable:
    """Find the columns of images, classes, boxes and scores in a sheet of predictions.

    A box is either four columns, whose names give its layout, or a list in a `bbox` column.
    """
    image_key = sheet.key(["imageid", *FILE])
    score_key = sheet.key(SCORE)
    layout, box_keys = box_columns(sheet.names) or ("xywh", [])
    if not (image_key and score_key and (box_keys or "bbox" in sheet.names)):
        raise DetbenchError(
            f"{sheet.source}: needs the columns image_id, category_name or category_id, score, and "
            f"x,y,width,height or x1,y1,x2,y2. It has {list(sheet.frame.columns)}."
        )
    numeric_keys = [score_key, *box_keys]
    numbers = sheet.numbers(numeric_keys)
    if len(empty_cells := np.argwhere(np.isnan(numbers))):
        row, column = empty_cells[0].tolist()
        raise sheet.refusal(row, f"{sheet.names[numeric_keys[column]]} is empty")

    id_key = sheet.key(NUMBER)
    name_key = sheet.key(NAME)
    ids = _coded_column(sheet, id_key)
    names = _coded_column(sheet, name_key)
    # A column with one of these headers may hold either names or numbers.
    is_ambiguous = name_key in ("class", "label", "category") and not id_key
    if is_ambiguous and all(str(name).isdecimal() for name in names.values):
        ids, names = names, ids

    file_key = sheet.key(FILE)
    mask_key = sheet.key(["segmentation"])
    return RawTable(
        image_id=_coded_column(sheet, image_key),
        category_id=ids,
        category_name=names,
        boxes=numbers[:, 1:].copy() if box_keys else _bbox_column(sheet),
        scores=numbers[:, 0].copy(),
        masks=sheet.column(mask_key).to_numpy(object) if mask_key else None,
        file_name=_coded_column(sheet, file_key) if file_key else None,
        layout=layout,
        place=sheet.place,
    )


def _bbox_column(sheet: Sheet) -> Floats:
    """Read a column whose cells are lists of four numbers. In a CSV file, each list is text."""
    boxes = []
    for row, box in enumerate(sheet.column("bbox")):
        try:
            numbers = box.strip("[]() ").replace(",", " ").split() if isinstance(box, str) else box
            boxes.append(np.array(numbers, np.float64).reshape(4))
        except (ValueError, TypeError):
            raise sheet.refusal(row, "bbox must be a list of x, y, width and height") from None
    return np.array(boxes).reshape(-1, 4)


def _coded_column(sheet: Sheet, key: str | None) -> CodedColumn:
    """Encode a column, with its text stripped and `None` for empty cells or a missing column."""
    if key is None:
        return CodedColumn.empty(len(sheet.frame))
    codes, values = pd.factorize(sheet.column(key), use_na_sentinel=False)
    stripped = [value.strip() if isinstance(value, str) else value for value in values.tolist()]
    return CodedColumn(codes, [None if pd.isna(value) else value for value in stripped])


def to_frame(predictions: Predictions) -> pd.DataFrame:
    """Return a DataFrame that `load_predictions` reads back to the same predictions."""
    dataset = predictions.dataset
    image_ids = pd.Index(list(map(str, dataset.image_ids)))
    # pandas needs distinct categories, and two classes may share a name.
    names, name_codes = np.unique(np.array(dataset.class_names, object), return_inverse=True)
    columns: dict[str, Any] = {
        "image_id": pd.Categorical.from_codes(predictions.image, image_ids),
        "category_id": predictions.label,
        "category_name": pd.Categorical.from_codes(name_codes[predictions.label], pd.Index(names)),
        **dict(zip(("x", "y", "width", "height"), predictions.xywh.T, strict=True)),
        "score": predictions.scores,
    }
    if all(isinstance(image_id, int) and abs(image_id) < 2**63 for image_id in dataset.image_ids):
        columns["image_id"] = np.array(dataset.image_ids, np.int64)[predictions.image]
    if predictions.masks is not None:
        columns["segmentation"] = list(map(bytes, predictions.masks))
    return pd.DataFrame(columns)
