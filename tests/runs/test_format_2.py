"""The folder in format-2 was written by release 0.2.0, and must keep opening.

Its absolute paths were made relative afterwards, and its page and its list of imports were removed.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import detbench
from detbench.runs.table import read_published
from helpers.scenes import COLOUR_PLUGIN, paint_dataset

STORED = Path(__file__).with_name("format-2")


@pytest.fixture(autouse=True)
def old_folder(in_scratch_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def assert_keeps_its_figures_budget_and_goal():
    stored = read_published(STORED / "searched/results.csv")
    now = detbench.read_results("searched")[stored.columns][: len(stored)]
    pd.testing.assert_frame_equal(now, stored, check_exact=True)
    decision = detbench.pick("searched")
    assert (decision.row.number, decision.budget.texts) == (1, ["p50<=1s"])
    assert decision.threshold.goal.terms.texts == ["recall>=0.8"]


def test_every_command_that_reads_runs_opens_it(cli):
    assert_keeps_its_figures_budget_and_goal()
    assert "Its NMS sweep" in detbench.report("searched").read_text()
    assert cli("compare", "searched", "searched", "--max-ap-drop", 0).code == 0
    assert cli("sweep", "searched:2", "--method", "greedy").code == 0
    assert_keeps_its_figures_budget_and_goal()


def test_it_takes_new_rows_beside_its_own():
    paint_dataset(Path("painted"), 16)
    run = detbench.run(add_to="searched:1", plugin=COLOUR_PLUGIN, detector="blurry", size=128)
    assert [row.status for row in run.rows] == ["ok"] * 3
    assert json.loads(Path("searched/manifest.json").read_text())["format"] == 3
    assert_keeps_its_figures_budget_and_goal()


def test_a_failed_download_that_was_stored_as_a_weights_caveat_is_read_as_a_download():
    path = Path("searched/rows/1/outcome.json")
    texts = "Cannot fetch example.pt (offline).", "Its weights are in half precision."
    caveats = [{"kind": "weights", "text": text} for text in texts]
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"status": "untrained", "caveats": caveats})
    )
    row = detbench.open_run("searched").rows[0]
    assert [caveat.kind for caveat in row.caveats] == ["download", "weights"]
