import json
from pathlib import Path

import numpy as np
import pytest

import detbench
from detbench.analysis import bootstrap, latency
from detbench.analysis.error_types import NOTHING, confusions, find_errors
from detbench.analysis.thresholds import Outcomes, parse_goal
from detbench.core.dataset import Objects, numbered_categories
from helpers.scenes import awkward_scene, loaded, one_photo


def two_detectors(rng, photos, classes):
    """Evaluations of a better and a worse detector, with classes as uneven as COCO's."""
    image = np.arange(photos, dtype=np.int32).repeat(rng.poisson(5, photos))
    frequency = 1 / np.arange(1, classes + 1)
    label = rng.choice(classes, len(image), p=frequency / frequency.sum()).astype(np.int32)
    xywh = np.hstack([rng.uniform(0, 500, (len(image), 2)), rng.uniform(30, 90, (len(image), 2))])
    names = tuple(map(str, range(classes)))
    dataset = detbench.Dataset(
        name="simulated",
        image_ids=range(photos),
        files=[],
        image_root=Path(),
        sizes=np.zeros((photos, 2), int),
        class_names=names,
        categories=numbered_categories(names),
        objects=Objects.plain(image, label, xywh),
    )
    hardness = rng.uniform(0.5, 2, photos)[image].repeat(2)
    for looseness in (2.5, 3.0):
        error = rng.normal(0, 1, (2 * len(image), 4)) * (looseness * hardness)[:, None]
        error[1::2] *= 6  # each object also draws a poor box
        scores = rng.normal(0, 1, len(error)) - np.abs(error).mean(1) / 4
        found = detbench.Predictions(
            image=image.repeat(2),
            label=label.repeat(2),
            xywh=np.abs(xywh.repeat(2, 0) + error),
            scores=scores,
            dataset=dataset,
        )
        yield detbench.evaluate(dataset, found)


@pytest.mark.parametrize("classes", [3, 80])
def test_the_paired_interval_covers_the_truth_at_200_photos(classes):
    rng = np.random.default_rng(classes)
    better, worse = two_detectors(rng, 40_000, classes)
    truth, covered = better.metrics["AP"] - worse.metrics["AP"], []
    for _ in range(1000):
        better, worse = (
            bootstrap.resample(e, resamples=256) for e in two_detectors(rng, 200, classes)
        )
        interval = (better - worse).interval()
        covered.append(interval.low <= truth <= interval.high)
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize("size", range(4))
def test_resampling_with_equal_weights_gives_ap_itself(size, monkeypatch):
    class Equal:
        def standard_exponential(self, shape, dtype):
            return np.ones(shape, dtype)

    evaluation = detbench.evaluate(*loaded(*awkward_scene(3)))
    monkeypatch.setattr(np.random, "default_rng", lambda seed: Equal())
    resampled = bootstrap.resample(evaluation, size)
    scored = resampled.photos > 0
    assert scored.tolist() == (~np.isnan(resampled.ap)).tolist()
    # Resamples take the whole area under the curve; AP samples it at 101 points.
    np.testing.assert_allclose(resampled.draws[scored, 0], resampled.ap[scored], atol=0.01)


def test_a_repeat_is_rarely_called_slower_even_with_no_allowance():
    rng = np.random.default_rng(0)

    def run():
        return [50 * rng.lognormal(0, 0.05) * rng.lognormal(0, 0.1, 30) for _ in range(3)]

    assert np.mean([latency.median_change(run(), run()).low > 0 for _ in range(600)]) < 0.05
    assert latency.median_change(run(), [2 * each for each in run()]).low > 0.5
    assert np.isnan(latency.median_change(run()[:2], run()).low)


def test_percentiles_need_enough_calls():
    def known(count, percent):
        return (~np.isnan(latency.percentile([np.arange(1.0, count + 1)], percent))).sum()

    assert [known(9, 50), known(10, 50), known(19, 95), known(20, 95), known(100, 95)] == [
        0,
        3,
        0,
        1,
        3,
    ]
    assert latency.percentile([np.arange(1.0, 11)], 50) == (5.5, 2, 9)
    assert latency.drifts(np.linspace(10, 20, 60))
    assert not latency.drifts(np.random.default_rng(0).uniform(10, 20, 60))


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
    evaluation = detbench.evaluate(*one_photo(objects, predictions))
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
