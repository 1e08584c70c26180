"""Gather predictions from Python, batch by batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detbench.core.dataset import Dataset, Id, Predictions
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError
from detbench.data.classes import require_common_class
from detbench.data.predictions.raw_table import Coded, Table, to_predictions
from detbench.data.records import whole_id


class Collector:
    """Collects each image's `Detections`, whose labels are positions in `class_names`."""

    def __init__(self, dataset: Dataset, class_names: Sequence[str]) -> None:
        self._dataset = dataset
        self._class_names = list(class_names)
        self._found: dict[Id, Detections] = {}
        require_common_class(self._class_names, dataset, "the detector")

    def add(self, image_ids: Any, batch: Sequence[Detections]) -> None:
        """Add one `Detections` per id. Ids are the dataset's, or file names."""
        ids = image_ids.tolist() if hasattr(image_ids, "tolist") else list(image_ids)
        if len(ids) != len(batch):
            raise DetbenchError(f"Got {len(ids)} image ids for {len(batch)} Detections")
        for given, found in zip(ids, batch, strict=True):
            image_id = whole_id(given, "Collector")
            repeated = "it was added before" if image_id in self._found else None
            if fault := repeated or found.fault(len(self._class_names)):
                raise DetbenchError(f"Image {image_id!r}: {fault}")
            # A copy, because loops reuse their buffers.
            self._found[image_id] = Detections.concatenate([found])

    def predictions(self) -> Predictions:
        """Everything added so far. Images that were never added count as having no detections."""
        found = Detections.concatenate(list(self._found.values()))
        counts = [len(boxes) for boxes in self._found.values()]
        named = np.array([bool(name) for name in self._class_names])[found.labels]
        table = Table(
            image_id=Coded(np.repeat(np.arange(len(counts)), counts)[named], list(self._found)),
            category_id=Coded.empty(named.sum()),
            category_name=Coded(found.labels[named], self._class_names),
            boxes=found.xyxy[named].astype(np.float64),
            scores=found.scores[named].astype(np.float64),
            layout="corners",
        )
        return to_predictions(table, self._dataset, "Collector")
