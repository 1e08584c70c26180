"""Gather predictions from a Python loop, batch by batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detbench.core.dataset import Dataset, Id, Predictions
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError
from detbench.data.classes import require_common_class
from detbench.data.predictions.raw_table import CodedColumn, RawTable, to_predictions
from detbench.data.records import integer_or_text_id


class Collector:
    """Collects each image's `Detections`, and turns them into predictions for `evaluate`.

    Args:
        dataset: The images and classes that the detections refer to.
        class_names: The detector's classes, which its labels index. They are matched to the
            dataset's by name. Detections of a class whose name is empty are dropped.

    Example:
        >>> dataset = detbench.load_dataset("data.yaml")
        >>> collector = detbench.Collector(dataset, ["red", "green", "blue"])
        >>> detections = detbench.Detections([[10, 10, 50, 50]], [0.9], [0])
        >>> collector.add([dataset.image_ids[0]], [detections])
        >>> detbench.evaluate(dataset, collector.predictions()).metrics["AP"]
    """

    def __init__(self, dataset: Dataset, class_names: Sequence[str]) -> None:
        self._dataset = dataset
        self._class_names = list(class_names)
        self._by_image: dict[Id, Detections] = {}
        require_common_class(self._class_names, dataset, "the detector")

    def add(self, image_ids: Any, batch: Sequence[Detections]) -> None:
        """Add one `Detections` for each image.

        `image_ids` is a list, an array or a tensor of the dataset's ids, or of file names.
        """
        ids = image_ids.tolist() if hasattr(image_ids, "tolist") else list(image_ids)
        if len(ids) != len(batch):
            raise DetbenchError(f"Got {len(ids)} image ids for {len(batch)} Detections")
        for raw_id, detections in zip(ids, batch, strict=True):
            image_id = integer_or_text_id(raw_id, "Collector")
            if image_id in self._by_image:
                raise DetbenchError(f"Image {image_id!r}: it was added before")
            if fault := detections.fault(len(self._class_names)):
                raise DetbenchError(f"Image {image_id!r}: {fault}")
            # Concatenating makes a copy, in case the caller reuses its buffers.
            self._by_image[image_id] = Detections.concatenate([detections])

    def predictions(self) -> Predictions:
        """Return everything added so far. An image that was never added has no detections."""
        detections = Detections.concatenate(list(self._by_image.values()))
        counts = list(map(len, self._by_image.values()))
        image_codes = np.repeat(np.arange(len(counts)), counts)
        is_named = np.array([bool(name) for name in self._class_names])[detections.labels]
        table = RawTable(
            image_id=CodedColumn(image_codes[is_named], list(self._by_image)),
            category_id=CodedColumn.empty(is_named.sum()),
            category_name=CodedColumn(detections.labels[is_named], self._class_names),
            boxes=detections.xyxy[is_named].astype(np.float64),
            scores=detections.scores[is_named].astype(np.float64),
            layout="corners",
        )
        return to_predictions(table, self._dataset, "Collector")
