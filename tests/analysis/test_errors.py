import json

import numpy as np
import pytest

import detbench
from detbench.analysis.error_types import NOTHING, confusions, find_errors
from detbench.analysis.thresholds import Outcomes, parse_goal
from helpers.scenes import loaded, one_image


def test_one_error_of_each_type():
    def at(x, shift=0):
        return [200 * x + shift, 0, 100, 100]

    objects = [("cat", at(x)) for x in range(5)] + [("dog", at(5))]
    predictions = [
        ("cat", at(0), 0.9),
        ("cat", at(0, 5), 0.8),
        ("dog", at(1), 0.7),
        ("cat", at(2, 60), 0.6),
        ("dog", at(3, 60), 0.5),
        ("cat", at(9), 0.4),
        ("dog", at(5), 0.3),
    ]
    evaluation = detbench.evaluate(*one_image(objects, predictions))
    errors = find_errors(evaluation)
    assert errors.counts == {
        "class": 1,
        "location": 1,
        "both": 1,
        "duplicate": 1,
        "background": 1,
        "missed": 2,
    }
    assert errors.gain["both"] == pytest.approx((1 / 2 - 1 / 3) / 2)
    assert errors.gain["missed"] == pytest.approx((34 - 21) / 101 / 2)
    assert confusions(evaluation, errors, 0.65) == {
        (0, 0): 1,
        (0, 1): 1,
        (0, NOTHING): 3,
        (1, NOTHING): 1,
        (NOTHING, 0): 1,
    }


def test_error_types_agree_with_hotcoco(test_data):
    hotcoco = pytest.importorskip("hotcoco")
    [labels] = (test_data / "coco-val-150").glob("**/instances*.json")
    results = test_data / "coco-val-150" / "detr-resnet-50.predictions.json"
    plain = json.loads(labels.read_text())
    # hotcoco lets a box be a near miss of a crowd region, which is no object to find.
    plain["annotations"] = [each for each in plain["annotations"] if not each["iscrowd"]]
    ours = find_errors(detbench.evaluate(*loaded(plain, json.loads(results.read_text()))))
    truth = hotcoco.COCO("truth.json")
    scorer = hotcoco.COCOeval(truth, truth.loadRes(str(results)), "bbox")
    scorer.evaluate()
    theirs = scorer.tide_errors(pos_thr=0.5, bg_thr=0.1)
    for name, short in zip(ours.gain, ("Cls", "Loc", "Both", "Dupe", "Bkg", "Miss"), strict=True):
        assert (ours.counts[name], ours.gain[name]) == pytest.approx(
            (theirs["counts"][short], theirs["delta_ap"][short]), abs=1e-6
        )


def test_thresholds_and_calibration():
    outcomes = Outcomes(
        np.array([0.95, 0.85, 0.85, 0.55, 0.35, 0.05]), np.array([1, 1, 0, 1, 0, 0], bool), 4
    )
    goals = ("f1", "precision >= 90%", "recall>=0.5", "recall>=0.9")
    chosen = [outcomes.threshold(parse_goal(goal)) for goal in goals]
    assert chosen == pytest.approx([0.55, 0.95, 0.55, np.nan], nan_ok=True)
    assert outcomes.at(0.55) == (0.75, 0.75)
    assert outcomes.calibration()[0] == pytest.approx((0.05 + 0.7 + 0.45 + 0.35) / 5)
