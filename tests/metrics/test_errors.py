import json

import numpy as np
import pytest

import detbench
from detbench.decide.budget import parse_goal
from detbench.decide.operating_point import Goal, ThresholdFitter
from detbench.metrics.lost_ap import classify, diagnose
from failures import scene
from helpers.scenes import loaded, one_image


def best_f1_threshold(evaluation):
    return ThresholdFitter(evaluation).operating_point(Goal()).score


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
    assert classify(evaluation)[0].tolist() == [5, 3, 0, 1, 2, 4, 5]
    found = diagnose(evaluation, 0.2)
    cat = (1 - 21 / 101) / 4 / 2  # each of the four that are lost; the dog is worth a third
    expected = {"class": cat + 1 / 6, "location": cat, "missed": 2 * cat, "both": 1 / 6}
    assert {k: v for k, v in found.by_cause.items() if v > 1e-9} == pytest.approx(expected)
    assert found.confusions == {(0, 1): 1}
    unsure = diagnose(evaluation, 0.75)
    assert (unsure.by_cause["class"], unsure.confusions) == (0, {})


@pytest.mark.parametrize("seed", range(8))
def test_the_causes_add_up_to_the_lost_ap_and_confusions_bear_theirs_out(seed):
    evaluation = scene(seed, 30, 1 + 3 * seed)
    found = diagnose(evaluation, best_f1_threshold(evaluation))
    assert found.lost.sum() == pytest.approx(1 - evaluation.metrics["AP"])
    assert found.lost.min() > -1e-12
    assert found.by_cause["class"] == 0 or found.confusions


def test_a_class_that_is_never_found_is_the_largest_cause():
    objects = [
        (name, [60 * at, 60 * row, 50, 50]) for row, name in enumerate("abc") for at in range(9)
    ]
    junk = [("c", [60 * at + 30, 125, 40, 40], 0.01) for at in range(9)]
    stray = [("a", [900, 900, 50, 50], 0.99)]
    dataset, found = one_image(
        objects, [*((*each, 0.9) for each in objects[:18]), *junk, *stray], "abc"
    )
    causes = diagnose(detbench.evaluate(dataset, found), 0.9).by_cause
    assert list(causes.items())[:2] == [
        ("never found", pytest.approx(1 / 3)),
        ("background", pytest.approx(0.1 / 3)),
    ]


def test_error_types_agree_with_hotcoco(test_data):
    hotcoco = pytest.importorskip("hotcoco")
    [labels] = (test_data / "coco-val-150").glob("**/instances*.json")
    results = test_data / "coco-val-150" / "detr-resnet-50.predictions.json"
    plain = json.loads(labels.read_text())
    # hotcoco lets a box be a near miss of a crowd region, which is no object to find.
    plain["annotations"] = [each for each in plain["annotations"] if not each["iscrowd"]]
    ours, _ = classify(detbench.evaluate(*loaded(plain, json.loads(results.read_text()))))
    truth = hotcoco.COCO("truth.json")
    scorer = hotcoco.COCOeval(truth, truth.loadRes(str(results)), "bbox")
    scorer.evaluate()
    theirs = scorer.tide_errors(pos_thr=0.5, bg_thr=0.1)
    names = "Cls", "Loc", "Both", "Dupe", "Bkg"
    assert np.bincount(ours)[:5].tolist() == [theirs["counts"][name] for name in names]


def test_thresholds_and_calibration():
    objects = [("a", [60 * at, 0, 50, 50]) for at in range(4)]
    boxes = [(*objects[at], score) for at, score in enumerate((0.95, 0.85, 0.55))]
    boxes += [("a", [0, 900, 50, 50], score) for score in (0.85, 0.35, 0.05)]
    fitter = ThresholdFitter(detbench.evaluate(*one_image(objects, boxes, "a")))
    goals = ("f1", "precision >= 90%", "recall>=0.5", "recall>=0.9")
    points = [fitter.operating_point(Goal(parse_goal(goal))) for goal in goals]
    assert [point.score for point in points] == [0.55, 0.95, 0.55, 0.55]
    assert [point.is_usable for point in points] == [True, True, True, False]
    assert (points[0].precision.value, points[0].recall.value) == (0.75, 0.75)
    assert fitter.boxes.calibration()[0] == pytest.approx((0.05 + 0.7 + 0.45 + 0.35) / 5)
