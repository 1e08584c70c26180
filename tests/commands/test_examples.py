"""The examples in the public docstrings run."""

import doctest
import inspect
import json
import os
import shutil
from pathlib import Path

import av
import pytest
from PIL import Image

import detbench
from helpers.graded import write_model
from helpers.scenes import COLOURS, paint_dataset


def examples_of(name):
    docstring = inspect.getdoc(getattr(detbench, name)) or ""
    examples = doctest.DocTestParser().get_examples(docstring)
    return [example.source for example in examples if doctest.SKIP not in example.options]


def write_yolo_split(split, count, seed):
    folder = paint_dataset(Path("images", split), count, seed=seed)
    labels = json.loads((folder / "labels.json").read_text())
    (folder / "labels.json").unlink()
    Path("labels", split).mkdir(parents=True)
    for box in labels["annotations"]:
        image = labels["images"][box["image_id"]]
        x, y, w, h = box["bbox"]
        width, height = image["width"], image["height"]
        line = box["category_id"], (x + w / 2) / width, (y + h / 2) / height, w / width, h / height
        with open(Path("labels", split, image["file_name"]).with_suffix(".txt"), "a") as file:
            print(*line, file=file)


def write_media():
    paint_dataset(Path(), 6, seed=2)
    boxes = json.loads(Path("labels.json").read_text())["annotations"]
    Path("found.json").write_text(json.dumps([box | {"score": 0.9} for box in boxes]))
    photo = Image.open("2-1.png")
    Path("photos").mkdir()
    for path in ("photo.jpg", "photos/photo.jpg"):
        photo.save(path)
    with av.open("street.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 10, width=photo.width, height=photo.height)
        video.mux([*stream.encode(av.VideoFrame.from_image(photo)), *stream.encode()])


@pytest.fixture(scope="module")
def users_folder(tmp_path_factory):
    """All the files that the examples name."""
    folder, before = tmp_path_factory.mktemp("examples"), Path.cwd()
    os.chdir(folder)
    write_yolo_split("train", 8, seed=0)
    write_yolo_split("val", 12, seed=1)
    Path("data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {list(COLOURS)}")
    write_media()
    models = [write_model("best.onnx"), write_model("other.onnx", 2)]
    detbench.run(detector=models, data="data.yaml", runtime="onnxruntime", out="baseline")
    detbench.export("baseline", out="shipped")
    shutil.copytree("baseline", "results/latest")
    os.chdir(before)
    return folder


def test_every_example_runs(users_folder):
    """One test, so that only one worker of a parallel run builds the folder."""
    documented = {name: examples for name in detbench.__all__ if (examples := examples_of(name))}
    assert {"run", "pick", "export", "compare", "evaluate", "nms"} <= documented.keys()
    failures = {}
    for name, examples in documented.items():
        os.chdir(shutil.copytree(users_folder, users_folder.with_name(f"example-{name}")))
        try:
            exec("".join(examples), {"detbench": detbench})
        except Exception as error:
            failures[name] = repr(error)
    assert failures == {}
