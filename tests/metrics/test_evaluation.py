import contextlib
import copy
import io
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detbench
from detbench.core.sorting import best_first
from detbench.metrics.cross_check import cross_check_sample
from helpers.scenes import awkward_scene, loaded, one_image


def pycocotools(truth, results, kind="bbox", **settings):
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = copy.deepcopy(truth)
        coco.createIndex()
        scorer = COCOeval(coco, coco.loadRes(copy.deepcopy(results)), kind)
        vars(scorer.params).update(settings)
        scorer.evaluate()
        scorer.accumulate()
    return scorer.eval["precision"][..., -1], scorer.eval["recall"]


def assert_same_arrays(ours, theirs, order=slice(None)):
    precision, recall = (np.nan_to_num(each, nan=-1) for each in (ours.precision, ours.recall))
    np.testing.assert_allclose(precision[:, :, order], theirs[0], rtol=0, atol=1e-12)
    np.testing.assert_allclose(recall[:, order], theirs[1], rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(60))
def test_precision_and_recall_equal_pycocotools(seed):
    truth, results = awkward_scene(seed)
    cap, thresholds = (100, 12, 300)[seed % 3], [None, [0.1, 0.5, 1.0]][seed % 5 == 0]
    ours = detbench.evaluate(*loaded(truth, results), max_detections=cap, iou_thresholds=thresholds)
    settings = {"maxDets": [1, 10, cap]} | ({"iouThrs": thresholds} if thresholds else {})
    assert_same_arrays(ours, pycocotools(truth, results, **settings))
    assert detbench.cross_check(ours).agrees


def test_the_cross_check_notices_a_wrong_curve():
    ours = detbench.evaluate(*loaded(*awkward_scene(1)))
    wrong = replace(ours, curves=ours.curves._replace(precision=ours.curves.precision * (1 - 1e-6)))
    assert not detbench.cross_check(wrong).agrees


def test_mask_ap_equals_pycocotools_on_real_outlines(test_data):
    [file] = (test_data / "coco-val-150").glob("**/instances*.json")
    truth, rng, results = json.loads(file.read_text()), np.random.default_rng(0), []
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(file)
    for annotation in truth["annotations"]:
        moved = np.roll(rle.decode(coco.annToRLE(annotation)), rng.integers(-4, 5, 2), (0, 1))
        code = rle.encode(np.asfortranarray(moved))
        ids = {key: annotation[key] for key in ("image_id", "category_id")}
        mask = {"size": code["size"], "counts": code["counts"].decode()}
        results.append({**ids, "segmentation": mask, "score": round(rng.random(), 2)})
    ours = detbench.evaluate(*loaded(truth, results), masks=True)
    assert 0.2 < ours.metrics["AP"] < 0.9
    order = np.argsort([category["id"] for category in truth["categories"]])
    assert_same_arrays(ours, pycocotools(truth, results, "segm"), order)


def devkit_ap(objects, results, eleven_points):
    """One class, as the VOC paper and devkit describe it."""
    wanted, taken, outcomes = sum(not each["difficult"] for each in objects), set(), []
    for result in sorted(results, key=lambda each: (-each["score"], each["image_id"])):
        own = [each for each in objects if each["image_id"] == result["image_id"]]
        wider = [
            detbench.boxes.xywh_to_xyxy(np.add(e["bbox"], [0, 0, 1, 1])) for e in (result, *own)
        ]
        overlaps = [detbench.boxes.iou(wider[0], box) for box in wider[1:]]
        best = own[np.argmax(overlaps)] if own and max(overlaps) >= 0.5 else None
        if best is None or not best["difficult"]:
            outcomes.append(best is not None and best["id"] not in taken)
            taken.add(best and best["id"])
    right = np.cumsum(outcomes)
    precision, recall = right / np.arange(1, len(right) + 1), right / wanted
    if eleven_points:
        return np.mean([precision[recall >= at].max(initial=0) for at in np.linspace(0, 1, 11)])
    return sum(precision[at:].max() for at in np.flatnonzero(outcomes)) / wanted


