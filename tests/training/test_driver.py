import json
import shutil
import tomllib
from pathlib import Path

import pytest
from PIL import Image, ImageOps

import detbench
from detbench.runs.store.folder import locked
from helpers.scenes import paint_dataset

PLUGIN = """
import detbench

def train(job):
    with open("trained.txt", "a") as log:
        print(job.folder.name, *job.train.image_ids, file=log)
    (job.folder / "best.bin").write_text("weights")
    return job.folder / "best.bin"

@detbench.hookimpl
def detbench_detectors():
    return [detbench.DetectorSpec(name="NAME", load=print, train=train)]
"""


@pytest.fixture(autouse=True)
def inputs():
    for seed, split in enumerate(["train", "val", "test"]):
        paint_dataset(Path("set"), 2 if seed else 10, seed=seed, file=f"{split}.json")
    for name in "one", "two":
        Path(f"{name}.py").write_text(PLUGIN.replace("NAME", name))
    Path("start.bin").write_text("start")


def train(name="one", start="start.bin", data="set", **keywords):
    detector = f"{name}={start}"
    return detbench.train(detector=detector, data=data, out="out", plugin=f"{name}.py", **keywords)


def trained():
    return Path("trained.txt").read_text().splitlines()


def repaint(split):
    path = detbench.load_dataset("set", split=split).path_of(0)
    ImageOps.invert(Image.open(path)).save(path)


def use_two_farms_and_no_test_split(first_farm_images):
    Path("set/test.json").unlink()
    for split in "train", "val":
        path = Path(f"set/{split}.json")
        labels = json.loads(path.read_text())
        for number, image in enumerate(labels["images"]):
            image["farm"] = "ab"[number >= first_farm_images]
        path.write_text(json.dumps(labels))


def test_moved_inputs_are_done_and_another_detector_joins_them():
    train()
    shutil.move("set", "moved")
    shutil.move("start.bin", "renamed.bin")
    train(start="renamed.bin", data="moved")
    config = tomllib.loads(train("two", "scratch", "moved").config.read_text())
    assert len(trained()) == 2
    assert config["detector"] == ["one=one/best.bin", "two=two/best.bin"]
    assert [Path(file).name for file in config["plugin"]] == ["one.py", "two.py"]


@pytest.mark.parametrize(
    ("change", "name", "cause"),
    [
        (lambda: Path("start.bin").write_text("new"), "one", "other start weights"),
        (lambda: Path("one.py").write_text(PLUGIN.replace("NAME", "one") + "#"), "one", "plugin"),
        (lambda: repaint("train"), "one", "other training images"),
        (lambda: repaint("val"), "two", "other validation images"),
        (lambda: paint_dataset(Path("set"), 9, seed=7, file="train.json"), "two", "training set"),
    ],
)
def test_changed_inputs_are_refused_and_nothing_is_lost(change, name, cause):
    train()
    before = {path: path.read_bytes() for path in Path("out").rglob("[!.]*.*")}
    change()
    with pytest.raises(detbench.DetbenchError, match=f"out/one: was trained with .*{cause}"):
        train(name)
    assert {path: path.read_bytes() for path in Path("out").rglob("[!.]*.*")} == before


def test_a_record_without_hashes_is_done_and_says_what_it_assumes(capsys):
    train()
    path = Path("out/one/training.json")
    record = json.loads(path.read_text())
    del record["data_digests"], record["model_digests"]
    path.write_text(json.dumps(record))
    assert train().records["one"].weights == "best.bin"
    assert len(trained()) == 1
    assert "assumed unchanged" in capsys.readouterr().err


def test_only_one_command_trains_in_a_folder():
    Path("out").mkdir()
    with locked(Path("out")), pytest.raises(detbench.DetbenchError, match="another detbench"):
        train()


def test_a_group_is_held_out_whole_and_passed_on(cli):
    use_two_farms_and_no_test_split(first_farm_images=3)
    command = "train", "--detector", "one=scratch", "--plugin", "one.py", "--data", "set"
    assert "Did you mean 'farm'" in cli(*command, "--out", "out", "--group", "farms").err
    assert "shares its farm with 3 images" in cli(*command, "--out", "out", "--group", "farm").err
    [line] = trained()
    assert len(line.split()[1:]) == 3
    assert tomllib.loads(Path("out/run.toml").read_text())["group"] == "farm"


def test_a_copy_of_a_held_out_image_is_not_trained_on_whatever_its_group():
    use_two_farms_and_no_test_split(first_farm_images=7)
    dataset = detbench.load_dataset("set", split="train")
    shutil.copy(dataset.path_of(9), dataset.path_of(0))
    train(group="farm")
    [line] = trained()
    assert line.split()[1:] == [str(image_id) for image_id in dataset.image_ids[1:7]]
