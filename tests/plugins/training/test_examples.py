import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import detbench
from detbench_plugins.portable.proposals import selective_search
from detbench_plugins.pytorch.examples import Examples, check_box_sizes

BOXES = [(8, 10, 50, 44), (70, 20, 110, 70), (20, 56, 60, 84)]  # red, green and blue


def picture(zoom):
    pixels = np.zeros((90 * zoom[1], 120 * zoom[0], 3), np.uint8)
    for channel, (left, top, right, bottom) in enumerate(np.multiply(BOXES, zoom * 2)):
        pixels[top:bottom, left:right, channel] = 255
    return pixels


@pytest.fixture
def dataset():
    images, objects = [], []
    for number, zoom in enumerate([(1, 1), (4, 4), (1, 2), (3, 2)]):
        Image.fromarray(picture(zoom)).save(f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
        xywh = detbench.boxes.xyxy_to_xywh(np.multiply(BOXES, zoom * 2)).tolist()
        objects += [{"image_id": number, "category_id": n, "bbox": b} for n, b in enumerate(xywh)]
    classes = [{"id": number, "name": name} for number, name in enumerate("rgb")]
    labels = {"images": images, "annotations": objects, "categories": classes}
    Path("labels.json").write_text(json.dumps(labels))
    return detbench.load_dataset("labels.json")


@pytest.mark.parametrize("size", [None, 200])
@pytest.mark.parametrize("spent", [0, 1])
def test_boxes_follow_their_images(dataset, size, spent):
    job = SimpleNamespace(train=dataset, seed=0, batch=4, start=SimpleNamespace(size=size))
    examples = [e for step in range(15) for e in Examples(job).batch(step, spent)]
    for image, xyxy, labels in examples:
        painted, covered = image > 200, np.zeros(image.shape, bool)
        for (left, top, right, bottom), label in zip(xyxy.round().int(), labels, strict=True):
            assert painted[top + 2 : bottom - 2, left + 2 : right - 2, label].all()
            covered[max(0, top - 1) : bottom + 1, max(0, left - 1) : right + 1, label] = True
        assert spent == 0 or covered[painted].all()  # a mosaic drops slivers
    assert (max(len(example.labels) for example in examples) > 3) == (spent == 0)
    assert len({tuple(example.xyxy.flatten().tolist()) for example in examples}) == len(examples)


def test_boxes_that_vanish_are_counted_and_a_size_that_keeps_them_is_named(dataset):
    def job(size):
        start = SimpleNamespace(size=size)
        return SimpleNamespace(train=dataset, seed=0, batch=4, start=start, report=report)

    def report(share, message):
        said.append(message)

    said = []
    check_box_sizes(job(None))
    assert not said
    check_box_sizes(job(10))  # too small for the boxes that are under a fifth of their image's side
    assert said[0].startswith("2 of the 12 training boxes are under 2 px at --size 10")
    dataset.objects.xywh[:, 2:] /= 20
    with pytest.raises(detbench.DetbenchError, match=r"12 of the 12 .* --size 352, which keeps 12"):
        check_box_sizes(job(32))
    assert not any(len(example.labels) for example in Examples(job(32)).batch(0, 1))
    check_box_sizes(job(352))
    assert len(said) == 1


def test_selective_search_proposes_each_plain_object():
    proposals = selective_search(picture((4, 4)), 50)
    overlaps = detbench.boxes.iou(4.0 * np.array(BOXES)[:, None], proposals)
    assert proposals.shape == (50, 4)
    assert overlaps.max(1).min() > 0.8
    assert selective_search(np.zeros((1, 1, 3), np.uint8), 5).shape == (5, 4)
