import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import detbench
from detbench.decide.decision import decide
from detbench.reports.verdict import verdict_on
from helpers.graphs import write_graph
from helpers.scenes import COLOURS, paint_dataset

PLUGIN = Path(__file__).parents[1] / "helpers/sized_plugin.py"
BUDGET = "p50<=25ms"  # only 1024 pixels take longer


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return paint_dataset(tmp_path_factory.mktemp("data"), 80)


@pytest.fixture(scope="module")
def found(tmp_path_factory, data):
    return detbench.search(
        plugin=PLUGIN,
        detector="sized,crashes",
        data=data,
        group="none",
        device="cpu",
        size=[256, 384, 1024, 1280],
        budget=BUDGET,
        out=tmp_path_factory.mktemp("found") / "run",
    )


def chunks(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).glob("cells/*/[br]*")}


def test_the_winner_is_proved_and_every_other_row_has_its_reason(found):
    small, best, large, larger = (r for r in found.run.rows if r.setting.detector == "sized")
    assert found.row is best
    assert (best.images, best.latency.repeats, best.latency.samples) == (80, 3, 96)
    assert best.accuracy.ap.value == best.evaluate().metrics["AP"]
    table = found.run.table.set_index("row")
    for row, images, words in (small, 32, "Not ahead of"), (large, 0, "Over"), (larger, 0, "Over"):
        assert (row.status, row.images, row.accuracy.ap.is_known) == ("dropped", images, False)
        assert words in table.note[row.number]
    assert not larger.stored.chunk_folder.exists()
    assert {r.status for r in found.run.rows if r.setting.detector == "crashes"} == {"failed"}


def test_the_verdict_says_why_a_whole_detector_was_dropped(found):
    winner, beaten = found.row, found.run.rows[0]
    rows = [winner, replace(beaten, label=beaten.label._replace(detector="other"))]
    line = verdict_on(rows, decide(rows)).alternatives[-1]
    assert line.startswith("The search dropped all of other. Its furthest was row 1")
    assert f"Not ahead of row {winner.number}" in line


def test_it_is_an_ordinary_run_folder(found, cli):
    shutil.copytree(found, "copy")
    assert detbench.pick("copy", budget=BUDGET).row.number == found.row.number
    assert "Not ahead of" in detbench.report("copy").read_text()
    [pair] = detbench.compare("copy", found.row, max_ap_drop=0.5).pairs
    assert pair.ap_change.value == 0
    assert "search --resume" in cli("run", "--resume", "copy").text
    assert "the budget" in cli("search", "--resume", "copy", "--budget", "p50<=1s").text
    small = detbench.run(add_to="copy:1").rows[0]
    assert (small.status, small.images) == ("ok", 80)
    assert small.accuracy.ap.value < found.row.accuracy.ap.value


def test_resuming_measures_nothing_twice_and_adding_keeps_the_budget(found, cli):
    before = chunks(shutil.copytree(found, "copy"))
    printed = json.loads(cli("search", "--resume", "copy", "--json").out)
    assert (printed["row"]["row"], chunks("copy")) == (found.row.number, before)
    again = detbench.search(add_to="copy:2", detector="repeats")
    assert again.run.manifest.invocations[-1].budget == [BUDGET]
    assert before.items() <= chunks("copy").items()
    # Each of its boxes comes several times, so merging them is a clear gain.
    best_of_new = detbench.pick("copy:repeats").row
    assert best_of_new.execution.recipe.method == "merge"
    assert again.row.number == found.row.number == detbench.pick("copy").row.number


def test_a_size_that_is_given_later_is_kept_to(found):
    again = detbench.search(add_to=shutil.copytree(found, "copy"), size=256, nms="native")
    assert again.row.setting.size == detbench.pick("copy").row.setting.size == 256
    assert "the latest search asked for other settings" in Path("copy/results.md").read_text()
    assert detbench.pick(f"copy:{found.row.number}").row.setting.size == 384


def test_a_plain_detector_of_one_size_takes_part_and_a_miss_exits_1(cli, data):
    common = "--plugin", PLUGIN, "--data", data, "--detector", "fixed", "--device", "cpu"
    outcome = cli("search", *common, "--budget", "AP[class=Red]>=99", "--out", "run")
    assert (outcome.code, "Nothing fits AP[class=Red]>=99. The nearest" in outcome.text) == (
        1,
        True,
    )
    assert len(list(Path("run/cells").iterdir())) == 1
    assert "Nothing fits" in cli("export", "run", "--out", "shipped").text
    for term, words in ("AP[class=rde]>=5", "no class 'rde'"), ("APl>=5", "no objects for APl"):
        refused = cli("search", *common, "--budget", term, "--out", "other")
        assert (refused.code, words in refused.text, Path("other").exists()) == (2, True, False)


def test_from_an_onnx_file_to_a_bundle(cli, painted):
    write_graph("model.onnx")
    Path("classes.txt").write_text("\n".join(COLOURS))
    common = "--detector", "model.onnx", "--data", painted, "--device", "cpu", "--out", "found"
    outcome = cli("search", *common, "--runtime", "onnxruntime", "--budget", "p50<=1s,recall>=0.5")
    assert outcome.text.count("detbench export found --out shipped") == 1
    assert cli("export", "found", "--out", "shipped").code == 0


def test_the_frontier_counts_a_detectors_own_size_once_and_only_it_is_corrupted(data):
    found = detbench.search(
        plugin=PLUGIN, detector="sized", data=data, device="cpu", corrupt="noise:1", out="run"
    )
    clean = [row for row in found.run.rows if not row.setting.corruption]
    [own] = [row for row in clean if row.setting.size is None]
    assert "Its own size is that of" in found.run.table.note[own.number - 1]
    assert [row.setting.size for row in found.frontier] == [256, 320, 384]
    corrupted = [row for row in found.run.rows if row.setting.corruption and row.is_scored]
    assert {384} <= {row.setting.size for row in corrupted} <= {256, 320, 384}
