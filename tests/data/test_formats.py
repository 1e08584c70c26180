"""Every label format gives the same objects, and a broken file gets a precise error."""

import json
import os
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import detbench
from detbench.core import files
from helpers.label_writers import NAMES, WRITERS, put, put_images, put_json, random_pictures
from helpers.scenes import DETBENCH

ROOT = Path("set")
SAVED_AS = {
    "clean": str.encode,
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "loose": lambda text: (text.replace("\n", " \n") + "\n\n").encode(),
}


def objects_of(dataset):
    """Return each image's objects as (class name, x, y, width, height), keyed by file stem."""
    found = {unicodedata.normalize("NFC", Path(file).stem): [] for file in dataset.files}
    rows = zip(dataset.objects.image, dataset.objects.label, dataset.objects.xywh, strict=True)
    for image, label, box in rows:
        list(found.values())[image].append((dataset.class_names[label], *box.round(6).tolist()))
    return found


def expected(pictures):
    """Return what `objects_of` should give for these generated images."""
    return {p.stem: [(NAMES[label], *box) for label, *box in p.objects] for p in pictures}


def edit(path, old, new):
    """Replace the first occurrence of `old` in a file with `new`, which is text or bytes."""
    content = Path(path).read_bytes()
    assert old.encode() in content
    put(path, content.replace(old.encode(), new if isinstance(new, bytes) else new.encode(), 1))


@pytest.mark.parametrize(("seed", "saved_as"), list(enumerate(SAVED_AS)))
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_objects(name, seed, saved_as):
    WRITERS[name](ROOT, pictures := random_pictures(seed))
    for path in ROOT.rglob("*.*"):
        if path.suffix != ".jpg":
            put(path, SAVED_AS[saved_as](path.read_text("utf-8")))
    dataset = detbench.load_dataset(ROOT)
    assert objects_of(dataset) == expected(pictures)
    assert all(map(os.path.isfile, dataset.paths()))
    assert dataset.name == "set"


@pytest.mark.parametrize("name", WRITERS)
def test_images_are_found_whatever_their_accents_and_suffixes(name):
    WRITERS[name](ROOT, pictures := random_pictures(0))
    for number, path in enumerate(sorted(ROOT.rglob("*.jpg"))):
        stem = unicodedata.normalize("NFD", path.stem)
        path.rename(path.with_name(stem + (".JPG", ".jfif")[number % 2]))
    dataset = detbench.load_dataset(ROOT)
    assert objects_of(dataset) == expected(pictures)
    assert all(map(os.path.isfile, dataset.paths()))