@pytest.mark.parametrize("protocol", ["voc07", "voc12"])
@pytest.mark.parametrize("seed", range(15))
def test_voc_equals_a_plain_reference(seed, protocol):
    truth, results = awkward_scene(seed)
    for annotation in truth["annotations"]:
        annotation["difficult"] = bool(annotation.pop("iscrowd"))
    ours = detbench.evaluate(*loaded(truth, results), protocol=protocol).by_class["AP50"]
    for label, ap in enumerate(ours):
        objects, own = (
            [e for e in rows if e["category_id"] == label + 1]
            for rows in (truth["annotations"], results)
        )
        if all(each["difficult"] for each in objects):
            assert np.isnan(ap)
        else:
            assert ap == pytest.approx(devkit_ap(objects, own, protocol == "voc07"), abs=1e-12)


def test_the_textbook_ranking():
    places = [[100 * at, 0, 50, 50] for at in range(5)]
    ranked = [("cat", places[at], 1 - rank / 10) for rank, at in enumerate([0, 1, 3, 4, 2])]
    scene = one_image([("cat", box) for box in places[:3]], ranked)
    assert detbench.evaluate(*scene, protocol="voc12").metrics["AP50"] == pytest.approx(
        0.8667, abs=5e-5
    )


def test_undefined_is_none_and_an_unpredicted_class_scores_zero():
    box = [0, 0, 10, 10]
    metrics = detbench.evaluate(*one_image([("cat", box), ("dog", box)], [("cat", box, 1)])).metrics
    assert (metrics["AP"], metrics["APl"]) == (pytest.approx(0.5), None)


@pytest.mark.parametrize(("objects", "cap"), [(100, 100), (101, 1000), (400, 3000)])
def test_the_cap_rises_only_when_the_labels_need_it(objects, cap):
    places = [[20 * number, 0, 10, 10] for number in range(objects)]
    scene = one_image([("cat", box) for box in places], [("cat", box, 0.5) for box in places])
    metrics = detbench.evaluate(*scene).metrics
    assert (metrics["AP"], metrics[f"AR{cap}"]) == pytest.approx((1, 1))
    capped = detbench.evaluate(*scene, max_detections=50)
    assert capped.metrics["AR50"] == pytest.approx(50 / objects)
    assert f"{objects} objects" in capped.notes[0]


@pytest.mark.parametrize(("images", "classes", "objects"), [(300, 12_000, 8), (30, 1, 2000)])
def test_the_quick_cross_check_bounds_what_pycocotools_is_given(images, classes, objects):
    rng = np.random.default_rng(0)
    boxes = rng.uniform(10, 400, (images, objects, 4)).round().tolist()
    labels = rng.integers(0, classes, (images, objects)).tolist()
    rows = [
        {"image_id": image, "category_id": label, "bbox": box, "score": rng.random()}
        for image in range(images)
        for box, label in zip(boxes[image], labels[image], strict=True)
    ]
    truth = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in range(classes)],
        "annotations": [{key: row[key] for key in row if key != "score"} for row in rows],
    }
    ours = detbench.evaluate(*loaded(truth, rows))
    sample = cross_check_sample(ours.predictions, seconds=1)
    assert len(sample.dataset) * len(sample.dataset.class_names) <= 24_000
    assert 0 < (sample.dataset.class_counts()[2] ** 2).sum() <= 200_000
    assert detbench.evaluate(sample.dataset, sample).metrics["AP"] > 0.3
    assert detbench.cross_check(ours, quick=True).agrees


@pytest.mark.parametrize("seed", range(10))
def test_the_sort_is_stable_on_any_finite_scores(seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=3000).round(seed) * 10.0 ** rng.integers(-30 * (seed % 2), 1, 3000)
    assert best_first(scores).tolist() == np.argsort(-scores, kind="stable").tolist()


def test_the_command_gives_the_stored_metrics_without_torch(test_data):
    folder = test_data / "coco-val-150"
    no_torch = (
        "import sys; sys.modules['torch'] = None; from detbench.commands.main import main; main()"
    )
    arguments = ["evaluate", folder, folder / "detr-resnet-50.predictions.json", "--json"]
    ours = json.loads(subprocess.check_output([sys.executable, "-c", no_torch, *arguments]))
    stored = json.loads((folder / "detr-resnet-50.pycocotools.json").read_text())
    assert ours["metrics"] == pytest.approx(stored.get("metrics", stored), abs=1e-12)
