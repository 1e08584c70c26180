"""The paired bootstrap and error analysis beside hotcoco's.

    python benchmarks/analysis.py [FOLDER]

The folder holds gt.json and predictions.json. Without one, it makes 5,000 images.
"""

import sys
from pathlib import Path

import hotcoco

import detbench
from common import median_seconds, scratch, show, synthetic_pair
from detbench.decide.operating_point import Goal, ThresholdFitter
from detbench.metrics.bootstrap import RESAMPLES
from detbench.metrics.lost_ap import diagnose

PEER_RESAMPLES = 20


def measure(folder):
    dataset = detbench.load_dataset(folder / "gt.json")
    predictions = detbench.load_predictions(folder / "predictions.json", dataset)
    truth = hotcoco.COCO(str(folder / "gt.json"))
    ours = [detbench.evaluate(dataset, predictions) for _ in range(2)]
    theirs = [
        hotcoco.COCOeval(truth, truth.loadRes(str(folder / "predictions.json")), "bbox")
        for _ in ours
    ]
    for each in theirs:
        each.evaluate()

    def errors():
        vars(ours[0]).pop("partners", None)  # nothing is kept from the last round
        return diagnose(ours[0], ThresholdFitter(ours[0]).operating_point(Goal()).score)

    seconds = median_seconds(
        {
            "bootstrap": lambda: (ours[0].resampled() - ours[1].resampled()).interval(),
            "their bootstrap": lambda: hotcoco.compare(*theirs, n_bootstrap=PEER_RESAMPLES, seed=0),
            "their comparison alone": lambda: hotcoco.compare(*theirs, n_bootstrap=0),
            "errors": errors,
            "their errors": lambda: theirs[0].tide_errors(pos_thr=0.5, bg_thr=0.1),
        },
        rounds=3,
    )
    peer_resample = (
        seconds["their bootstrap"] - seconds["their comparison alone"]
    ) / PEER_RESAMPLES
    pairs = {
        "one paired resample": (seconds["bootstrap"] / RESAMPLES, peer_resample),
        "AP lost, by cause": (seconds["errors"], seconds["their errors"]),
    }
    show(
        [
            {"work": n, "detbench_ms": 1e3 * a, "hotcoco_ms": 1e3 * b, "ratio": b / a}
            for n, (a, b) in pairs.items()
        ]
    )


if __name__ == "__main__":
    with scratch() as made:
        measure(Path(sys.argv[1]) if sys.argv[1:] else synthetic_pair(Path(made), 5000, 80, 8, 100))
