"""Labels are read whole or refused with the cause, and never scored as if they were complete."""

import gzip
import shutil
from pathlib import Path

import pytest

import detbench
from helpers.label_writers import (
    NAMES,
    WRITERS,
    put,
    put_csv,
    put_images,
    put_json,
    random_pictures,
    yolo_files,
)

ROOT = Path("set")
PICTURES = random_pictures(0)
FIRST = PICTURES[:3]
SECOND = PICTURES[3:]


def counts(dataset):
    return len(dataset), len(dataset.objects)


def expected_counts(pictures):
    return len(pictures), sum(len(picture.objects) for picture in pictures)


def two_yolo_folders(second="b"):
    """Write a YOLO dataset whose validation split has two folders, `a` and `second`."""
    yolo_files(ROOT, FIRST, "a/images", "a/labels")
    yolo_files(ROOT, SECOND, f"{second}/images", f"{second}/labels")
    put(ROOT / "data.yaml", f"val: [a/images, {second}/images]\nnames: {NAMES}")


@pytest.mark.parametrize("moved_to", ["b/annotations", "b/labels/val"])
@pytest.mark.parametrize("val", ["[a/images, b/images]", "val.txt", "."])
def test_a_folder_whose_labels_are_misplaced_is_refused(val, moved_to):
    two_yolo_folders()
    put(ROOT / "val.txt", "\n".join(str(path.relative_to(ROOT)) for path in ROOT.rglob("*.jpg")))
    put(ROOT / "data.yaml", f"val: {val}\nnames: {NAMES}")
    assert counts(detbench.load_dataset(ROOT)) == expected_counts(PICTURES)
    (ROOT / "b/labels").rename("aside")
    shutil.copytree("aside", ROOT / moved_to)
    with pytest.raises(detbench.DetbenchError, match=r"b.images: no image .*b.labels.*\.txt"):
        detbench.load_dataset(ROOT)


def test_a_listed_folder_without_images_is_refused():
    two_yolo_folders()
    for image in ROOT.glob("b/images/*"):
        image.unlink()
    with pytest.raises(detbench.DetbenchError, match=r"no images .* in .*b.images"):
        detbench.load_dataset(ROOT)


def test_several_yolo_sets_in_a_folder_need_no_config():
    two_yolo_folders()
    (ROOT / "data.yaml").unlink()
    assert counts(detbench.load_dataset(ROOT)) == expected_counts(PICTURES)


@pytest.mark.parametrize("declared_by", ["name", "empty folder", "empty file"])
def test_a_folder_can_be_declared_to_hold_backgrounds(declared_by):
    folder = "negatives" if declared_by == "name" else "b"
    two_yolo_folders(folder)
    shutil.rmtree(ROOT / folder / "labels")
    if declared_by == "empty folder":
        (ROOT / "b/labels").mkdir()
    elif declared_by == "empty file":
        put(ROOT / "b/labels/004.txt", "")
    dataset = detbench.load_dataset(ROOT)
    assert counts(dataset) == (6, expected_counts(FIRST)[1])
    assert ("backgrounds, 3 images" in str(dataset.notes)) == (declared_by != "empty file")


@pytest.mark.parametrize(
    ("folder", "images", "note"), [("b", 3, "Passed over 1"), ("backgrounds", 4, "backgrounds, 1")]
)
def test_a_folder_that_a_csv_never_mentions_is_not_taken_for_backgrounds(folder, images, note):
    put_images(ROOT / "images/a", FIRST)
    put_images(ROOT / "images" / folder, SECOND[:1])
    rows = [(picture.file, "cat", 1, 1, 9, 9) for picture in FIRST]
    put_csv(ROOT / "boxes.csv", "filename class x y w h", rows)
    dataset = detbench.load_dataset(ROOT)
    assert len(dataset) == images
    assert note in dataset.notes[0]


@pytest.mark.parametrize("start", ["data", "/content/darknet/data"])
def test_a_darknet_export_takes_its_listed_images_from_another_folder(start):
    WRITERS["darknet"](ROOT, PICTURES)
    put_images("photos", PICTURES)
    for image in ROOT.rglob("*.jpg"):
        image.unlink()
    put(ROOT / "train.txt", "".join(f"{start}/obj_train_data/{p.file}\n" for p in SECOND))
    assert counts(detbench.load_dataset(ROOT, images="photos")) == expected_counts(SECOND)
    Path("photos/004.jpg").unlink()
    with pytest.raises(detbench.DetbenchError, match=r"train.txt, line 2: .*photos has no image"):
        detbench.load_dataset(ROOT, images="photos")


