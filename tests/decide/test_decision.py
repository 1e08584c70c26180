"""The decision, its threshold, and the bundle and gate that follow from them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import detbench
from detbench.runs import runner
from helpers.graded import write_model
from helpers.runs import edit_row, set_calls, set_latencies, write_plugin
from helpers.scenes import COLOUR_PLUGIN, paint_dataset


@pytest.fixture(scope="module")
def measured(tmp_path_factory, graded):
    """Row 1 has tight boxes. Row 2's are so loose that some miss."""
    folder = tmp_path_factory.mktemp("measured")
    models = [write_model(folder / "tight.onnx"), write_model(folder / "loose.onnx", 11)]
    return detbench.run(detector=models, **graded, out=folder / "run").folder


@pytest.fixture
def run(measured):
    return Path(shutil.copytree(measured, "run"))


def bundle_of(source, **keywords):
    shutil.rmtree("shipped", ignore_errors=True)
    folder = detbench.export(source, out="shipped", **keywords)
    return json.loads((folder / "bundle.json").read_text())


def scores_from(*arguments, **keywords):
    shutil.rmtree("seen", ignore_errors=True)
    found = json.loads(detbench.predict(*arguments, out="seen", **keywords).path.read_text())
    return pd.DataFrame(found["annotations"])


def test_a_recall_term_alone_ranks_by_precision_and_not_by_speed(run):
    set_latencies(run, 50, 5)
    assert detbench.pick(run, budget="recall>=0.3").row.number == 1
    assert detbench.pick(run, budget="precision>=0.3").row.number == 1
    assert detbench.pick(run, budget="recall>=0.3,precision>=0.3").row.number == 2


def test_an_unreachable_term_says_the_most_that_can_be_reached(cli, run):
    outcome = cli("pick", f"{run}:2", "--budget", "recall>=0.99")
    most = 100 * detbench.open_run(run).rows[1].evaluate().recall[0, :, 0, -1]
    reached = float(outcome.text.partition("any threshold reaches is ")[2].partition(",")[0])
    assert (outcome.code, "at a precision of" in outcome.text) == (1, True)
    assert most.min() <= reached <= most.max()


def test_an_unproven_row_is_chosen_and_the_best_proven_one_is_named(cli, run):
    set_latencies(run, 50, 5)
    term = f"AP>={100 * detbench.open_run(run).rows[1].accuracy.ap.value - 0.1:.1f}"
    outcome = cli("pick", run, "--budget", term)
    assert (outcome.code, f"Unproven: {term}. Ship row 2" in outcome.text) == (0, True)
    assert "best proven alternative is row 1" in outcome.text
    assert json.loads(cli("pick", run, "--budget", term, "--json").out)["unproven"] == [term]


def test_the_bundle_gives_the_precision_that_was_asked_for(run, graded):
    bundle = bundle_of(f"{run}:1", budget="precision>=0.9,recall[class=Red]>=0.8")
    assert set(bundle["terms"].values()) <= {"proven", "unproven"}
    boxes = scores_from("shipped", graded["data"])
    kept = detbench.open_run(run).rows[0].evaluate()
    own = bundle["threshold"]["by_class"]["red"]
    thresholds = np.where(kept.predictions.label == 0, own, bundle["threshold"]["score"])
    is_kept = kept.predictions.scores >= thresholds
    assert len(boxes) == is_kept.sum()
    assert (kept.partners[is_kept] >= 0).mean() == bundle["threshold"]["precision"] >= 0.9
    assert "AP is measured before" in Path("shipped/README.md").read_text()


def test_a_goal_that_cannot_be_met_is_refused_and_offers_no_export(cli, run):
    cli("sweep", f"{run}:2", "--method", "greedy", "--goal", "recall>=0.999")
    outcome = cli("export", f"{run}:2", "--out", "shipped")
    assert (outcome.code, "the most recall" in outcome.text) == (1, True)
    assert "detbench export" not in cli("pick", f"{run}:2").text


