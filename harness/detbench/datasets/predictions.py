"""Tell which kind of predictions a source holds, and read them."""

import os
from pathlib import Path
from typing import Any

import msgspec

from detbench.core.dataset import Dataset, Predictions
from detbench.core.files import MAX_JSON_BYTES, read_bytes
from detbench.datasets.coco_results import parse_results
from detbench.datasets.prediction_table import to_predictions


def load_predictions(source: Any, dataset: Dataset) -> Predictions:
    """Read predictions for a dataset.

    `source` is a COCO results file or list, a folder of YOLO txt files with scores, a DataFrame, or
    a CSV or Parquet file of one.
    """
    if isinstance(source, list):
        content = msgspec.json.encode(source, enc_hook=lambda value: value.tolist())
        return to_predictions(parse_results(content, Path("results")), dataset, "results")
    if not isinstance(source, str | os.PathLike):
        from detbench.datasets.frames import frame_table

        return to_predictions(frame_table(source, "DataFrame"), dataset, "DataFrame")
    path = Path(source).expanduser()
    if path.is_dir():
        from detbench.datasets.yolo_predictions import read_yolo_predictions

        return read_yolo_predictions(path, dataset)
    if path.suffix.lower() in (".csv", ".parquet"):
        from detbench.datasets.frames import frame_table, read_frame

        return to_predictions(frame_table(read_frame(path), path), dataset, path)
    return to_predictions(parse_results(read_bytes(path, MAX_JSON_BYTES), path), dataset, path)
