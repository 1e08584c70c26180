from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import detbench
from detbench.core.dataset import Grouping, Objects, numbered_categories
from helpers import worlds
from helpers.scenes import awkward_scene, loaded


def simulated(rng, scenes, classes, frames=1):
    """Labels with classes as uneven as COCO's. A scene's frames have the same objects."""
    counts, frequency = rng.poisson(5, scenes), 1 / np.arange(1, classes + 1)
    label = rng.choice(classes, counts.sum(), p=frequency / frequency.sum())
    xywh = np.hstack([rng.uniform(0, 500, (len(label), 2)), rng.uniform(30, 90, (len(label), 2))])
    image = np.arange(scenes).repeat(counts)[:, None] * frames + np.arange(frames)
    names, scene = tuple(map(str, range(classes))), np.arange(scenes).repeat(frames)
    dataset = detbench.Dataset(
        name="simulated",
        image_ids=range(len(scene)),
        files=[],
        image_root=Path(),
        sizes=np.zeros((len(scene), 2), int),
        class_names=names,
        categories=numbered_categories(names),
        objects=Objects.plain(image.ravel(), label.repeat(frames), xywh.repeat(frames, 0)),
        fields={"video_id": scene.tolist()},
        grouping=Grouping.independent(scenes) if frames == 1 else None,
    )
    return dataset, scene


def two_detectors(rng, dataset, scene):
    """Evaluations of a better and a worse detector. Each finds some scenes harder than others."""
    objects, hardness = dataset.objects, rng.uniform(0.5, 2, scene.max() + 1)
    for looseness in (0.04, 0.05):
        of_scene = looseness * hardness * rng.lognormal(0, 0.3, len(hardness))
        spread = of_scene[scene[objects.image], None] * np.tile(objects.xywh[:, 2:], 2)
        error = rng.normal(0, 1, (2 * len(objects), 4))
        error[1::2] *= 6  # each object also draws a poor box
        found = detbench.Predictions(
            image=objects.image.repeat(2),
            label=objects.label.repeat(2),
            xywh=np.abs(objects.xywh.repeat(2, 0) + error * spread.repeat(2, 0)),
            scores=rng.normal(0, 1, len(error)) - np.abs(error).mean(1),
            dataset=dataset,
        )
        yield detbench.evaluate(dataset, found)


def coverage(rng, draw, population, trials):
    """How often the paired interval, on a set from `draw`, holds the population's difference."""
    better, worse = two_detectors(rng, *population)
    truth, covered = better.metrics["AP"] - worse.metrics["AP"], []
    for _ in range(trials):
        better, worse = (found.resampled(resamples=256) for found in two_detectors(rng, *draw()))
        interval = (better - worse).interval()
        covered.append(interval.low <= truth <= interval.high)
    return np.mean(covered)


@pytest.mark.parametrize(
    ("scenes", "classes", "frames"), [(200, 3, 1), (200, 80, 1), (12, 3, 20), (50, 3, 6)]
)
def test_the_paired_interval_covers_the_truth(scenes, classes, frames):
    rng = np.random.default_rng([scenes, classes])
    population = simulated(rng, 40_000, classes)
    draw = lambda: simulated(rng, scenes, classes, frames)  # noqa: E731
    assert 0.92 <= coverage(rng, draw, population, 800) <= 0.98


@pytest.mark.parametrize("kind", ["ordered frames", "shuffled near-duplicates"])
def test_it_does_so_when_the_groups_must_be_found_from_the_images(kind):
    rng, pool, each = np.random.default_rng(len(kind)), 150, 8
    if kind == "ordered frames":
        shots = [shot for scene in range(pool) for shot in worlds.video(rng, each, scene)]
    else:
        originals = worlds.stills(rng, pool) * each
        shots = worlds.shuffled(rng, [worlds.augmented(rng, shot) for shot in originals])
    dataset, scene = worlds.save(shots, "pool.json"), np.array([shot.scene for shot in shots])

    def draw():
        images = np.flatnonzero(np.isin(scene, rng.choice(pool, 20, replace=False)))
        return dataset.select(images), scene[images]

    assert 0.92 <= coverage(rng, draw, simulated(rng, 40_000, 3), 400) <= 0.98


def test_copies_of_scenes_say_no_more_than_the_scenes_do():
    rng = np.random.default_rng(0)
    scenes = worlds.stills(rng, 16)
    order = rng.permutation(16 * 25) % 16
    few = worlds.save(scenes, "few.json")
    many = worlds.save([worlds.draw(rng, *scenes[index]) for index in order], "many.json")
    found = next(two_detectors(rng, few, np.arange(16))).predictions
    rows = [np.flatnonzero(found.image == index) for index in order]
    image = np.arange(len(order), dtype=np.int32).repeat([len(of_scene) for of_scene in rows])
    repeated = replace(found.take(np.concatenate(rows)), image=image, dataset=many)
    widths = [
        np.ptp(detbench.evaluate(dataset, boxes, group=group).intervals["AP"])
        for dataset, boxes, group in [
            (few, found, None),
            (many, repeated, None),
            (many, repeated, "none"),
        ]
    ]
    assert widths[1] == pytest.approx(widths[0], rel=0.15)
    assert widths[2] < widths[0] / 4


@pytest.mark.parametrize("metric", ["AP", "AP50", "AP75", "APs", "APm", "APl"])
def test_resampling_with_equal_weights_gives_ap_itself(metric, monkeypatch):
    class Equal:
        def standard_exponential(self, shape, dtype):
            return np.ones(shape, dtype)

    evaluation = detbench.evaluate(*loaded(*awkward_scene(3)), group="none")
    monkeypatch.setattr(np.random, "default_rng", lambda seed: Equal())
    resampled = evaluation.resampled(metric)
    scored = resampled.groups > 0
    assert scored.tolist() == (~np.isnan(resampled.ap)).tolist()
    # Resamples take the whole area under the curve; AP samples it at 101 points.
    np.testing.assert_allclose(resampled.draws[scored, 0], resampled.ap[scored], atol=0.01)
