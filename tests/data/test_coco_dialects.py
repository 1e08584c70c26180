"""COCO files are read as the tools that wrote them meant them."""

import pytest

import detbench
from helpers.label_writers import put_json

SMALL = [0, 0, 10, 10]
LARGE = [20, 20, 100, 100]
MASK = {"counts": [0, 40000], "size": [200, 200]}


def load_labels(annotations, images=({},)):
    """Write and load a COCO file of one class. `images` gives each image's extra keys."""
    content = {
        "images": [{"id": n, "width": 200, "height": 200, **more} for n, more in enumerate(images)],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 0, "category_id": 1, **row} for row in annotations],
    }
    put_json("labels.json", content)
    return detbench.load_dataset("labels.json")


def detections(*rows):
    """Return COCO results for rows of (image id, xywh box, score)."""
    return [{"image_id": n, "category_id": 1, "bbox": box, "score": s} for n, box, s in rows]


@pytest.mark.parametrize(
    ("given", "taken"),
    [([1, 1], [100, 10000]), ([0.01, 0.3], [100, 10000]), ([60, 7000], [60, 7000])],
)
def test_constant_or_fractional_areas_are_replaced_by_box_areas(given, taken):
    rows = [{"bbox": box, "area": area} for box, area in zip([SMALL, LARGE], given, strict=True)]
    assert load_labels(rows).objects.area.tolist() == taken


def test_masks_are_crowds_only_where_that_is_meant():
    mask = {"bbox": LARGE, "iscrowd": 1, "segmentation": MASK}
    box = {"bbox": SMALL}
    from_cvat = mask | {"attributes": {"occluded": False}}
    crowds = [
        load_labels(rows).objects.crowd[0] for rows in ([mask], [from_cvat, box], [mask, box])
    ]
    assert crowds == [False, False, True]


def test_only_the_voc_protocols_use_the_difficult_key():
    dataset = load_labels([{"bbox": SMALL}, {"bbox": LARGE, "difficult": 1}])
    scores = [
        detbench.evaluate(dataset, detections((0, SMALL, 1)), protocol=protocol).metrics["AP50"]
        for protocol in ("coco", "voc12")
    ]
    assert scores == pytest.approx([51 / 101, 1])


def test_lvis_counts_a_false_alarm_only_where_its_class_was_checked():
    images = [
        {"neg_category_ids": [], "not_exhaustive_category_ids": [1]},
        {"neg_category_ids": []},
        {"neg_category_ids": [1]},
    ]
    load_labels([{"bbox": SMALL}], images)
    put_json(
        "found.json", detections((0, SMALL, 0.1), *((image, LARGE, 0.9) for image in range(3)))
    )
    [row] = detbench.run(detector="predictions=found.json", data="labels.json", out="run").rows
    reopened = detbench.open_run("run").rows[0].evaluate()
    assert [row.accuracy.ap.value, reopened.metrics["AP"]] == pytest.approx([0.5, 0.5])
