import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import detbench
from detbench.metrics.cross_check import CrossCheck
from detbench.runs import scoring
from detbench_plugins import detectors
from helpers.runs import write_plugin
from helpers.scenes import COLOUR_PLUGIN, paint_dataset

STAGES = [f"{stage}_ms" for stage in ("preprocess", "network", "decode", "nms", "finish")]


def test_a_row_is_the_score_of_what_predict_gives(finished_run, painted):
    dataset = detbench.load_dataset(painted)
    detector = detbench.load_detector("blurry", plugins=[COLOUR_PLUGIN])
    collector = detbench.Collector(dataset, detector.class_names)
    images = [detbench.read_image(dataset.path_of(at)) for at in range(len(dataset))]
    collector.add(dataset.image_ids, detector.predict(images))
    expected = detbench.evaluate(dataset, collector.predictions()).metrics
    row = detbench.read_results(finished_run).iloc[2]
    assert {name: None if pd.isna(row[name]) else row[name] for name in expected} == expected
    assert 0 < row["AP_low"] < row["AP"] < row["AP_high"] < 1
    assert row["cross_check_gap"] <= 1e-9


def test_stages_add_up_and_recipes_share_the_network_pass(finished_run):
    first, second = (pd.read_csv(finished_run / f"rows/{row}/timings.csv") for row in (1, 2))
    assert first["image"].tolist() != sorted(first["image"]) == list(range(40))
    np.testing.assert_allclose(first[STAGES].sum(axis=1), first["total_ms"])
    assert first["network_ms"].equals(second["network_ms"])
    assert not first["nms_ms"].equals(second["nms_ms"])
    assert detbench.read_results(finished_run)["p50_ms"][0] == pytest.approx(
        first["total_ms"].median()
    )


def test_stored_files_serve_detbench_evaluate(cli, finished_run):
    outcome = cli(
        "evaluate",
        finished_run / "dataset.json",
        finished_run / "rows/3/predictions.parquet",
        "--json",
    )
    assert json.loads(outcome.out)["metrics"]["AP"] == detbench.read_results(finished_run)["AP"][2]


def test_the_matrix_its_skips_and_its_table(run_cli):
    outcome = run_cli(
        "--detector",
        "colours,plain,absent",
        "--precision",
        "fp32,fp16",
        "--batch",
        "1,3",
        "--nms",
        "native,deploy",
        "--limit",
        20,
    )
    table = detbench.read_results("run")
    assert outcome.code == 0
    assert "Plan: 24 rows" in outcome.err
    assert max(map(len, outcome.out.splitlines())) <= 100
    done = table[table["status"] == "ok"]
    assert done[["detector", "batch", "nms"]].to_numpy().tolist() == [
        ["colours", 1, "native"],
        ["colours", 1, "deploy"],
        ["colours", 3, "native"],
        ["colours", 3, "deploy"],
        ["plain", 1, "native"],
        ["plain", 3, "native"],
    ]
    assert done["score_floor"].tolist()[:2] == [0.05, 0.25]
    assert done["samples"].tolist()[:3] == [20, 20, 6]
    assert done["p50_ms"].isna().tolist() == (done["batch"] == 3).tolist()
    assert done["AP"].iloc[0] == done["AP"].iloc[2]
    assert set(table["status"]) == {"ok", "skipped"}
    assert "pip install '.[more]'" in table["note"].iloc[-1]


def test_repeats_alternate_and_threads_are_set_before_imports(run_cli, monkeypatch):
    monkeypatch.setenv("EXPECTED_THREADS", "3")
    outcome = run_cli("--detector", "threads,plain", "--threads", 3, "--repeats", 2, "--limit", 10)
    order = [line.split("]")[0] for line in outcome.err.splitlines() if line.endswith("done")]
    assert order == ["[1/2, repeat 1", "[2/2, repeat 1", "[1/2, repeat 2", "[2/2, repeat 2"]
    assert (
        detbench.read_results("run")[["threads", "samples", "repeats"]].to_numpy().tolist()
        == [[3, 30, 2]] * 2
    )


def test_weights_that_cannot_be_had(run_cli, monkeypatch):
    monkeypatch.setattr(detectors, "catalogue", dict)  # which leaves the test plugin's
    assert run_cli().code == 0
    [row] = detbench.read_results("run").to_dict("records")
    assert (row["status"], row["images"], row["network_ms"] > 0) == ("untrained", 10, True)
    assert np.isnan([row["AP"], row["p50_ms"], row["images_per_s"]]).all()
    assert "127.0.0.1:9/colours.txt" in row["note"]
    assert str(detbench.cache_folder()) in row["note"]
    assert [caveat.kind for caveat in detbench.open_run("run").rows[0].caveats] == ["download"]

    assert run_cli("--detector", "remote,remote=untrained", "--out", "named").code == 1
    assert detbench.read_results("named")["status"].tolist() == ["failed", "untrained"]

    run_cli("--detector", "remote=untrained", "--tile", 64, "--out", "tiled")
    assert detbench.read_results("tiled")["status"].tolist() == ["skipped"]


