from pathlib import Path

from detbench.training import driver
from helpers.scenes import paint_dataset


def test_the_checkpoint_is_never_chosen_on_the_split_that_is_reported():
    paint_dataset(Path("set"), 10, file="train.json")
    paint_dataset(Path("set"), 2, seed=1, file="val.json")
    found = driver.find_splits("set", None)
    assert (found.report_on, len(found.train), len(found.choose_on)) == ("val", 8, 2)
    assert set(found.train.files).isdisjoint(found.choose_on.files)
    assert found.choose_on.split == "train"
