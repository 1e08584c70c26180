"""Explain where a row (one setting with its results) loses AP, in sentences and tables.

`metrics/lost_ap.py` splits the gap between a row's AP and 100 by cause, and defines the causes.
"""

import numpy as np

from detbench.core.errors import counted, some_of
from detbench.decide.operating_point import Thresholds
from detbench.metrics.lost_ap import CAUSES, MISSED, NEVER_FOUND, diagnose
from detbench.metrics.protocols import SIZE_RANGES
from detbench.reports.blocks import Table
from detbench.reports.figures import points
from detbench.runs.row import Row

MAX_FINDINGS = 3  # set by judgement
MAX_CONFUSIONS_SHOWN = 8  # set by judgement
MAX_CLASSES_SHOWN = 200  # set by judgement
MIN_FINDING_AP = 0.01  # set by judgement: a cause that costs less gets no sentence
MIN_VISIBLE_AP = 0.0005  # less would be shown as 0.0 points
MIN_MISSED_OBJECTS = 10  # set by judgement: with fewer, their sizes are not remarked on
# Set by judgement: how over-represented small objects must be among the missed.
SMALL_OBJECT_EXCESS = 1.2
DOMINANT_CLASS_SHARE = 0.6  # set by judgement: a class with more of a cause's loss is named

# For each cause, its label in the bar chart and the subject of its sentence.
CAUSE_WORDS = {
    "never found": ("classes never found", ""),
    "loose": ("loose boxes", "Loose boxes"),
    "missed": ("missed", "Missed objects"),
    "class": ("wrong class", "Wrong classes"),
    "location": ("misplaced", "Misplaced detections above the threshold"),
    "both": ("misplaced, wrong class", "Misplaced detections of the wrong class"),
    "duplicate": ("found twice", "Duplicate detections"),
    "background": ("false alarms", "False alarms above the threshold"),
}
ADVICE = {
    "loose": "A larger input, or more consistent labels, may help.",
    "location": "A larger input may help.",
    "duplicate": "A sweep may find a lower NMS IoU.",
    "background": "Some may be objects that lack a label.",
}


class RowDiagnosis:
    """A row's lost AP by cause, at the score thresholds that it would ship with."""

    def __init__(self, row: Row, point: Thresholds) -> None:
        self.evaluation = row.evaluate(row.judged_images)
        self._names = self.evaluation.dataset.class_names
        self.thresholds = point.per_label(self._names)
        self._diagnosis = diagnose(self.evaluation, self.thresholds)

    def findings(self) -> list[str]:
        """Describe the largest causes of lost AP, the largest first."""
        by_cause = self._diagnosis.by_cause
        total = points(sum(by_cause.values()))
        return [
            self._finding(cause, f"{points(lost)} of the {total} AP points lost")
            for cause, lost in list(by_cause.items())[:MAX_FINDINGS]
            if lost >= MIN_FINDING_AP
        ]

    def _finding(self, cause: str, cost: str) -> str:
        """Say what one cause costs, and add any detail or advice."""
        if cause != "never found":
            return f"{CAUSE_WORDS[cause][1]} cost {cost}. {self._detail(cause)}".rstrip()
        # `lost` is the lost AP, with shape (classes, causes).
        labels = np.flatnonzero(self._diagnosis.lost[:, NEVER_FOUND])
        never = "almost never" if self.evaluation.by_class["AP50"][labels].any() else "never"
        names = some_of([self._names[label] for label in labels], 4)
        subject = f"The classes {names} are" if len(labels) > 1 else f"The class {names} is"
        return f"{subject} {never} found, which costs {cost}."

    def _detail(self, cause: str) -> str:
        """Return the most specific remark on a cause: a confusion, object size, class or advice."""
        diagnosis = self._diagnosis
        if cause == "class" and diagnosis.confusions:
            [((labelled, predicted), count)] = diagnosis.confusions.most_common(1)
            times = counted(count, "time")
            return (
                f"Most often {self._names[labelled]} is called {self._names[predicted]} ({times})."
            )
        is_missed = diagnosis.fate == MISSED
        if cause == "missed" and is_missed.sum() >= MIN_MISSED_OBJECTS:
            objects = self.evaluation.dataset.objects
            is_small = objects.area <= SIZE_RANGES[1, 1]  # COCO's "small": up to 32 x 32 pixels.
            of_missed = is_small[is_missed].mean()
            of_all = is_small[objects.required].mean()
            if of_missed > max(0.5, SMALL_OBJECT_EXCESS * of_all):
                return (
                    f"{of_missed:.0%} of them are small, against {of_all:.0%} of all: try a "
                    "larger size."
                )
        advice = ADVICE.get(cause, "")
        by_class = diagnosis.lost[:, CAUSES.index(cause)]
        if len(by_class) > 1 and by_class.max() > DOMINANT_CLASS_SHARE * by_class.sum() > 0:
            return f"Most of that is {self._names[by_class.argmax()]}. {advice}"
        return advice

    def losses(self) -> list[tuple[str, float]]:
        """Return each cause's label and lost AP, as a fraction, for the bar chart."""
        by_cause = self._diagnosis.by_cause.items()
        return [(CAUSE_WORDS[cause][0], lost) for cause, lost in by_cause if lost >= MIN_VISIBLE_AP]

    def class_table(self) -> Table:
        """Tabulate the classes that have objects, starting with the one that loses the most AP."""
        objects = self.evaluation.matches.objects[:, 0]
        lost = self._diagnosis.lost.sum(1)
        columns = self.evaluation.by_class["AP"], self.evaluation.by_class["AP50"], lost
        labels = [label for label in np.argsort(-lost, kind="stable") if objects[label]]
        lines = [
            [self._names[label], objects[label], *(points(column[label]) for column in columns)]
            for label in labels[:MAX_CLASSES_SHOWN]
        ]
        return Table(["class", "objects", "AP", "AP50", "points lost"], lines)

    def confusion_table(self) -> Table:
        """Tabulate the commonest pairs of a labelled class and a wrongly predicted one."""
        commonest = self._diagnosis.confusions.most_common(MAX_CONFUSIONS_SHOWN)
        lines = [
            [self._names[labelled], self._names[predicted], count]
            for (labelled, predicted), count in commonest
        ]
        return Table(["labelled", "called", "boxes"], lines, left=2)