def test_a_row_from_a_swept_recipe_ships_its_threshold_and_predict_can_lower_it(run, graded):
    [swept] = detbench.sweep(f"{run}:1", method="greedy", goal="recall>=0.5", per_class=True)
    again = detbench.run(
        detector=swept.row.setting.weights, nms=swept.recipe_path, **graded, out="again"
    )
    threshold = bundle_of(again)["threshold"]
    assert (threshold["by_class"], threshold["terms"]) == (
        swept.threshold.by_class,
        ["recall>=0.5"],
    )
    assert len(scores_from("shipped", graded["data"], threshold=0.1)) > 1.3 * len(
        scores_from("shipped", graded["data"])
    )


def test_better_nms_from_a_sweep_is_measured_and_shipped_with_the_sweeps_threshold(graded):
    in_every_class = (0.95 + 0.05 * np.eye(3)).tolist()  # which only agnostic NMS undoes
    model = write_model("model.onnx", identity=in_every_class)
    detbench.run(detector=model, **graded, out="run")
    [swept] = detbench.sweep("run", method="agnostic", iou=0.5, goal="precision>=0.9")
    assert detbench.pick("run").threshold.score == swept.threshold.score
    for _ in range(2):
        assert bundle_of("run")["threshold"]["score"] == swept.threshold.score
        assert detbench.load_detector("shipped").recipe.method == "agnostic"
    assert detbench.pick("run").row.setting.nms == "agnostic:0.5"


def test_a_retrained_model_replaces_its_old_rows_in_the_verdict_and_the_gate(cli, graded):
    detbench.search(detector=write_model("m.onnx"), **graded, budget="p50<=1s", out="s")
    shutil.copytree("s", "before")
    winner = detbench.pick("s").row.number
    detbench.run(add_to=f"s:{winner}", detector=write_model("other.onnx", 6))
    outcome = cli("compare", "before", "s", "--max-ap-drop", 1)
    assert (outcome.code, "best new model" in outcome.text) == (1, True)
    write_model("m.onnx", 9)
    detbench.run(add_to=f"s:{winner}")
    assert detbench.pick("s").row.label.detector == "other.onnx"
    assert "have been replaced since" in Path("s/results.md").read_text()
    assert detbench.compare("before", "s", max_ap_drop=1).verdict == "regression"


def test_the_gate_sees_a_bundles_own_threshold(cli, run, graded):
    bundle = bundle_of(f"{run}:1", budget="recall>=0.8")
    shutil.copytree("shipped", "strict")
    bundle["threshold"]["score"] = 0.95
    Path("strict/bundle.json").write_text(json.dumps(bundle))
    detbench.run(detector="shipped,strict", **graded, no_timing=True, out="both")
    outcome = cli("compare", "both:1", "both:2", "--max-ap-drop", 0.5, "--if-unsure", "pass")
    assert (outcome.code, "drop in recall at the shipped threshold" in outcome.text) == (1, True)
    assert cli("compare", f"{run}:1", "both:1", "--max-ap-drop", 0).code == 0


def test_if_unsure_passes_a_wide_interval_but_no_blocked_comparison(cli, run, finished_run):
    [pair] = detbench.compare(f"{run}:1", f"{run}:2").pairs
    gate = "--max-ap-drop", -100 * pair.ap_change.value
    unsure = cli("compare", f"{run}:1", f"{run}:2", *gate)
    assert (unsure.code, f"rule out is {-100 * pair.ap_change.low:.1f}" in unsure.text) == (3, True)
    assert cli("compare", f"{run}:1", f"{run}:2", *gate, "--if-unsure", "pass").code == 0
    assert cli("compare", f"{run}:1", f"{finished_run}:1", *gate, "--if-unsure", "pass").code == 3
    assert cli("compare", run, run, "--if-unsure", "maybe").code == 2


def test_a_bundles_tiles_can_be_turned_off(graded):
    tiled = detbench.run(detector=write_model("m.onnx"), **graded, tile=100, limit=8, out="tiled")
    detbench.export(tiled, out="shipped")
    run = detbench.run(detector="shipped", **graded, tile=0, limit=8, no_timing=True, out="plain")
    assert detbench.run(resume=run).table["tile"].isna().all()
    assert isinstance(detbench.load_detector("shipped", tile=0), detbench.StagedDetector)
    assert not isinstance(detbench.load_detector("shipped"), detbench.StagedDetector)