def test_an_ascii_locale_changes_nothing():
    WRITERS["cvat"](ROOT, random_pictures(0))
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output(
        [DETBENCH, "inspect", ROOT, "--json"], env=os.environ | ascii_only
    )
    found = json.loads(printed)
    assert (found["notes"], found["findings"]["missing or unusable images"]) == ([], [])


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "words"),
    [
        ("coco", "labels.json", '"bbox": [', '"bbox": [0,0,-4,4], "x": [', "annotation 1,negative"),
        ("coco", "labels.json", '"bbox": [', '"bbox": [NaN,0,4,4], "x": [', "annotation 1,NaN"),
        ("coco", "labels.json", '"bbox": [', '"bbox": [0 ', "line,not valid JSON"),
        ("coco", "labels.json", '"bbox"', '"box"', "annotation 1,no bbox"),
        ("coco", "labels.json", '"bbox"', '"angle": 0.3, "bbox"', "annotation 1,rotation"),
        ("coco", "labels.json", "é", b"\xe9", "UTF-8"),
        ("coco", "labels.json", '"category_id": 2', '"category_id": 7', "annotation 2,7"),
        ("yolo", "valid/labels/000.txt", "0 ", "5 ", "line 1,5"),
        ("yolo", "valid/labels/000.txt", "0 0.", "0 25.", "line 1,pixels"),
        ("yolo", "valid/labels/000.txt", "\n", " 0.9\n", "line 1,score"),
        ("voc", "Annotations/000.xml", "<xmin>", "<xmin>left", "object 1,xmin"),
        ("voc", "Annotations/000.xml", "<xmin>", "<xmin>99", "object 1,negative"),
        ("voc", "Annotations/000.xml", "</annotation>", "", "line"),
        ("cvat", "annotations.xml", 'xtl="', 'xtl="x', "000.jpg,xtl"),
        ("cvat", "annotations.xml", "été 1.v2", "000", "000.jpg,more than once"),
        ("label_studio", "project-4.json", '"rectanglelabels",', '"brushlabels",', "task 1,brush"),
        ("labelme", "000.json", '"points": [', '"points": [7,', "shapes[0].points"),
        ("createml", "annotations.json", '"width": ', '"width": -', "000.jpg,object 1,negative"),
        ("kitti", "training/label_2/000.txt", " 0.1\n", "\n", "line 1,14 numbers"),
        ("imagefolder", "test/metadata.jsonl", "[0, ", "[", "line 1,one length"),
        ("tensorflow_csv", "valid/_annotations.csv", "café,", "café,x", "line 2,xmin,not a number"),
        ("tensorflow_csv", "valid/_annotations.csv", "café,", ",", "line 2,no class"),
        ("tensorflow_csv", "valid/_annotations.csv", "é", b"\xe9", "line 2,UTF-8"),
    ],
)
def test_a_broken_file_is_named_with_its_place_and_cause(cli, name, file, old, new, words):
    WRITERS[name](ROOT, random_pictures(0))
    edit(ROOT / file, old, new)
    outcome = cli("inspect", ROOT)
    assert outcome.code == 2
    assert [word for word in (Path(file).name, *words.split(",")) if word not in outcome.text] == []


def test_limits_on_size_and_nesting(cli):
    put("deep.json", "[" * 100_000)
    assert "nested too deeply" in cli("inspect", "deep.json").err
    starts = {
        "huge.json": (b"", files.MAX_JSON_BYTES),
        "huge.csv": (b"file,class,x,y,w,h\n", files.MAX_TABLE_BYTES),
        "huge.xml": (b"<annotations>", files.MAX_TEXT_BYTES),
        "huge.jsonl": (b'{"file_name": "a", "objects": []}', files.MAX_JSON_BYTES),
    }
    for name, (start, limit) in starts.items():
        put(name, start)
        os.truncate(name, limit + 1)
        assert "larger than the limit" in cli("inspect", name).text


def cvat_shape(shape):
    put("set/a.xml", f'<annotations><image name="a.jpg">{shape}</image></annotations>')


def voc_object(box):
    put("set/a.xml", f"<annotation><object><name>a</name>{box}</object></annotation>")


def coco_object(**row):
    content = {"images": [{"id": 1}], "categories": [{"id": 1}]}
    put_json("set/a.json", content | {"annotations": [{"image_id": 1, "category_id": 1, **row}]})


def label_studio_shape(kind, **value):
    size = {"original_width": 200, "original_height": 100}
    result = [
        {"id": "a", "type": kind, "value": value, **size},
        {"id": "a", "type": "labels", "value": value | {"labels": ["a"]}, **size},
    ]
    put_json("set/a.json", [{"data": {"image": "a.jpg"}, "annotations": [{"result": result}]}])


def labelme_shapes(kind, *outlines):
    shapes = [{"label": "a", "shape_type": kind, "points": p, "group_id": 1} for p in outlines]
    put_json("set/a.json", {"shapes": shapes})