def test_without_coco_the_sample_stands_in_and_runs_never_overwrite(cli):
    for _ in range(2):
        outcome = cli(
            "run",
            "--plugin",
            COLOUR_PLUGIN,
            "--detector",
            "plain",
            "--map",
            "person=red",
            "--limit",
            2,
        )
    assert "(DETBENCH_OFFLINE is set)" in outcome.err.partition("Without COCO")[0]
    for shown in (
        outcome.text,
        *(Path("results/latest", n).read_text() for n in ("results.md", "report.html")),
    ):
        assert "sample is a smoke test" in shown
    runs = sorted(Path("results").glob("2*"))
    assert len(runs) == 2
    assert Path("results/latest").resolve() == runs[1].resolve()
    assert cli("run", "--out", runs[0]).code == 2


def test_classes_go_by_name(run_cli):
    Path("turned.txt").write_text("BLUE\ngreen\nRed")
    Path("partly.txt").write_text("red\ngreen\nblues")
    Path("other.txt").write_text("cat\ndog\nfox")
    run_cli("--no-timing", "--detector", "colours=turned.txt,colours=partly.txt,colours=other.txt")
    table, per_class = detbench.read_results("run"), pd.read_csv("run/per_class.csv")
    assert (per_class["AP50"] > 0.9).tolist() == [False, True, False, True, True, False]
    assert "scores 0 on: blue" in table["note"][1]
    assert (table["status"][2], "No class in common" in table["note"][2]) == ("failed", True)


def test_a_config_file_and_a_predictions_row(cli, painted, finished_run):
    Path("conf").mkdir()
    shutil.copy(finished_run / "rows/1/predictions.parquet", "conf/found.parquet")
    Path("conf/a.toml").write_text(
        f"data = '{painted}'\ndetector = 'predictions=found.parquet'\nlimit = 5"
    )
    assert cli("run", "conf/a.toml", "--limit", 12, "--out", "run").code == 0
    [row] = detbench.read_results("run").to_dict("records")
    assert (row["images"], row["AP"] > 0.9, np.isnan(row["p50_ms"])) == (12, True, True)
    Path("conf/b.toml").write_text("threads = [0]")
    assert "b.toml: threads" in cli("run", "conf/b.toml").err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--detector", "colour"], "Did you mean 'colours'"),
        (["--detector", "colours=missing.pt"], "missing.pt: no such file"),
        (["--detector", "missing.pt"], "missing.pt: no such file"),
        (["--detector", __file__], "is of no known kind"),
        (["--device", "cuda:99"], "No device 'cuda:99'"),
        (["--precision", "fp8"], "Unknown precision"),
        (["--nms", "greedy:2"], "from 0 to 1"),
        (["--batch", "0"], "--batch"),
        (["--classes", "pink"], "no class 'pink'"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(run_cli, arguments, words):
    outcome = run_cli("--detector", "plain", *arguments)
    assert (outcome.code, words in outcome.err, Path("run").exists()) == (2, True, False)


def test_a_bad_image_is_named_before_the_work(run_cli, tmp_path):
    image = paint_dataset(tmp_path / "set", 5) / "0-3.png"
    image.write_bytes(image.read_bytes()[:100])
    outcome = run_cli("--detector", "plain", "--data", "set")
    assert (outcome.code, "0-3.png" in outcome.err, Path("run").exists()) == (2, True, False)


def test_scored_images_may_not_calibrate(run_cli, painted):
    shutil.copytree(painted, "copies")
    outcome = run_cli("--detector", "colours", "--precision", "int8", "--calibration", "copies")
    assert (outcome.code, "also scored" in outcome.err) == (2, True)


def test_a_gap_to_pycocotools_fails_the_row(run_cli, monkeypatch):
    monkeypatch.setattr(
        scoring, "cross_check_within", lambda evaluation, seconds: CrossCheck(1e-8, 2)
    )
    assert run_cli("--detector", "plain", "--limit", 2).code == 1
    assert "Differs from pycocotools" in detbench.read_results("run")["note"][0]


def test_a_staged_detectors_own_predict_is_what_is_scored(cli, painted):
    plugin = write_plugin("""
        SPEC = {"runtime": "as-is"}

        class Mine(Colours):
            def __init__(self, options):
                super().__init__(1, options)

            def predict(self, images):
                return [found[found.labels == 0] for found in super().predict(images)]
    """)
    run = detbench.run(detector="mine", plugin=plugin, data=painted, nms="native,none", out="run")
    native, without_nms = (row.stored.predictions() for row in run.rows)
    assert set(native.label) == {0}
    assert len(without_nms) > 3 * len(native)
    assert run.rows[0].accuracy.metrics["AP50"] == pytest.approx(1 / 3)
    assert run.rows[0].latency.p50.is_known
    assert cli("sweep", "run").code == 2  # a replay would leave that predict out


def test_a_recipe_that_does_not_suit_costs_only_its_row(run_cli):
    Path("cats.toml").write_text("class_floors = { cat = 0.5 }")
    outcome = run_cli("--detector", "colours", "--nms", "cats.toml,native", "--limit", 4)
    assert detbench.read_results("run")["status"].tolist() == ["failed", "ok"]
    assert "unknown classes: ['cat']" in outcome.text
