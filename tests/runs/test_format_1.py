"""The folders in format-1 were written by release 0.1.0, and must keep opening."""

import hashlib
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import detbench
from detbench.runs.table import read_published
from helpers.scenes import COLOUR_PLUGIN

STORED = Path(__file__).with_name("format-1")


@pytest.fixture(autouse=True)
def old_folders(in_scratch_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def assert_keeps_its_figures(run, rows=slice(None)):
    stored = read_published(STORED / run / "results.csv")
    now = detbench.read_results(run)[stored.columns][: len(stored)]
    pd.testing.assert_frame_equal(now.iloc[rows], stored.iloc[rows], check_exact=True)


@pytest.mark.parametrize("run", ["repeats", "mixed"])
def test_every_command_that_reads_runs_opens_it(cli, run):
    assert_keeps_its_figures(run)
    assert cli("report", run).code == 0
    assert "Its NMS sweep" in Path(run, "report.html").read_text()
    assert cli("compare", f"{run}:blurry", f"{run}:blurry", "--max-ap-drop", 0).code == 0
    assert [cli(command, run).code for command in ("pick", "sweep")] == [0, 0]
    scored = [row for row in detbench.open_run(run).rows if row.is_scored]
    assert [row.evaluate().metrics["AP"] for row in scored] == pytest.approx(
        [row.accuracy.ap.value for row in scored]
    )
    for name in ("manifest.json", "results.csv"):
        assert Path(run, name).read_bytes() == (STORED / run / name).read_bytes()


def test_its_raw_times_still_serve_a_gate():
    assert detbench.compare("repeats:2", "repeats:2", max_latency_rise=30).verdict == "pass"
    assert detbench.compare("repeats:2", "repeats:1").pairs[0].latency_change.low > 1


def test_a_sweep_finds_what_that_release_found():
    stored = detbench.open_run("mixed").rows[0].stored.sweep()
    [again] = detbench.sweep("mixed:1", method="merge,diou", iou=0.5)
    assert [trial.ap for trial in again.record.trials] == [trial.ap for trial in stored.trials]


def test_a_row_has_the_recipe_that_it_was_measured_with(cli):
    Path("recipe.toml").write_text("method = 'none'")
    expected = detbench.Recipe("soft-gaussian", 0.5, 0.1, None, 0.3, {"red": 0.3})
    assert detbench.open_run("mixed").rows[1].setting.recipe == expected
    assert "sigma=0.3, class_floors={'red': 0.3}" in cli("pick", "mixed:2").out


def test_resuming_measures_only_its_unfinished_rows(cli):
    outcome = cli("run", "--resume", "mixed", "--plugin", COLOUR_PLUGIN)
    assert (outcome.code, "Plan: 2 rows" in outcome.err) == (1, True)
    assert detbench.read_results("mixed")["status"][4:6].tolist() == ["failed", "skipped"]
    assert_keeps_its_figures("mixed", [0, 1, 2, 3, 6, 7, 8])


def test_it_takes_new_rows_beside_its_own(cli):
    # As if that release had run today's test plugin.
    manifest = json.loads(Path("mixed/manifest.json").read_text())
    digest = hashlib.sha256(COLOUR_PLUGIN.read_bytes()).hexdigest()
    manifest["file_sha256"]["colour_plugin.py"] = digest
    Path("mixed/manifest.json").write_text(json.dumps(manifest))
    flags = "--plugin", COLOUR_PLUGIN, "--detector", "blurry,colours", "--threads", 2
    assert cli("run", "--add-to", "mixed", *flags).code == 0
    assert_keeps_its_figures("mixed")
    added = detbench.open_run("mixed").rows[9:]
    assert [(row.setting.detector, row.execution.recipe.sigma) for row in added] == [
        ("colours", 0.5),
        ("colours", 0.3),
    ]
    assert [cli(command, "mixed").code for command in ("pick", "sweep", "report")] == [0] * 3
    assert cli("compare", "mixed:1", "mixed:10", "--max-ap-drop", 0).code == 0
