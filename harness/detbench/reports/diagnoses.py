"""Where a row's AP goes, in sentences and tables."""

import numpy as np

from detbench.core.errors import counted, some_of
from detbench.decide.operating_point import Thresholds
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.lost_ap import CAUSES, MISSED, NEVER_FOUND, Diagnosis, diagnose
from detbench.metrics.protocols import SIZE_RANGES
from detbench.reports.blocks import Table
from detbench.reports.figures import points
from detbench.runs.row import Row

MOST_CAUSES, MOST_CONFUSIONS, MOST_CLASSES = 3, 8, 200
WORTH_A_WORD = 0.01  # of AP
WORDS = {  # the cause as a label, and as a finding
    "never found": ("classes never found", ""),
    "loose": ("loose boxes", "Boxes find their objects but fit them loosely"),
    "missed": ("missed", "Objects get no confident box"),
    "class": ("wrong class", "Objects are given the wrong class"),
    "location": ("misplaced", "Confident boxes land beside their objects"),
    "both": ("misplaced, wrong class", "Confident boxes are both misplaced and misnamed"),
    "duplicate": ("found twice", "Objects are found twice"),
    "background": ("false alarms", "Confident boxes lie where nothing is labelled"),
}
ADVICE = {
    "loose": "A larger input, or more even labels, may help.",
    "location": "A larger input may help.",
    "duplicate": "A sweep may find a lower NMS IoU.",
    "background": "Some may be objects that lack a label.",
}


class RowDiagnosis:
    """A row's lost AP by cause, at the thresholds that it would ship with."""

    def __init__(self, row: Row, point: Thresholds) -> None:
        self.evaluation: Evaluation = row.evaluate(row.judged_images)
        self._names = self.evaluation.dataset.class_names
        self.thresholds = point.per_label(self._names)
        self.found: Diagnosis = diagnose(self.evaluation, self.thresholds)

    def findings(self) -> list[str]:
        """The largest causes first."""
        lost = self.found.by_cause
        total, largest = sum(lost.values()), list(lost)[:MOST_CAUSES]
        return [
            f"{self._finding(cause)}: {points(lost[cause])} of the {points(total)} AP points lost. "
            f"{self._detail(cause)}".rstrip()
            for cause in largest
            if lost[cause] >= WORTH_A_WORD
        ]

    def _finding(self, cause: str) -> str:
        if cause != "never found":
            return WORDS[cause][1]
        labels = np.flatnonzero(self.found.lost[:, NEVER_FOUND])
        never = "almost never" if self.evaluation.by_class["AP50"][labels].any() else "never"
        names = some_of([self._names[label] for label in labels], 4)
        subject = f"The classes {names} are" if len(labels) > 1 else f"The class {names} is"
        return f"{subject} {never} found"

    def _detail(self, cause: str) -> str:
        found, objects = self.found, self.evaluation.dataset.objects
        if cause == "class" and found.confusions:
            [((truth, called), count)] = found.confusions.most_common(1)
            times = counted(count, "time")
            return f"Most often {self._names[truth]} is called {self._names[called]} ({times})."
        if cause == "missed" and (missed := found.fate == MISSED).sum() >= 10:
            small = objects.area <= SIZE_RANGES[1, 1]
            share, usual = small[missed].mean(), small[objects.required].mean()
            if share > max(0.5, 1.2 * usual):
                return (
                    f"{share:.0%} of them are small, against {usual:.0%} of all: try a larger size."
                )
        by_class = found.lost[:, CAUSES.index(cause)]
        is_of_one = cause != "never found" and by_class.max() > 0.6 * by_class.sum() > 0
        mostly = f"Most of that is {self._names[by_class.argmax()]}. "
        return (mostly if is_of_one and len(by_class) > 1 else "") + ADVICE.get(cause, "")

    def losses(self) -> list[tuple[str, float]]:
        """Each cause that shows at one decimal."""
        lost = self.found.by_cause.items()
        return [(WORDS[cause][0], share) for cause, share in lost if share >= 0.0005]

    def class_table(self) -> Table:
        """The classes that lose most, first."""
        objects, by_class = self.evaluation.matches.objects[:, 0], self.evaluation.by_class
        lost = self.found.lost.sum(1)
        labels = [label for label in np.argsort(-lost, kind="stable") if objects[label]]
        lines = [
            [
                self._names[at],
                objects[at],
                *map(points, (by_class["AP"][at], by_class["AP50"][at], lost[at])),
            ]
            for at in labels[:MOST_CLASSES]
        ]
        return Table(["class", "objects", "AP", "AP50", "points lost"], lines)

    def confusion_table(self) -> Table:
        commonest = self.found.confusions.most_common(MOST_CONFUSIONS)
        lines = [[self._names[truth], self._names[called], n] for (truth, called), n in commonest]
        return Table(["labelled", "called", "boxes"], lines, left=2)
