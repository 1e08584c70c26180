from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import detbench
import grids
from detbench.core.dataset import Grouping, Slicing
from detbench.data.slicing import sliced
from detbench.metrics import slice_scores as slices
from detbench.metrics.evaluation import evaluate
from detbench.metrics.slice_scores import surplus_by_image
from failures import any_named, scene


@pytest.mark.parametrize(("classes", "frames"), [(3, 1), (80, 1), (3, 5)])
def test_with_none_planted_few_are_named(classes, frames):
    named = [any_named(scene(seed, 300, classes, frames)) for seed in range(300)]
    assert np.mean(named) <= 0.07


@pytest.mark.parametrize("seed", range(3))
def test_a_planted_slice_is_named_alone_with_about_its_gap(seed):
    found = scene(seed, 1000, 3, looser=1.5)
    scores = slices.score_slices(found)
    assert [score.value for score in scores if score.is_weak] == ["0"]
    others = np.mean([score.ap.value for score in scores[1:]])
    assert scores[0].gap.value == pytest.approx(scores[0].ap.value - others, abs=0.04)
    images = np.flatnonzero(found.dataset.slices["camera"].codes == 0)
    assert (
        scores[0].ap.value
        == evaluate(found.dataset.select(images), found.predictions).metrics["AP"]
    )


def test_a_slice_is_not_weak_for_holding_a_hard_class():
    rng = np.random.default_rng(0)
    dataset = grids.labels(rng, 1000, 2)
    is_night = np.arange(1000) < 200
    label = rng.random(len(dataset.objects)) < np.where(is_night, 0.9, 0.1)[dataset.objects.image]
    objects = replace(dataset.objects, label=label.astype(np.int32))
    dataset = replace(
        dataset, objects=objects, slices={"night": Slicing(("no", "yes"), is_night * 1)}
    )
    xywh = objects.xywh + rng.normal(0, 1, objects.xywh.shape) * np.where(label, 8, 1)[:, None]
    found = detbench.Predictions(
        image=objects.image,
        label=objects.label,
        xywh=xywh,
        scores=rng.random(len(xywh)),
        dataset=dataset,
    )
    _, night = slices.score_slices(evaluate(dataset, found))
    assert not night.is_weak
    assert night.gap.low < 0 < night.gap.high


def test_surpluses_add_up_to_nothing_and_one_video_is_never_named():
    found = scene(0, 400, 3, looser=2)
    assert surplus_by_image(found).sum() == pytest.approx(0, abs=1e-6)
    dataset = replace(
        found.dataset, grouping=Grouping(found.dataset.slices["camera"].codes, ("video",))
    )
    scores = slices.score_slices(evaluate(dataset, replace(found.predictions, dataset=dataset)))
    assert not any(score.is_weak or score.ap.has_bounds for score in scores)


CLEAN = "filename,shift,speed\n" + "".join(
    f"0-{n}.png,{'night' if n % 4 else 'day'},{n / 8}\n" for n in range(40)
)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeffShots\n\n" + CLEAN.replace(",", ";").replace(".", ",").replace(",png", ".png"),
        CLEAN.replace(".png", "").replace("filename", "Image Name").replace("\n", "\r\n"),
        CLEAN.replace("night,0.25", " Night ,0.25") + "other.png,dusk,n/a\n",
        CLEAN.replace("night,0.25", "ｎｉｇｈｔ,０.２５"),
    ],
)
def test_metadata_as_people_save_it(painted, text):
    Path("shots.csv").write_bytes(text.encode())
    shift, speed = sliced(detbench.load_dataset(painted), [], "shots.csv").slices.values()
    assert (shift.values, shift.codes.tolist()) == (("day", "night"), [0, 1, 1, 1] * 10)
    assert (speed.values[0], np.bincount(speed.codes).tolist()) == ("0 to 0.875", [8] * 5)


@pytest.mark.parametrize(
    ("text", "by", "words"),
    [
        (CLEAN, "shfit", "Did you mean 'shift'"),
        (CLEAN.replace("0-", "x"), "shift", "names none of the images"),
        (CLEAN + "0-0.png,night,0\n", "shift", "line 42: 0-0.png has shift night, but also day"),
        (CLEAN.replace(",0.25", ",about 0.25"), "speed", "line 4: speed is 'about 0.25', not a"),
        ("a,b\n1,2\n", "b", "no line has a column such as filename"),
    ],
)
def test_bad_metadata_is_refused_before_any_work(run_cli, text, by, words):
    Path("shots.csv").write_text(text)
    outcome = run_cli("--detector", "colours", "--by", by, "--metadata", "shots.csv")
    assert (outcome.code, words in outcome.text, Path("run").exists()) == (2, True, False)
