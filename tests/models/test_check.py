import re
from dataclasses import replace

import numpy as np
import pytest

import detbench
from detbench import Detections, boxes
from detbench.models import check
from helpers.colour_plugin import NAMES, rectangles
from helpers.scenes import COLOUR_PLUGIN


def reboxed(change):
    def find(image, batch):
        found = rectangles(image)
        return Detections(
            change(found.xyxy, np.array(image.shape[1::-1] * 2)), found.scores, found.labels
        )

    return find


def changed(scores=lambda scores, batch: scores, labels=lambda labels: labels):
    def find(image, batch):
        found = rectangles(image)
        return Detections(found.xyxy, scores(found.scores, batch), labels(found.labels))

    return find


def letterboxed(xyxy, size):
    scale = 640 / size.max()
    return xyxy * scale + (640 - size * scale) / 2


LAYOUTS = {
    "corners.*normalised": reboxed(lambda xyxy, size: xyxy / size),
    "be xywh": reboxed(lambda xyxy, size: boxes.xyxy_to_xywh(xyxy)),
    "be centres": reboxed(lambda xyxy, size: boxes.xyxy_to_cxcywh(xyxy)),
    "centres.*normalised": reboxed(lambda xyxy, size: boxes.xyxy_to_cxcywh(xyxy) / size),
    "y before x": reboxed(lambda xyxy, size: xyxy[:, [1, 0, 3, 2]]),
    "resized image .about 320": reboxed(lambda xyxy, size: xyxy / size * 320),
    "resized image .about 640": reboxed(letterboxed),
    "width and height swapped": reboxed(lambda xyxy, size: xyxy / size * size[::-1]),
}
MISTAKES = LAYOUTS | {
    "out of range": changed(labels=lambda labels: labels + 1),
    "NaN": changed(scores=lambda scores, batch: scores * np.nan),
    "batch neighbours": changed(scores=lambda scores, batch: scores / len(batch)),
    "empty scene": changed(scores=lambda scores, batch: scores / scores.max()),
    "BGR": lambda image, batch: rectangles(image[..., ::-1]),
    "off by one": changed(labels=lambda labels: np.minimum(labels + 1, 2)),
    "one detbench.Detections per image": lambda image, batch: {"boxes": []},
}


def faults_of(find, dataset):
    class Suspect(detbench.Detector):
        class_names = NAMES

        def predict(self, images):
            return [find(image, images) for image in images]

    return check.check_detector(Suspect, dataset).faults


@pytest.mark.parametrize("diagnosis", MISTAKES)
def test_each_mistake_gets_its_own_diagnosis(diagnosis, painted):
    [fault] = faults_of(MISTAKES[diagnosis], detbench.load_dataset(painted))
    assert re.search(diagnosis, fault)


@pytest.mark.parametrize("diagnosis", LAYOUTS)
def test_box_layouts_are_told_apart_without_labels(diagnosis, painted):
    dataset = detbench.load_dataset(painted)
    [fault] = faults_of(LAYOUTS[diagnosis], replace(dataset, objects=dataset.objects.take([])))
    assert re.search(diagnosis, fault)


def test_a_wrong_box_format_is_named_for_a_detector_that_misses_most_objects(painted):
    dataset = detbench.load_dataset(painted)
    unseen = replace(dataset.objects, xywh=dataset.objects.xywh / 4)
    crowded = replace(dataset, objects=dataset.objects.followed_by(unseen).followed_by(unseen))
    [fault] = faults_of(LAYOUTS["resized image .about 320"], crowded)
    assert "about 320" in fault


def test_boxes_that_ignore_the_image_suggest_no_other_format(painted):
    def find(image, batch):  # read as a centre and a size, this box covers any copy of the image
        return Detections([np.tile(image.shape[1::-1], 2) * [0.45, 0.5, 1, 1]], [0.9], [0])

    assert faults_of(find, detbench.load_dataset(painted)) == []


@pytest.mark.parametrize("name", ["plain", "colours"])
def test_sound_detectors_pass(cli, name, painted):
    outcome = cli("plugin", "check", name, "--data", painted, "--plugin", COLOUR_PLUGIN)
    assert (outcome.code, "Note" in outcome.out) == (0, False)
