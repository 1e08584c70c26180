"""Slices, corruptions and tiles, through a run."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import detbench
from detbench.core.corruptions import KINDS, corrupted
from helpers import worlds
from helpers.graphs import write_graph
from helpers.scenes import COLOURS, paint_dataset


@pytest.mark.parametrize("kind", KINDS)
def test_each_level_is_worse_than_the_last_and_always_the_same(kind):
    image = np.array(worlds.stills(np.random.default_rng(0), 1)[0].image.resize((640, 480)))
    spoilt = [corrupted(image, f"{kind}:{level}") for level in (1, 2, 3)]
    harm = [np.abs(each - image.astype(int)).mean() for each in spoilt]
    assert 0 < harm[0] < harm[1] < harm[2]
    assert (spoilt[0].shape, spoilt[0].dtype) == (image.shape, np.uint8)
    assert np.array_equal(corrupted(image, f"{kind}:1"), spoilt[0])
    assert corrupted(image[:1, :1], f"{kind}:3").shape == (1, 1, 3)


def test_corrupted_rows_give_the_share_kept_and_are_never_chosen(run_cli, cli):
    outcome = run_cli("--detector", "plain", "--corrupt", "low-light:3,jpeg:1")
    clean, dark, packed = detbench.open_run("run").rows
    assert dark.accuracy.kept.value == 0
    assert packed.accuracy.kept.value == pytest.approx(
        packed.accuracy.ap.value / clean.accuracy.ap.value
    )
    assert packed.accuracy.kept.low < packed.accuracy.kept.value < packed.accuracy.kept.high
    assert "not COCO-C's" in outcome.text
    assert detbench.pick("run", budget="p50<=1s").fitting[0].number == 1
    assert cli("pick", "run:3").code == cli("export", "run:3", "--out", "shipped").code == 2
    assert "Did you mean 'noise'" in run_cli("--corrupt", "nois", "--out", "other").text


def test_tiles_find_what_is_too_small_and_go_into_the_bundle(cli):
    write_graph("model.onnx")
    Path("classes.txt").write_text("\n".join(COLOURS))
    rng, images, annotations = np.random.default_rng(0), [], []
    for number in range(8):
        pixels = np.full((400, 600, 3), 40, np.uint8)
        for x, y in (40, 40), (500, 320):  # the graph finds one box of each colour
            box = [x + int(rng.integers(20)), y + int(rng.integers(20)), 30, 30]
            pixels[box[1] : box[1] + 30, box[0] : box[0] + 30, 0] = 250
            annotations.append({"image_id": number, "category_id": 0, "bbox": box})
        Image.fromarray(pixels).save(f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
    names = [{"id": 0, "name": "red"}]
    Path("own.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": names})
    )
    Path("model.toml").write_text(
        'resize = "letterbox"\nchannels = "rgb"\nmean = [0, 0, 0]\nstd = [1, 1, 1]'
    )
    common = "--detector", "model.onnx", "--data", "own.json", "--group", "none", "--no-timing"
    assert cli("run", *common, "--tile", "0,200", "--nms", "deploy", "--out", "run").code == 0
    whole, tiled = detbench.open_run("run").rows
    assert whole.accuracy.metrics["AR100"] < 0.1 < 0.6 < tiled.accuracy.metrics["AR100"]
    bundle = detbench.load_detector(detbench.export(tiled, out="shipped"))
    assert (bundle.tile, bundle.recipe.score_floor) == (200, 0.25)
    for tile, words in ("600", "no image is larger"), ("20", "at least 64"):
        refused = cli("run", *common, "--tile", tile, "--out", "other")
        assert (refused.code, words in refused.text, Path("other").exists()) == (2, True, False)


def test_a_change_that_is_fine_on_average_and_bad_at_night_fails(cli, tmp_path):
    data = paint_dataset(tmp_path / "data", 200)
    truth = json.loads((data / "labels.json").read_text())["annotations"]
    shifts = ["night" if number % 10 == 0 else "day" for number in range(200)]
    pd.DataFrame({"image_id": range(200), "shift": shifts}).to_csv("shots.csv", index=False)
    for name, errors in ("old", {"day": 2.5, "night": 2.5}), ("new", {"day": 0.5, "night": 7}):
        rng = np.random.default_rng(0)
        rows = [
            row
            | {
                "score": rng.random(),
                "bbox": (
                    row["bbox"] + errors[shifts[row["image_id"]]] * rng.uniform(-1, 1, 4)
                ).tolist(),
            }
            for row in truth
        ]
        Path(f"{name}.json").write_text(json.dumps(rows))
    both = "predictions=old.json,predictions=new.json"
    cli("run", "--detector", both, "--data", data, "--group", "none", "--out", "run")
    assert cli("compare", "run:1", "run:2", "--max-ap-drop", "1").code == 0
    failed = cli("compare", "run:1", "run:2", "--max-ap-drop", "1", "--metadata", "shots.csv")
    assert (failed.code, "on shift=night is clearly over" in failed.text) == (1, True)

    text = cli(
        "report", "run", "--by", "shift,crowding,brightness,sharpness", "--metadata", "shots.csv"
    ).text
    assert "new.json is weak on shift=night" in text
    assert "On shift=night the ranking flips: old.json beats new.json" in text
    table = pd.read_csv("run/slices.csv").query("weak")
    assert table[["row", "field", "value", "images"]].to_numpy().tolist() == [
        [2, "shift", "night", 20]
    ]
    assert cli("compare", "run:1", "run:2", "--max-ap-drop", "1").code == 1
    assert detbench.pick("run", budget="AP[shift=Night]>=40").row.number == 1
    assert "never 'dusk'" in cli("pick", "run", "--budget", "AP[shift=dusk]>=1").text
    printed = json.loads(
        cli(
            "evaluate", data, "new.json", "--metadata", "shots.csv", "--group", "none", "--json"
        ).out
    )
    assert [line["AP"] for line in printed["slices"] if line["weak"]] == pytest.approx(
        table["AP"].tolist()
    )
