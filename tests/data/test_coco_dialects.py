import pytest

import detbench
from helpers.label_writers import put_json

SMALL, LARGE = [0, 0, 10, 10], [20, 20, 100, 100]
MASK = {"counts": [0, 40000], "size": [200, 200]}


def labels(annotations, images=({},)):
    content = {
        "images": [{"id": n, "width": 200, "height": 200, **more} for n, more in enumerate(images)],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 0, "category_id": 1, **row} for row in annotations],
    }
    put_json("labels.json", content)
    return detbench.load_dataset("labels.json")


def found(*rows):
    return [{"image_id": n, "category_id": 1, "bbox": box, "score": s} for n, box, s in rows]


@pytest.mark.parametrize(
    ("given", "taken"),
    [([1, 1], [100, 10000]), ([0.01, 0.3], [100, 10000]), ([60, 7000], [60, 7000])],
)
def test_an_area_that_is_none_gives_way_to_the_boxes(given, taken):
    rows = [{"bbox": box, "area": area} for box, area in zip([SMALL, LARGE], given, strict=True)]
    assert labels(rows).objects.area.tolist() == taken


def test_masks_are_crowds_only_where_that_is_meant():
    mask, box = {"bbox": LARGE, "iscrowd": 1, "segmentation": MASK}, {"bbox": SMALL}
    from_cvat = mask | {"attributes": {"occluded": False}}
    crowds = [labels(rows).objects.crowd[0] for rows in ([mask], [from_cvat, box], [mask, box])]
    assert crowds == [False, False, True]


def test_only_vocs_protocols_heed_the_difficult_key():
    dataset = labels([{"bbox": SMALL}, {"bbox": LARGE, "difficult": 1}])
    scores = [
        detbench.evaluate(dataset, found((0, SMALL, 1)), protocol=protocol).metrics["AP50"]
        for protocol in ("coco", "voc12")
    ]
    assert scores == pytest.approx([51 / 101, 1])


def test_lvis_counts_a_false_alarm_only_where_its_class_was_checked():
    images = [
        {"neg_category_ids": [], "not_exhaustive_category_ids": [1]},
        {"neg_category_ids": []},
        {"neg_category_ids": [1]},
    ]
    labels([{"bbox": SMALL}], images)
    put_json("found.json", found((0, SMALL, 0.1), *((image, LARGE, 0.9) for image in range(3))))
    [row] = detbench.run(detector="predictions=found.json", data="labels.json", out="run").rows
    reopened = detbench.open_run("run").rows[0].evaluate()
    assert [row.accuracy.ap.value, reopened.metrics["AP"]] == pytest.approx([0.5, 0.5])
