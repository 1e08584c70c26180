from pathlib import Path

import pandas as pd
import pytest

import detbench
from helpers.runs import chunk_files, write_plugin
from helpers.scenes import COLOUR_PLUGIN, paint_dataset


def settings_of(run, *columns):
    return [tuple(line) for line in detbench.read_results(run)[list(columns)].to_numpy()]


def test_only_new_rows_are_measured_and_they_inherit_the_rest(cli, copy):
    before, written = detbench.read_results(copy), chunk_files(copy, "repeat1")
    times = [file.stat().st_mtime_ns for file in written]
    outcome = cli("run", "--add-to", copy, "--detector", "blurry,plain", "--nms", "native")
    assert (outcome.code, "Plan: 1 row" in outcome.err) == (0, True)
    assert cli("run", "--add-to", copy, "--detector", "colours", "--batch", 2).code == 0
    assert settings_of(copy, "row", "detector", "runtime", "batch", "nms", "images")[4:] == [
        (5, "plain", "own", 1, "native", 40),
        (6, "colours", "numpy", 2, "native", 40),
        (7, "colours", "numpy", 2, "none", 40),
    ]
    pd.testing.assert_frame_equal(detbench.read_results(copy)[:4], before, check_exact=True)
    assert [file.stat().st_mtime_ns for file in written] == times
    assert "Plan: 0 rows" in cli("run", "--add-to", copy, "--batch", 1, "--nms", "native").err
    assert (copy / "results.md").read_text().count("detbench run") == 4


def test_more_repeats_add_to_the_same_rows(run_cli, cli):
    run_cli("--detector", "colours", "--no-timing", "--limit", 12)
    untimed = detbench.open_run("run").rows[0]
    for repeats in (1, 2):
        assert cli("run", "--add-to", "run", "--repeats", repeats).code == 0
        [row] = detbench.open_run("run").rows
        calls = 12 + 24 * (repeats - 1)  # a later repeat also times as many spare images
        assert (row.latency.samples, row.accuracy.ap) == (calls, untimed.accuracy.ap)


def test_a_run_keeps_one_set_of_data_wherever_it_moves(run_cli, cli):
    paint_dataset(Path("set"), 6)
    run_cli("--detector", "plain", "--data", "set")
    other = paint_dataset(Path("other"), 6, seed=1)
    for flags in (["--data", other], ["--limit", 3], ["--classes", "red"]):
        outcome = cli("run", "--add-to", "run", "--detector", "colours", *flags)
        assert (outcome.code, "A run keeps one set of data" in outcome.err) == (2, True)
    Path("set").rename("moved")
    assert cli("run", "--add-to", "run", "--detector", "colours", "--data", "moved").code == 0
    assert settings_of("run", "detector", "status") == [("plain", "ok"), ("colours", "ok")]


TAKES_OPTIONS = """
    SPEC = {"options": ("classes", "token")}

    class Mine(detbench.Detector):
        class_names = NAMES

        def __init__(self, options):
            self.classes = int(options.options["classes"])
            print("Signing in with", options.options.get("token"))
            if options.options.get("token", "hunter2") != "hunter2":
                raise ValueError(f"{options.options['token']} is refused")

        def predict(self, images):
            return [found[found.labels < self.classes] for found in map(rectangles, images)]
"""


def test_options_reach_the_plugin_and_are_part_of_the_setting(cli, painted):
    common = "--plugin", write_plugin(TAKES_OPTIONS), "--data", painted, "--detector", "mine"
    cli("run", *common, "--option", "classes=1", "--out", "run")
    assert cli("run", "--add-to", "run", "--option", "classes=1", "--option", "classes=3").code == 0
    first, second = detbench.open_run("run").rows
    assert (second.name, second.setting.options) == ("mine classes=3", {"classes": "3"})
    assert (first.accuracy.ap.value, second.accuracy.ap.value) == pytest.approx((1 / 3, 1))
    assert "options={'classes': '1'}" in cli("pick", "run:classes=1").out
    assert "the setting option" in cli("run", "--resume", "run", "--option", "classes=2").err
    assert "Did you mean 'classes'" in cli("run", *common, "--option", "clases=1").err
    assert "KEY=VALUE" in cli("run", *common, "--option", "classes").err
    assert cli("plugin", "check", "mine", *common[:4], "--option", "classes=3").code == 0


def test_a_secret_is_passed_but_never_stored_or_shown(cli, painted, monkeypatch):
    Path("a.toml").write_text("option = { classes = 3, token = 'env:MY_TOKEN' }\nlimit = 4")
    command = "run", "a.toml", "--plugin", write_plugin(TAKES_OPTIONS), "--detector", "mine"
    assert "MY_TOKEN is not set" in cli(*command, "--data", painted, "--out", "unset").err
    for secret, code in ("hunter2", 0), ("swordfish", 1):
        monkeypatch.setenv("MY_TOKEN", secret)
        outcome = cli(*command, "--data", painted, "--out", out := f"run{code}")
        files = b"".join(file.read_bytes() for file in Path(out).rglob("*") if file.is_file())
        assert outcome.code == code
        assert secret.encode() not in files + outcome.text.encode()
        assert "Signing in with env:MY_TOKEN" in Path(out, "cells/1/worker.log").read_text()


def test_an_option_goes_only_to_the_detectors_that_take_it(painted):
    plugins = [write_plugin(TAKES_OPTIONS), COLOUR_PLUGIN]
    option = {"classes": 3, "other": ["a", "b"]}
    run = detbench.run(detector="mine,plain", plugin=plugins, option=option, data=painted, limit=2)
    assert [list(row.setting.options.values()) for row in run.rows] == [
        ["3"],
        ["3", "a"],
        ["3", "b"],
    ]
