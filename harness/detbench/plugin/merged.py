"""A detector under a class map."""

from collections.abc import Sequence
from typing import Any

from detbench.core.arrays import Pixels
from detbench.core.detections import Detections
from detbench.datasets.classes import ClassMap, merged_labels, merged_names
from detbench.plugin.detector import Detector, StagedDetector, require_detections
from detbench.suppression.merging import without_twins


class MergedDetector(Detector):
    """Names each label after its group, and gives one box where a group's classes gave several."""

    def __init__(self, detector: Detector, class_map: ClassMap) -> None:
        self.detector, self.parameters = detector, detector.parameters
        self.input_size, self.notes = detector.input_size, detector.notes
        self.class_names = merged_names(detector.class_names, class_map)
        self._merged = merged_labels(detector.class_names, class_map)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("detector"), name)

    def predict(self, images: Sequence[Pixels]) -> list[Detections]:
        found = self.detector.predict(images)
        if self._merged is None or isinstance(self.detector, StagedDetector):  # done in its NMS
            return found
        require_detections(found, images)
        classes = len(self.class_names)
        return [b if b.fault(classes) else without_twins(b, self._merged) for b in found]

    def count_flops(self, image: Pixels) -> int | None:
        return self.detector.count_flops(image)
