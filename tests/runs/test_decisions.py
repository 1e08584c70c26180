"""compare, pick and sweep."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest

import detbench
from detbench.datasets.classes import match_classes
from detbench.plugin.detector import Suppressor
from detbench.run import scoring
from detbench.run.chunks import Chunk
from detbench.run.columns import write_table
from detbench.run.folder import Run
from helpers.scenes import COLOUR_PLUGIN

STORED = Path(__file__).parent / "format-1"


@pytest.fixture
def copy(finished_run):
    return Path(shutil.copytree(finished_run, "copy"))


def edit_table(run, **columns):
    write_table(run / "results.csv", detbench.read_results(run).assign(**columns))


def with_times(run, *milliseconds):
    """Row 1 as if each repeat had taken this long."""
    hardware = detbench.read_results(run)["hardware"][0]
    calls = [(at, ms, hardware) for at, ms in enumerate(milliseconds) for _ in range(10)]
    write_table(
        run / "rows/1/timings.csv", pd.DataFrame(calls, columns=["repeat", "total_ms", "hardware"])
    )
    return f"{run}:1"


def test_the_accuracy_gate(cli, finished_run):
    good, poor = f"{finished_run}:colours,native", f"{finished_run}:3"
    [pair] = json.loads(cli("compare", good, poor, "--json").out)["pairs"]
    table = detbench.read_results(finished_run)
    assert pair["ap_change"]["value"] == pytest.approx(table["AP"][2] - table["AP"][0])
    assert set(pair["by_class"]) == {"red", "green", "blue"}
    drop = -100 * pair["ap_change"]["value"]
    codes = [cli("compare", good, poor, "--max-ap-drop", limit).code for limit in (1, drop, 90)]
    assert codes == [1, 3, 0]
    assert cli("compare", finished_run, finished_run, "--max-ap-drop", 0).code == 0


def test_the_latency_gate(cli, copy):
    later = Path(shutil.copytree(copy, "later"))
    before = with_times(copy, 10, 10.1, 9.9)

    def gate(*times):
        return cli("compare", before, with_times(later, *times), "--max-latency-rise", 10).code

    assert [gate(10, 10.2, 9.9), gate(13, 13.1, 13.2), gate(9, 11, 13), gate(30, 30)] == [
        0,
        1,
        3,
        3,
    ]


def test_a_row_that_vanished_or_failed_is_a_regression(cli, finished_run, copy):
    outcome = cli("compare", finished_run, f"{copy}:colours", "--max-ap-drop", 5)
    assert (outcome.code, "gone" in outcome.out) == (1, True)
    edit_table(copy, status=["ok", "failed", "ok", "ok"])
    assert cli("compare", finished_run, copy, "--max-ap-drop", 5).code == 1


def test_other_hardware_blocks_latency_alone_and_other_images_accuracy(
    cli, run_cli, finished_run, copy
):
    edit_table(copy, hardware="another")
    outcome = cli("compare", finished_run, copy, "--max-ap-drop", 1, "--markdown")
    assert (outcome.code, "Latency is not compared: the hardware differs" in outcome.out) == (
        0,
        True,
    )
    run_cli("--detector", "colours", "--limit", 12)
    outcome = cli("compare", f"{finished_run}:1", "run", "--max-ap-drop", 1)
    assert (outcome.code, "the images differ" in outcome.text) == (3, True)
    assert "cannot share a report" in cli("report", finished_run, "run").err


def test_latency_is_never_pooled_across_hardware(copy, monkeypatch):
    run, real = Run(copy), Chunk.facts

    def facts(chunk):
        elsewhere = chunk.path.stem.endswith("32")
        return msgspec.structs.replace(real(chunk), hardware="other" if elsewhere else "main")

    monkeypatch.setattr(Chunk, "facts", facts)
    line = scoring.measured(run, run.manifest.cells[0], 0, 1, 1)
    assert (line["hardware"], line["samples"], "2 kinds" in line["note"]) == ("main", 32, True)


def test_pick(cli, copy):
    edit_table(copy, p50_ms=[60, 60, 20, 21], p95_ms=[80, 80, 30, 31])

    def picked(*budget):
        return cli("pick", copy, *(part for term in budget for part in ("--budget", term)))

    assert "Pick row 3" in picked("p95 <= 0.03s").out
    assert "Pick row 4" in picked("licence!=agpl").out
    assert "Pick row 3" in picked("AP>=10").out
    assert "Row 2, colours none, cannot be told" in picked().text
    nothing = picked("p95<=25ms")
    assert (nothing.code, "nearest is row 3" in nothing.out) == (1, True)
    assert [picked(term).code for term in ("p95<=50", "p95>=5ms", "AP>=0.3", "speed")] == [2] * 4
    edit_table(copy, status=["untrained", "untrained", "ok", "ok"])
    assert "Pick row 4" in picked().out


def test_the_code_that_pick_prints_loads_that_row(cli, finished_run, painted):
    shutil.copy(painted / "0-0.png", "photo.jpg")
    printed, names = cli("pick", f"{finished_run}:4").out, {}
    exec(printed[printed.index("import detbench") :].replace("detbench.keep_freed", "# "), names)
    stored = pd.read_parquet(finished_run / "rows/4/predictions.parquet").query("image_id == 0")
    assert names["found"].scores.tolist() == stored["score"].tolist()


def test_replaying_a_rows_own_recipe_gives_its_ap_exactly(finished_run):
    for row in Run(finished_run).rows:
        facts, dataset = next(row.run.chunks(row.cell)).facts(), row.run.dataset
        recipe = facts.recipe(row["row"] - row.cell.first_row)
        kept = row.candidates().replay(Suppressor(recipe, facts.class_names))
        predictions = kept.predictions(dataset, match_classes(facts.class_names, dataset))
        assert detbench.evaluate(dataset, predictions).metrics["AP"] == row["AP"]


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
    assert "NMS sweep: blurry" in (copy / "report.html").read_text()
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


def test_format_1_opens_with_every_command_that_reads_runs(cli):
    run = shutil.copytree(STORED, "old")
    for command in (
        ["pick", run],
        ["compare", run, run, "--max-ap-drop", 0],
        ["sweep", run],
        ["report", run],
    ):
        assert cli(*command).code == 0
    assert [row.evaluate().metrics["AP"] for row in Run(Path(run)).rows] == pytest.approx(
        detbench.read_results(run)["AP"].tolist()
    )


def test_a_newer_format_is_refused(cli):
    run = Path(shutil.copytree(STORED, "new"))
    (run / "manifest.json").write_text('{"format": 2}')
    for command in (
        ["pick", run],
        ["compare", run, run],
        ["sweep", run],
        ["report", run],
        ["run", "--resume", run],
    ):
        outcome = cli(*command)
        assert (outcome.code, "Upgrade detbench" in outcome.err) == (2, True)
    with pytest.raises(detbench.DetbenchError, match="format 2"):
        detbench.read_results(run)
