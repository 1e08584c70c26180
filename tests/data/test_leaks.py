import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detbench
from detbench.data import image_summaries
from detbench.data.similarity.copies import find_copies
from helpers import lookalikes, worlds
from helpers.runs import write_plugin
from helpers.scenes import COLOUR_PLUGIN


def resized(shot, scale):
    size = [round(side * scale) for side in shot.image.size]
    return shot._replace(image=shot.image.resize(size), xyxy=shot.xyxy * scale)


@pytest.fixture
def leaky():
    """Of 30 test images, the first ten are training images, enlarged and saved another way."""
    rng = np.random.default_rng(0)
    train = worlds.stills(rng, 40, most=1)
    worlds.save(train, "set/train.json")
    leaked = [resized(shot, 1.5) for shot in train[:10]]
    worlds.save(leaked + worlds.stills(rng, 20, most=1), "set/test.json", suffix="png")
    return "set/test.json"


def test_inspect_lists_the_copies_and_reads_no_image_twice(cli, leaky, monkeypatch):
    copies = json.loads(cli("inspect", leaky, "--json").out)["copies"]
    listed = [(copy["image"], copy["split"], Path(copy["copy"]).name) for copy in copies]
    assert listed == [(f"test/{n}.png", "train", f"{n}.jpg") for n in range(10)]
    image_summaries._remembered.cache_clear()
    monkeypatch.setattr(image_summaries, "read_small", None)
    assert "test/9.png: train" in cli("inspect", "set", "--split", "test").out


def test_verdicts_rest_on_the_images_without_copies(cli, leaky):
    plugin = write_plugin("""
        class Mine(detbench.Detector):
            class_names = NAMES

            def __init__(self, options):
                self.has_memorised = options.options["by"] == "heart"

            def predict(self, images):
                [image] = images
                found = rectangles(image)
                is_leaked = image.shape[1] > 200
                if self.has_memorised:
                    return [found if is_leaked else found[:0]]
                return [found[:0] if is_leaked else found[found.labels < 2]]
    """)
    run = detbench.run(
        detector="mine", plugin=plugin, option="by=heart by=rule".split(), data=leaky
    )
    memorised, learnt = (row.accuracy for row in run.rows)
    assert memorised.ap.value > 0.2
    assert memorised.ap_without_copies.value == 0 < learnt.ap_without_copies.value
    assert detbench.pick(run).row.number == 2
    assert detbench.compare(*run.rows[::-1], max_ap_drop=0).verdict == "regression"
    assert "10 of the images are also in train" in cli("pick", run.folder).text
    assert "clean AP" in (run.folder / "results.md").read_text()


def test_a_set_that_is_all_copies_passes_no_gate(cli):
    shots = worlds.stills(np.random.default_rng(0), 12)
    for split in ("train", "val"):
        worlds.save(shots, f"set/{split}.json")
    detbench.run(detector="plain", plugin=COLOUR_PLUGIN, data="set", out="a", no_timing=True)
    outcome = cli("compare", "a", "a", "--max-ap-drop", 1)
    assert (outcome.code, "nearly every image is also in" in outcome.text) == (3, True)


def test_real_copies_are_found_resized_or_flipped_and_lookalikes_are_not(test_data):
    train = detbench.load_dataset(test_data / "bccd", split="trainval")
    paths = detbench.load_dataset(test_data / "bccd", split="test").paths()
    changes = [
        lambda image: image.resize((320, 240)),
        lambda image: image.resize((416, 416), Image.Resampling.BILINEAR),
        lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        lambda image: image.transpose(Image.Transpose.ROTATE_90),
    ]
    for number in range(40):
        changed = changes[number % 4](Image.open(train.path_of(number)))
        changed.save(path := Path(f"{number}.jpg").absolute(), quality=50 + number)
        paths.insert(number, str(path))
    assert find_copies(paths, train) == {number: number for number in range(40)}


def test_a_fixed_cameras_images_are_no_copies_however_small_their_objects():
    rng = np.random.default_rng(0)
    background = worlds.backdrop(rng).resize((960, 720))

    def frames(count):
        corners = rng.uniform(0, 700, (count, 1, 2))
        return [worlds.draw(rng, background, np.hstack([c, c + 6]), [0]) for c in corners]

    train = frames(12)
    empty = worlds.draw(rng, background, np.zeros((0, 4)), [])
    test = worlds.save([*frames(6), empty, resized(train[3], 0.5)], "test.json")
    assert find_copies(test, worlds.save([*train, empty], "train.json")).keys() <= {6, 7}
    assert find_copies(test, worlds.save(train, "train.json")) == {7: 3}


@pytest.mark.parametrize("kind", lookalikes.KINDS)
def test_among_lookalikes_only_the_real_copies_are_found(kind):
    rng = np.random.default_rng(0)
    shots = lookalikes.with_fixed_labels([lookalikes.KINDS[kind](rng) for _ in range(30)])
    test = worlds.save([resized(shot, 0.75) for shot in shots[:4]] + shots[20:], "test.json")
    assert find_copies(test, worlds.save(shots[:20], "train.json")) == {n: n for n in range(4)}


def yolo_set(shots_by_split):
    for split, shots in shots_by_split.items():
        for folder in ("images", "labels"):
            Path(split, folder).mkdir(parents=True)
        for number, shot in enumerate(shots):
            shot.image.save(f"{split}/images/{number}.jpg", quality=80 + len(split))
            Path(f"{split}/labels/{number}.txt").write_text("0 0.5 0.5 0.2 0.2")


@pytest.mark.parametrize("train_entry", ["train/images", "val/images"])
def test_int8_never_calibrates_on_the_scored_split_or_its_copies(train_entry):
    shots = worlds.stills(np.random.default_rng(0), 14)
    yolo_set({"train": shots[:8], "val": shots[6:]})
    Path("data.yaml").write_text(f"train: {train_entry}\nval: elsewhere\nnames: [red]")
    settings = {"data": "data.yaml", "images": "val/images", "limit": 5, "precision": "int8"}
    [row] = detbench.run(detector="colours", plugin=COLOUR_PLUGIN, **settings).rows
    scored = {int(name) + 6 for name in row.dataset.image_ids}
    unseen = sorted(set(range(8)) - scored) if train_entry == "train/images" else []
    assert row.setting.calibration == tuple(
        str(Path(f"train/images/{n}.jpg").absolute()) for n in unseen
    )
