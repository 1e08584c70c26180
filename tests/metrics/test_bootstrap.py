from pathlib import Path

import numpy as np
import pytest

import detbench
from detbench.core.dataset import Objects, numbered_categories
from helpers.scenes import awkward_scene, loaded


def two_detectors(rng, images, classes):
    """Evaluations of a better and a worse detector, with classes as uneven as COCO's."""
    image = np.arange(images, dtype=np.int32).repeat(rng.poisson(5, images))
    frequency = 1 / np.arange(1, classes + 1)
    label = rng.choice(classes, len(image), p=frequency / frequency.sum()).astype(np.int32)
    xywh = np.hstack([rng.uniform(0, 500, (len(image), 2)), rng.uniform(30, 90, (len(image), 2))])
    names = tuple(map(str, range(classes)))
    dataset = detbench.Dataset(
        name="simulated",
        image_ids=range(images),
        files=[],
        image_root=Path(),
        sizes=np.zeros((images, 2), int),
        class_names=names,
        categories=numbered_categories(names),
        objects=Objects.plain(image, label, xywh),
    )
    hardness = rng.uniform(0.5, 2, images)[image].repeat(2)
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
def test_the_paired_interval_covers_the_truth_at_200_images(classes):
    rng = np.random.default_rng(classes)
    better, worse = two_detectors(rng, 40_000, classes)
    truth, covered = better.metrics["AP"] - worse.metrics["AP"], []
    for _ in range(1000):
        better, worse = (e.resampled(resamples=256) for e in two_detectors(rng, 200, classes))
        interval = (better - worse).interval()
        covered.append(interval.low <= truth <= interval.high)
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize("metric", ["AP", "AP50", "AP75", "APs", "APm", "APl"])
def test_resampling_with_equal_weights_gives_ap_itself(metric, monkeypatch):
    class Equal:
        def standard_exponential(self, shape, dtype):
            return np.ones(shape, dtype)

    evaluation = detbench.evaluate(*loaded(*awkward_scene(3)))
    monkeypatch.setattr(np.random, "default_rng", lambda seed: Equal())
    resampled = evaluation.resampled(metric)
    scored = resampled.images > 0
    assert scored.tolist() == (~np.isnan(resampled.ap)).tolist()
    # Resamples take the whole area under the curve; AP samples it at 101 points.
    np.testing.assert_allclose(resampled.draws[scored, 0], resampled.ap[scored], atol=0.01)
