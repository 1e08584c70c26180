"""Only strong evidence refuses predictions, and a row without boxes says why it may have none."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import detbench
from detbench.core.dataset import Predictions
from detbench.metrics.misreading import detector_readings, require_right_reading
from detbench.runs.scoring import measured_predictions
from detbench.runs.store.chunks import BoxChunk
from helpers.colour_plugin import NAMES
from helpers.scenes import paint_dataset


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return detbench.load_dataset(paint_dataset(tmp_path_factory.mktemp("many"), 150))


def judge(dataset, recalls):
    """Judge a detector that finds these shares of each class, with labels that are one too low."""
    rng = np.random.default_rng(0)
    objects = dataset.objects
    is_hit = rng.random(len(objects)) < np.take(recalls, objects.label)
    found = Predictions(
        image=objects.image,
        label=objects.label,
        xywh=objects.xywh + np.outer(~is_hit, [500, 0, 0, 0]),
        scores=is_hit * 0.5 + 0.1,
        dataset=dataset,
    )
    others = partial(detector_readings, found, ["background", *NAMES])
    as_given = found.renumbered(labels=np.array([-1, 0, 1]))
    require_right_reading(replace(as_given, other_interpretations=others))


@pytest.mark.parametrize("recalls", [(0.07, 0.07, 0.07), (0, 0.21, 0), (0, 0.9, 0)])
def test_a_small_gain_or_one_confused_class_refuses_nothing(dataset, recalls):
    judge(dataset, recalls)


@pytest.mark.parametrize("recall", [0.2, 0.9])
def test_a_shift_that_clearly_helps_every_class_is_refused(dataset, recall):
    with pytest.raises(detbench.DetbenchError, match="off by one, too low"):
        judge(dataset, [recall] * 3)


@pytest.mark.parametrize(
    ("precision", "labels", "note"),
    [
        ("int8", [], "no boxes on any image. The likely cause is an int8 graph"),
        ("fp32", [], "no boxes on any image. The likely cause is that every score"),
        ("int8", [3], "no boxes of the dataset's classes"),
        ("int8", [0], None),
    ],
)
def test_a_row_without_boxes_names_the_likely_cause(dataset, precision, labels, note):
    chunk = BoxChunk(
        images=[0],
        counts=[len(labels)],
        is_float32=True,
        xyxy=np.float32([[0, 0, 5, 5]] * len(labels)).tobytes(),
        scores=np.ones(len(labels), np.float32).tobytes(),
        labels=np.int32(labels).tobytes(),
    )
    row = SimpleNamespace(
        run=SimpleNamespace(dataset=dataset),
        plan=SimpleNamespace(setting=detbench.Setting(detector="mine", precision=precision)),
        measurement=SimpleNamespace(boxes=lambda: [chunk]),
        description=lambda: SimpleNamespace(class_names=[*NAMES, "kite"]),
    )
    notes = measured_predictions(row).notes
    assert [note in text for text in notes] == [True] if note else not notes