BNDBOX = "<bndbox><xmin>30</xmin><ymin>40</ymin><xmax>70</xmax><ymax>60</ymax></bndbox>"
ROTATION = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
# Each entry writes one shape whose axis-aligned xywh box is (40, 30, 20, 40).
SHAPES = {
    "cvat box": lambda: cvat_shape(
        '<box label="a" xtl="30" ytl="40" xbr="70" ybr="60" rotation="90"/>'
    ),
    "cvat ellipse": lambda: cvat_shape(
        '<ellipse label="a" cx="50" cy="50" rx="20" ry="10" rotation="270"/>'
    ),
    "cvat polygon": lambda: cvat_shape('<polygon label="a" points="50,30;60,50;40,70"/>'),
    "cvat mask": lambda: cvat_shape('<mask label="a" left="40" top="30" width="20" height="40"/>'),
    "cvat's voc": lambda: voc_object(BNDBOX + ROTATION),
    "roLabelImg": lambda: voc_object(
        f"<robndbox><cx>50</cx><cy>50</cy><w>40</w><h>20</h><angle>{np.pi / 2}</angle></robndbox>"
    ),
    "cvat's coco": lambda: coco_object(bbox=[30, 40, 40, 20], attributes={"rotation": 90}),
    "coco polygon": lambda: coco_object(segmentation=[[50, 30, 60, 50, 40, 70]]),
    "label studio": lambda: label_studio_shape(
        "rectangle", x=30, y=30, width=20, height=20, rotation=90
    ),
    "label studio polygon": lambda: label_studio_shape("polygon", points=[[20, 30], [30, 70]]),
    "labelme parts": lambda: labelme_shapes("polygon", [[40, 30], [45, 35]], [[55, 60], [60, 70]]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_gives_its_upright_box(shape):
    SHAPES[shape]()
    objects = detbench.load_dataset("set").objects
    np.testing.assert_allclose(objects.xywh, [[40, 30, 20, 40]])
    np.testing.assert_allclose(objects.area, [800])


def test_cvats_video_tracks_and_project_subsets():
    box = '<box frame="{}" outside="{}" xtl="1" ytl="1" xbr="5" ybr="5"/>'
    track = f'<track label="car">{box.format(1, 0)}{box.format(2, 1)}</track>'
    put("video.xml", f"<annotations><meta><task><size>3</size></task></meta>{track}</annotations>")
    frames = {"frame_000000": [], "frame_000001": [("car", 1, 1, 4, 4)], "frame_000002": []}
    assert objects_of(detbench.load_dataset("video.xml")) == frames
    images = '<image name="a.jpg" subset="Train"/><image name="b.jpg" subset="Validation"/>'
    put("project.xml", f"<annotations>{images}</annotations>")
    splits = [detbench.load_dataset("project.xml", split=split) for split in (None, "train")]
    assert [dataset.image_ids for dataset in splits] == [["b"], ["a"]]


def test_label_studio_takes_only_finished_work():
    WRITERS["label_studio"](ROOT, pictures := random_pictures(0))
    tasks = json.loads((ROOT / "project-4.json").read_text("utf-8"))
    tasks[0]["annotations"].append({"result": [], "was_cancelled": True})
    tasks[1]["annotations"].insert(0, {"result": []})
    tasks[2] |= {"predictions": tasks[2]["annotations"], "annotations": []}
    put_json(ROOT / "project-4.json", tasks)
    dataset = detbench.load_dataset(ROOT)
    assert objects_of(dataset) == expected(pictures[:2] + pictures[3:])
    assert "1 task not yet annotated" in dataset.notes[0]


def test_free_typed_names_merge_and_declared_ones_do_not():
    for name, file in ("voc", "Annotations/000.xml"), ("cvat", "annotations.xml"):
        WRITERS[name](Path(name), random_pictures(0))
        edit(Path(name, file), "kettle", "Ket tle")
    assert detbench.load_dataset("voc").class_names == tuple(NAMES)
    assert {"kettle", "Ket tle"} < set(detbench.load_dataset("cvat").class_names)


def test_untidy_yolo_labels_are_read_with_notes(cli):
    WRITERS["yolo"](ROOT, pictures := random_pictures(0))
    labels = ROOT / "valid/labels"
    put(labels / "000.txt", (labels / "000.txt").read_text() * 2)
    put(labels / "002.txt", (labels / "002.txt").read_text().replace(".", ","))
    (labels / "004.txt").rename(labels / "004.TXT")
    put(labels / "lost.txt", "0 0.5 0.5 0.1 0.1")
    put(ROOT / "valid/images/phone.heic", "")
    assert objects_of(detbench.load_dataset(ROOT)) == expected(pictures)
    shown = cli("inspect", ROOT).text
    assert [name for name in ("000.txt", "lost.txt", "phone.heic") if name not in shown] == []


def test_yolo_names_with_gaps_and_keypoints_without_a_config():
    put_images("set/images", random_pictures(0)[:1])
    put("set/labels/000.txt", "9 0.5 0.5 0.5 0.5 0.1 0.1 2 0.9 0.9 1\n")
    assert detbench.load_dataset("set").objects.xywh.tolist() == [[25, 25, 50, 50]]
    put("set/data.yaml", "val: images\nnames: {4: cat, 9: dog}")
    assert objects_of(detbench.load_dataset("set")) == {"000": [("dog", 25, 25, 50, 50)]}


def test_kittis_dont_care_excuses_every_class():
    WRITERS["kitti"](ROOT, random_pictures(0))
    put(ROOT / "training/label_2/000.txt", "DontCare -1 -1 -10 0 0 9 9 -1 -1 -1 -1 -1 -1 -10")
    objects = detbench.load_dataset(ROOT).objects
    assert objects.label[objects.crowd].tolist() == [0, 1, 2]


def test_boxes_written_as_corners_are_detected_from_the_image_size():
    pictures = random_pictures(0)
    corners = [
        p._replace(objects=[(n, x, y, x + w, y + h) for n, x, y, w, h in p.objects])
        for p in pictures
    ]
    WRITERS["imagefolder"](ROOT, corners)
    assert objects_of(detbench.load_dataset(ROOT)) == expected(pictures)


def test_boxes_that_start_outside_the_image_are_not_taken_for_corners():
    pictures = [p._replace(objects=[(0, -9, 30, 40, 45)] * 4) for p in random_pictures(0)]
    WRITERS["imagefolder"](ROOT, pictures)
    assert not any("corner" in note for note in detbench.load_dataset(ROOT).notes)


FIELDS = {
    "coco": ("labels.json", '"width"', '"camera": "gate", "width"'),
    "voc": ("Annotations/000.xml", "<filename>", "<camera>gate</camera><filename>"),
    "cvat": ("annotations.xml", "<image ", '<image camera="gate" '),
    "label_studio": ("project-4.json", '"image"', '"camera": "gate", "image"'),
    "imagefolder": ("test/metadata.jsonl", '"objects"', '"camera": "gate", "objects"'),
}


@pytest.mark.parametrize("name", FIELDS)
def test_an_images_other_fields_reach_the_run(name):
    WRITERS[name](ROOT, random_pictures(0))
    file, *change = FIELDS[name]
    edit(ROOT / file, *change)
    put("found.json", "[]")
    detbench.run(detector="predictions=found.json", data=ROOT, out="run")
    assert detbench.open_run("run").rows[0].dataset.fields["camera"] == ["gate"] + [None] * 5


def test_a_plugin_brings_a_format(cli):
    put_images("set", random_pictures(0)[:1])
    put("set/labels.mine", "000 cat 1 2 3 4")
    put(
        "mine.py",
        """import detbench

def read(source):
    file, name, *box = source.path.read_text().split()
    boxes = [detbench.LabelledBox(name, list(map(float, box)))]
    return detbench.Labels([detbench.LabelledImage(file, boxes)])

@detbench.hookimpl
def detbench_label_formats():
    return [detbench.LabelFormat(name="Mine", opens=lambda p: p.suffix == ".mine", read=read)]
""",
    )
    dataset = detbench.load_dataset("set", plugins="mine.py")
    assert (dataset.files, objects_of(dataset)) == (["000.jpg"], {"000": [("cat", 1, 2, 3, 4)]})
    put("set/labels.mine", "000 cat x")
    assert "not read as Mine: ValueError" in cli("inspect", "set", "--plugin", "mine.py").text


def test_inspect_reads_bccd_as_it_is(cli, test_data):
    found = json.loads(cli("inspect", test_data / "bccd", "--split", "trainval", "--json").out)
    assert {each["name"] for each in found["classes"]} == {"RBC", "WBC", "Platelets"}
    assert [len(cases) for kind, cases in found["findings"].items() if "zero" in kind] == [2]
    assert len(found["anchors"]) == 9
