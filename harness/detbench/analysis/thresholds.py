"""Which score threshold to ship, and what a score means. A hit has IoU 0.5 or more."""

import re
from typing import Any, NamedTuple

import numpy as np

from detbench.core.arrays import Bools, Floats
from detbench.core.errors import DetbenchError
from detbench.core.sorting import best_first
from detbench.metrics.evaluation import IGNORED, Evaluation

BINS = 10
CALIBRATION_FLOOR = 0.1  # the mass of near-zero scores that AP needs would drown the rest


class Goal(NamedTuple):
    measure: str = "f1"
    least: float = 0.0

    def __str__(self) -> str:
        return "best F1" if self.measure == "f1" else f"{self.measure} of at least {self.least:g}"


def parse_goal(written: str) -> Goal:
    """Read `f1`, `precision>=0.9` or `recall>=80%`; or a `Goal` as it prints itself."""
    text = written.lower().replace(" ", "").replace("ofatleast", ">=").removeprefix("best")
    found = re.fullmatch(r"(precision|recall)(?:>=|≥)(\d*\.?\d+)(%?)", text)
    if found and 0 < (least := float(found[2]) / (100 if found[3] else 1)) <= 1:
        return Goal(found[1], least)
    if text != "f1":
        raise DetbenchError(f"--goal {written!r}: write f1, 'precision>=0.9' or 'recall>=0.8'")
    return Goal()


class Outcomes(NamedTuple):
    """The predictions that count, best first, and how many objects there were to find."""

    scores: Floats
    hits: Bools
    objects: int

    @classmethod
    def of(cls, evaluation: Evaluation, label: int | None = None) -> "Outcomes":
        matches, scores = evaluation.matches, evaluation.predictions.scores
        if label is None:
            rows, objects = best_first(scores), matches.objects[:, 0].sum()
        else:
            rows = matches.ranked[matches.class_start[label] :][: matches.ranked_count[label]]
            objects = matches.objects[label, 0]
        rows = rows[evaluation.partners[rows] != IGNORED]
        return cls(scores[rows], evaluation.partners[rows] >= 0, int(objects))

    def at(self, threshold: float) -> tuple[float, float]:
        """Precision and recall; NaN where there is nothing to divide by."""
        kept = self.hits[self.scores >= threshold]
        return int(kept.sum()) / (len(kept) or np.nan), int(kept.sum()) / (self.objects or np.nan)

    def threshold(self, goal: Goal) -> float:
        """The score that serves the goal best, or NaN if none reaches it."""
        ends = np.flatnonzero(np.diff(self.scores, append=-np.inf))  # a threshold cannot split ties
        right = np.cumsum(self.hits)[ends]
        precision, recall = right / (ends + 1), right / max(1, self.objects)
        merit = {
            "f1": right / (ends + 1 + self.objects),
            "precision": recall * (precision >= goal.least),
            "recall": precision * (recall >= goal.least),
        }[goal.measure]
        return float(self.scores[ends[merit.argmax()]]) if merit.any() else np.nan

    def calibration(self) -> tuple[float, list[dict[str, Any]]]:
        """The expected calibration error and its bins. NaN unless scores run from 0 to 1."""
        shown = self.scores >= CALIBRATION_FLOOR
        if not shown.any() or self.scores[0] > 1 or self.scores[-1] < 0:
            return np.nan, []
        scores, hits = self.scores[shown], self.hits[shown]
        bins = np.minimum(scores * BINS, BINS - 1).astype(int)
        counts, claimed, right = (
            np.bincount(bins, weights, BINS) for weights in (None, scores, hits)
        )
        table = [
            {"score": float(claimed[b] / n), "precision": float(right[b] / n), "count": int(n)}
            for b, n in enumerate(counts)
            if n
        ]
        return float(np.abs(claimed - right).sum() / len(scores)), table
