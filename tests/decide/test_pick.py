import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import detbench
from helpers.runs import edit_row, set_calls, set_hardware, set_latencies
from helpers.scenes import COLOUR_PLUGIN


def printed_detections(outcome, image, name="found"):
    """Run the Python that `pick` printed on this image."""
    shutil.copy(image, "photo.jpg")
    code, names = outcome.out[outcome.out.index("import detbench") :], {}
    exec(code.replace("detbench.keep_freed", "# "), names)
    return names[name]


def test_pick(cli, copy):
    set_latencies(copy, 60, 60, 21, 22)

    def picked(*budget):
        return cli("pick", copy, *(part for term in budget for part in ("--budget", term)))

    assert "Ship row 3" in picked("p50 <= 0.0215s").out
    assert "Ship row 4" in picked("licence!=agpl").out
    assert "Ship row 3" in picked("AP>=10").out
    assert "Row 2, colours none, is not significantly different" in picked().text
    nothing = picked("p95<=25ms")
    assert (nothing.code, "nearest is row 3" in nothing.out) == (1, True)
    assert [picked(term).code for term in ("p95<=50", "p95>=5ms", "AP>=0.3", "speed")] == [2] * 4
    for number in (1, 2):
        edit_row(copy, number, status="untrained")
    assert "Ship row 4" in picked().out


def test_json_has_the_columns_of_the_table_or_null(cli, finished_run):
    row = json.loads(cli("pick", finished_run, "--budget", "licence!=AGPL", "--json").out)["row"]
    stored = pd.read_csv(finished_run / "results.csv")
    assert list(row) == list(stored.columns)
    assert (row["detector"], row["AP"], row["mask_AP"]) == ("blurry", stored["AP"][3], None)
    nothing = cli("pick", finished_run, "--budget", "AP>=100", "--json")
    assert (nothing.code, json.loads(nothing.out)["row"]) == (1, None)


def test_several_runs_rank_together_only_on_the_same_data_and_hardware(cli, run_cli, copy):
    other = Path(shutil.copytree(copy, "other"))
    set_latencies(copy, 60, 60, 20, 20)
    set_latencies(other, 30, 60, 20, 20)
    chosen = detbench.pick(copy, other, budget="p50<=40ms")
    assert (chosen.row.run_folder, chosen.row.name) == (other, "colours native (other)")

    set_hardware(other, "another")
    assert cli("pick", copy, other).code == 0
    for term in ("p50<=40ms", "AP>=10"):
        outcome = cli("pick", copy, other, "--budget", term)
        assert (outcome.code, "across hardware" in outcome.err) == (2, True)

    run_cli("--detector", "plain", "--limit", 12)
    with pytest.raises(detbench.DetbenchError, match="the images differ"):
        detbench.pick([copy, "run"])


def test_a_gpu_and_its_own_machines_cpu_rank_together(copy):
    set_latencies(copy, 60, 60, 20, 20)
    processor = detbench.open_run(copy).rows[0].execution.hardware
    edit_row(copy, 3, execution={"hardware": f"{processor} + a GPU"})
    set_calls(copy, 3, [20] * 40)
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["rows"][2]["setting"]["device"] = "cuda"
    (copy / "manifest.json").write_text(json.dumps(manifest))
    assert detbench.pick(f"{copy}:1", f"{copy}:3", budget="p50<=30ms").row.number == 3


def test_the_printed_code_applies_the_thresholds(cli, finished_run, painted):
    arguments = "pick", f"{finished_run}:4", "--budget", "recall[class=red]>=0.5"
    threshold = json.loads(cli(*arguments, "--json").out)["threshold"]
    found = printed_detections(cli(*arguments), painted / "0-0.png")
    shipped = printed_detections(cli(*arguments), painted / "0-0.png", "shipped")
    least = [threshold["by_class"]["red"], threshold["score"], threshold["score"]]
    pairs = zip(found.scores.tolist(), found.labels, strict=True)
    assert shipped.scores.tolist() == [score for score, label in pairs if score >= least[label]]
    assert len(shipped) < len(found)


def test_the_printed_code_loads_that_row(cli, finished_run, painted):
    found = printed_detections(cli("pick", f"{finished_run}:4"), painted / "0-0.png")
    stored = pd.read_parquet(finished_run / "rows/4/predictions.parquet").query("image_id == 0")
    assert found.scores.tolist() == stored["score"].tolist()


def test_a_row_keeps_its_recipe_when_the_file_is_swept_again(cli, run_cli, copy, painted):
    cli("sweep", f"{copy}:3", "--method", "merge", "--iou", 0.5, "--goal", "recall>=0.9")
    recipe = copy / "rows/3/recipe.toml"
    measured_with = recipe.read_text()
    run_cli("--detector", "blurry", "--nms", recipe)
    cli("sweep", f"{copy}:3", "--method", "none", "--goal", "recall>=0.1", "--per-class")
    assert recipe.read_text() != measured_with

    found = printed_detections(cli("pick", "run"), painted / "0-0.png")
    stored = pd.read_parquet("run/rows/1/predictions.parquet").query("image_id == 0")
    assert found.xyxy[:, 0].tolist() == stored["x"].tolist() != []
    recipe.unlink()
    added = detbench.run(add_to="run", detector="colours")
    assert added.rows[1].execution.recipe.as_toml() == measured_with


def test_weights_that_were_overwritten_since_are_named(cli, painted):
    Path("names.txt").write_text("red\ngreen\nblue")
    detbench.run(detector="colours=names.txt", plugin=COLOUR_PLUGIN, data=painted, limit=4, out="a")
    assert "has changed" not in cli("pick", "a").text
    Path("names.txt").write_text("blue\ngreen\nred")
    assert "names.txt has changed since this was measured" in cli("pick", "a").text


def test_the_fastest_is_the_fastest_per_image(run_cli):
    run_cli("--detector", "colours", "--batch", "1,4")
    set_latencies("run", 10, 20)
    assert detbench.pick("run", budget="AP>=10").row.setting.batch == 4


def test_pick_states_its_rule_and_carries_caveats_and_the_swept_threshold(cli, run_cli):
    Path("partly.txt").write_text("red\ngreen\nblues")
    run_cli("--detector", "colours=partly.txt", "--threads", "1,2")
    set_latencies("run", 20, 10)
    outcome = cli("pick", "run")
    assert "Ship row 2, colours 2 threads. Of 2 rows, 2 share the best AP" in outcome.text
    for text in (outcome.text, cli("compare", "run:1", "run:2").text):
        assert "scores 0 on: blue" in text
    [swept] = detbench.sweep("run:2", method="none", goal="recall>=0.5")
    assert f"threshold {swept.record.points[0].threshold:.3f}" in cli("pick", "run").text


def test_rivals_come_with_the_images_that_would_tell_them_apart(cli, finished_run):
    [rival] = detbench.pick(f"{finished_run}:colours").rivals
    value, low, high = rival.ap_change
    standard_error = (high - low) / 2 / 1.96
    assert 40 + rival.more_images == pytest.approx(40 * (2.8 * standard_error / value) ** 2)
    assert "more images would tell" in cli("pick", f"{finished_run}:colours").text
