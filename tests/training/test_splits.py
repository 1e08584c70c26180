from pathlib import Path

import numpy as np
import pytest

import detbench
from detbench.data.loading import Source
from detbench.training.splits import find_splits
from helpers import worlds
from helpers.scenes import paint_dataset


def test_the_checkpoint_is_never_chosen_on_the_split_that_is_reported():
    paint_dataset(Path("set"), 10, file="train.json")
    paint_dataset(Path("set"), 2, seed=1, file="val.json")
    found = find_splits(Source("set"), None)
    assert (found.report_on, len(found.train), len(found.choose_on)) == ("val", 8, 2)
    assert set(found.train.files).isdisjoint(found.choose_on.files)
    assert found.choose_on.split == "train"


def test_whole_videos_are_held_out():
    rng = np.random.default_rng(0)
    frames = [shot for scene in range(10) for shot in worlds.video(rng, 8, scene)]
    worlds.save(frames, "set/train.json")
    worlds.save(worlds.stills(rng, 3), "set/val.json")
    found = find_splits(Source("set"), None)
    assert {frames[image].scene for image in found.choose_on.image_ids} == {4, 9}
    assert len(found.choose_on) == 16


def test_training_never_sees_a_copy_of_an_image_that_is_scored():
    train, val, test = np.split(np.arange(18), [10, 14])
    shots = worlds.stills(np.random.default_rng(0), 18)
    for split, images in {"train": [*train, 10, 14], "val": [*val, 15], "test": test}.items():
        worlds.save(
            [shots[image] for image in images],
            f"set/{split}.json",
            suffix="png" if split == "test" else "jpg",
        )
    found = find_splits(Source("set"), None)
    assert (found.train.image_ids, found.choose_on.image_ids) == ([*range(10)], [*range(4)])
    assert found.left_out == 3
    worlds.save(shots[10:14], "set/train.json")
    with pytest.raises(detbench.DetbenchError, match="every labelled image of train is also in"):
        find_splits(Source("set"), None)
