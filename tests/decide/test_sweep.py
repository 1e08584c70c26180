import json

import numpy as np
import pandas as pd

import detbench
from detbench.data.classes import match_classes
from detbench.models.registry import Registry
from detbench.suppression.suppressor import Suppressor
from helpers.scenes import COLOUR_PLUGIN


def test_replaying_a_rows_own_recipe_gives_its_ap_exactly(finished_run):
    for row in detbench.open_run(finished_run).rows:
        names, dataset = row.stored.description().class_names, row.dataset
        suppress = Suppressor(row.execution.recipe, names, Registry().nms_methods)
        kept = row.stored.candidates(np.arange(len(dataset))).replay(suppress)
        predictions = kept.predictions(dataset, match_classes(names, dataset))
        assert detbench.evaluate(dataset, predictions).metrics["AP"] == row.accuracy.ap.value


def test_a_sweep_saves_a_recipe_that_run_and_load_detector_take(cli, run_cli, copy):
    grid = (
        "--method",
        "merge,best-only,matrix",
        "--iou",
        "0.3,0.6",
        "--floor",
        "0.05,0.2",
        "--cap",
        "2,20",
    )
    outcome = cli(
        "sweep",
        f"{copy}:3",
        *grid,
        "--per-class",
        "--goal",
        "recall>=0.8",
        "--plugin",
        COLOUR_PLUGIN,
    )
    table = pd.read_csv(copy / "rows/3/sweep.csv")
    assert (outcome.code, len(table)) == (0, 21)
    assert table["method"][0] == "merge"  # averaging undoes this detector's noise
    assert "which is clear" in outcome.text
    assert "Its NMS sweep" in (copy / "report.html").read_text()
    overall = json.loads((copy / "rows/3/sweep.json").read_text())["points"][0]
    assert 0.6 < overall["recall"] < 1

    saved = copy / "rows/3/recipe.toml"
    recipe = detbench.load_detector("blurry", nms=saved, plugins=[COLOUR_PLUGIN]).recipe
    assert (recipe.method, set(recipe.class_floors)) == ("merge", {"red", "green", "blue"})
    run_cli("--detector", "blurry", "--nms", saved)
    lowest = (
        pd.read_parquet("run/rows/1/predictions.parquet").groupby("category_name")["score"].min()
    )
    assert all(lowest[name] >= np.float32(floor) for name, floor in recipe.class_floors.items())


def test_a_sweep_is_modest_and_refuses_a_floor_that_was_not_stored(cli, copy):
    assert "No recipe beats" in cli("sweep", f"{copy}:1", "--method", "diou").text
    outcome = cli("sweep", copy, "--floor", "0.01")
    assert (outcome.code, "below score 0.05" in outcome.text) == (2, True)