def test_a_row_that_finds_nothing_or_cannot_be_a_bundle_is_not_offered(cli, copy):
    text = cli("pick", copy).text
    assert ("detbench export" in text, "cannot be a bundle" in text) == (False, True)
    for number in range(1, 5):
        edit_row(copy, number, accuracy={"ap": detbench.Interval(0.0, 0.0, 0.0)})
    outcome = cli("pick", copy)
    assert (outcome.code, "Ship nothing" in outcome.text) == (1, True)


def test_a_file_of_predictions_gets_a_threshold_for_one_class(cli, test_data):
    data = test_data / "coco-val-150"
    file = f"predictions={data / 'detr-resnet-50.predictions.json'}"
    detbench.run(detector=file, data=data, group="none", out="run")
    outcome = cli("pick", "run", "--budget", "recall[class=person]>=0.7")
    assert "recall[class=person]>=0.7 is proven" in outcome.text
    assert ("for person" in outcome.text, "Classes are sparse" in outcome.text) == (True, True)


def test_a_small_set_borrows_training_images_to_prove_a_tail(cli):
    paint_dataset(Path("data/val"), 40)
    common = "--plugin", COLOUR_PLUGIN, "--detector", "colours", "--group", "none"
    cli("run", *common, "--data", "data/val/labels.json", "--out", "alone")
    assert "they need no labels" in cli("pick", "alone", "--budget", "p95<=60s").text

    paint_dataset(Path("data/train"), 100, seed=1)
    cli("run", *common, "--data", "data", "--out", "run")
    outcome = cli("pick", "run", "--budget", "p95<=60s")
    assert (outcome.code, "0 of 40 calls on 40 distinct images" in outcome.text) == (0, True)
    assert cli(*outcome.text.partition("To prove it: detbench ")[2].split()[:5]).code == 0
    assert detbench.pick("run", budget="p95<=60s").unproven == []
    assert detbench.pick("run", budget="p99<=60s").unproven == ["p99<=60s"]
    found = detbench.search(
        plugin=COLOUR_PLUGIN, detector="plain", data="data", size=64, budget="p95<=60s", out="s"
    )
    assert (found.decision.unproven, len(set(found.row.timing.images))) == ([], 140)


def test_a_setting_that_was_slow_on_a_busy_machine_is_timed_again(cli, painted, monkeypatch):
    plugin = write_plugin("""
        import os, time
        from detbench.core.machine import Load
        class Mine(detbench.Detector):
            class_names = NAMES
            def __init__(self, options):
                if os.path.exists("busy"):
                    Load.now = lambda: Load(time.monotonic(), 999 * time.monotonic())
            def predict(self, images):
                time.sleep(0.1 * os.path.exists("busy"))
                return [rectangles(image) for image in images]
    """)
    monkeypatch.setattr(runner, "RETIMINGS", 1)
    Path("busy").touch()
    flags = "--plugin", plugin, "--plugin", COLOUR_PLUGIN, "--data", painted, "--size", 64
    flags += "--device", "cpu", "--nms", "native", "--budget", "p50<=50ms"
    outcome = cli("search", *flags, "--detector", "mine,blurry", "--out", "s")
    assert detbench.pick("s").row.setting.detector == "blurry"
    assert re.search(r"timing of rows? 1\b.* was disturbed", outcome.text)
    Path("busy").unlink()
    again = outcome.text.partition("machine is quiet: detbench ")[2].split()[:3]
    assert "Ship row 1, mine" in cli(*again).text


def test_a_fast_model_whose_timing_drifted_is_proven_under_a_loose_limit(run):
    set_calls(run, 1, np.linspace(0.1, 0.3, 90))
    edit_row(run, 1, latency={"flags": ("drifting",)})
    decision = detbench.pick(run, budget="p50<=1s")
    assert (decision.row.number, decision.unproven) == (1, [])