def test_a_yaml_without_images_does_not_take_another_splits_for_backgrounds():
    yolo_files(ROOT, FIRST, "images/train", "labels/train")
    yolo_files(ROOT, SECOND[:2], "images/val", "labels/val")
    shutil.rmtree(ROOT / "images")
    put(ROOT / "data.yaml", f"train: images/train\nval: images/val\nnames: {NAMES}")
    put_images("photos", SECOND)
    assert counts(detbench.load_dataset(ROOT, images="photos")) == expected_counts(SECOND)
    put_images("photos", FIRST)
    dataset = detbench.load_dataset(ROOT, images="photos")
    assert counts(dataset) == expected_counts(SECOND[:2])
    assert "1 image without a label file" in dataset.notes[0]
    shutil.copy(ROOT / "labels/val/004.txt", ROOT / "labels/train")
    Path("photos/000.jpg").unlink()
    with pytest.raises(detbench.DetbenchError, match="fit another split's labels too"):
        detbench.load_dataset(ROOT, images="photos", split="train")


@pytest.mark.parametrize("name", ["export.zip", "export.tar", "download", "found.json"])
def test_an_archive_is_to_be_unpacked(name):
    WRITERS["yolo"](ROOT, PICTURES)
    dataset = detbench.load_dataset(ROOT)
    archive = Path("downloads", name)
    packed = Path(shutil.make_archive("packed", "tar" if ".tar" in name else "zip", ROOT))
    put(archive, gzip.compress(b"[]") if ".json" in name else packed.read_bytes())
    for given in [archive, archive.parent] if "export" in name else [archive]:
        with pytest.raises(detbench.DetbenchError, match=f"{name}: is an archive. Unpack it"):
            detbench.load_dataset(given)
        with pytest.raises(detbench.DetbenchError, match=f"{name}: is an archive. Unpack it"):
            detbench.load_predictions(given, dataset)
    with pytest.raises(detbench.DetbenchError, match="Unpack it"):
        detbench.load_dataset(ROOT, images=archive)


def detection(image, name, box, score):
    return {"image_id": image, "category_name": name, "bbox": box, "score": score}


def test_labelmes_reserved_labels_are_not_classes():
    corners = {"cat": 0, "__ignore__": 20, "_background_": 40}
    shapes = [{"label": name, "points": [[x, 0], [x + 9, 9]]} for name, x in corners.items()]
    put_json(ROOT / "a.json", {"shapes": shapes})
    dataset = detbench.load_dataset(ROOT)
    assert dataset.class_names == ("cat",)
    hit = detection("a", "cat", [0, 0, 9, 9], 0.5)
    for left, ap in (20, 1), (40, 0.5):
        found = [hit, detection("a", "cat", [left, 0, 9, 9], 0.9)]
        assert detbench.evaluate(dataset, found).metrics["AP"] == pytest.approx(ap)


def test_open_images_scores_a_class_only_where_it_was_checked():
    pictures = [
        picture._replace(stem=f"00{n}", objects=[(label, 0, 0, 20, 20)])
        for n, (picture, label) in enumerate(zip(FIRST, (0, 1, 1), strict=True))
    ]
    WRITERS["open_images"](ROOT, pictures)
    # The first class is on one image, verified absent from the next, and unchecked in the last.
    found = [detection(f"00{n}", NAMES[0], [0, 0, 20, 20], 0.5 + n / 10) for n in range(3)]
    found += [detection(f"00{n}", NAMES[1], [0, 0, 20, 20], 0.5) for n in (1, 2)]
    header = "ImageID Source LabelName Confidence"
    for name in "test-annotations-human", "validation-annotations-machine":
        put_csv(ROOT / f"{name}-imagelabels.csv", header, [("002", "verification", "/m/00", 0)])
    result = detbench.evaluate(detbench.load_dataset(ROOT), found)
    assert result.metrics["AP"] == pytest.approx((1 / 3 + 1) / 2)
    assert "AP may be too low" in str(result.notes)

    labels = [("000", "/m/00", 1), ("001", "/m/00", 0), ("002", "/m/09", 0), ("9", "/m/00", 0)]
    rows = [(image, "verification", name, present) for image, name, present in labels]
    put_csv(ROOT / "validation-annotations-human-imagelabels-boxable.csv", header, rows)
    result = detbench.evaluate(detbench.load_dataset(ROOT), found)
    assert result.metrics["AP"] == pytest.approx((1 / 2 + 1) / 2)


def test_a_csv_column_of_numeric_ids_keeps_its_zeros():
    put_csv(
        "boxes.csv", "image class x y w h", [(name, "cat", 2, 2, 9, 9) for name in ("007", "7")]
    )
    assert detbench.load_dataset("boxes.csv").image_ids == ["007", "7"]
