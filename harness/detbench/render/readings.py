"""A few plain sentences drawn from a row's numbers."""

import numpy as np

from detbench.analysis.error_types import Errors
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.protocols import SIZE_RANGES

ADVICE = {
    "class": "objects are found but named wrongly: see the confusions",
    "location": "boxes land near objects but overlap them too little: try a larger input",
    "both": "boxes are both misplaced and misnamed",
    "duplicate": "objects are found twice: try a lower NMS IoU with a sweep",
    "background": "confident boxes lie where nothing is labelled: check for missing labels",
    "missed": "some objects get no box at all",
}


def readings(evaluation: Evaluation, errors: Errors, calibration_error: float) -> list[str]:
    """What stands out, most useful first."""
    sentences = []
    worst = max(errors.gain, key=errors.gain.__getitem__)
    if errors.gain[worst] >= 0.01:
        sentences.append(
            f"The costliest error ({100 * errors.gain[worst]:.1f} AP50): {ADVICE[worst]}."
        )
    ap, ap50 = (evaluation.metrics[name] or 0.0 for name in ("AP", "AP50"))
    if ap50 >= 0.5 and ap < 0.6 * ap50:
        sentences.append(
            f"AP50 is {100 * ap50:.0f} but AP is only {100 * ap:.0f}: the boxes are loose."
        )
    objects = evaluation.dataset.objects
    small = objects.area <= SIZE_RANGES[1, 1]
    if errors.missed.sum() >= 10:
        share, usual = small[errors.missed].mean(), small[objects.required].mean()
        if share > max(0.5, 1.2 * usual):
            sentences.append(
                f"Most misses are small objects ({share:.0%}, against {usual:.0%} of all objects): "
                "try a larger input."
            )
    by_class = np.where(evaluation.matches.objects[:, 0] >= 10, evaluation.by_class["AP"], np.inf)
    if len(by_class) and by_class.min() < ap / 2:
        name = evaluation.dataset.class_names[by_class.argmin()]
        sentences.append(
            f"The weakest class of 10 objects or more is {name} (AP {100 * by_class.min():.0f})."
        )
    if calibration_error > 0.15:
        sentences.append(
            f"Scores are poor probabilities (ECE {calibration_error:.2f}): "
            "choose the threshold with a sweep."
        )
    return sentences
