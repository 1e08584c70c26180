import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

import detbench
from detbench.decide.pairing import pair_up
from detbench.models.setting import Setting
from helpers.runs import edit_row, set_calls, set_hardware, set_repeats
from helpers.scenes import COLOUR_PLUGIN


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
    before = set_repeats(copy, 10, 10.1, 9.9)

    def gate(*times):
        return cli("compare", before, set_repeats(later, *times), "--max-latency-rise", 10).code

    assert [gate(10, 10.2, 9.9), gate(13, 13.1, 13.2), gate(9, 11, 13), gate(30, 30)] == [
        0,
        1,
        3,
        3,
    ]


def test_a_row_that_vanished_or_failed_is_a_regression(cli, finished_run, copy):
    outcome = cli("compare", finished_run, f"{copy}:colours", "--max-ap-drop", 5)
    assert (outcome.code, "gone" in outcome.out) == (1, True)
    edit_row(copy, 2, status="failed")
    assert cli("compare", finished_run, copy, "--max-ap-drop", 5).code == 1


def test_other_hardware_blocks_latency_alone_and_other_images_accuracy(
    cli, run_cli, finished_run, copy
):
    set_hardware(copy, "another")
    outcome = cli("compare", finished_run, copy, "--max-ap-drop", 1, "--markdown")
    assert (outcome.code, "Latency is not compared: the hardware differs" in outcome.out) == (
        0,
        True,
    )
    run_cli("--detector", "colours", "--limit", 12)
    outcome = cli("compare", f"{finished_run}:1", "run", "--max-ap-drop", 1)
    assert (outcome.code, "the images differ" in outcome.text) == (3, True)
    assert "cannot share a report" in cli("report", finished_run, "run").err


def test_recipes_of_one_file_name_keep_apart_in_any_order(cli, painted):
    for folder, method in ("good", "merge"), ("poor", "none"):
        Path(folder).mkdir()
        Path(folder, "recipe.toml").write_text(f"method = '{method}'\nscore_floor = 0.05")
    common = {"detector": "blurry", "plugin": COLOUR_PLUGIN, "data": painted, "no_timing": True}
    recipes = ["good/recipe.toml", "poor/recipe.toml"]
    first = detbench.run(**common, nms=recipes, out="first")
    second = detbench.run(**common, nms=recipes[::-1], out="second")
    assert [row.name for row in first.rows] == [f"blurry {recipe}" for recipe in recipes]
    assert first.rows[0].accuracy.ap.low > first.rows[1].accuracy.ap.high
    comparison = detbench.compare(first, second, max_ap_drop=0)
    assert [(pair.before.number, pair.after.number) for pair in comparison.pairs] == [
        (1, 2),
        (2, 1),
    ]
    assert comparison.verdict == "pass"


def test_rows_that_could_pair_either_way_are_inconclusive(painted):
    for number, name in enumerate("abcd"):
        Path(name).write_text("red\ngreen\nblue" + "\nother" * number)
    common = {"plugin": COLOUR_PLUGIN, "data": painted, "no_timing": True, "limit": 4}
    first = detbench.run(**common, detector="blurry=a,blurry=b", out="first")
    second = detbench.run(**common, detector="blurry=c,blurry=d", out="second")
    assert detbench.compare(first, second, max_ap_drop=1).verdict == "inconclusive"
    [pair] = detbench.compare("first:1", second.rows[1], max_ap_drop=1).pairs
    assert (pair.verdict, pair.differences[0]) == ("inconclusive", ("weights", "a", "d"))


def test_latency_on_other_images_or_a_busy_machine_passes_no_gate(cli, run_cli, copy):
    before = set_repeats(copy, 10, 10.1, 9.9)
    run_cli("--detector", "colours", "--limit", 12)
    outcome = cli("compare", before, set_repeats("run", 10, 10.1, 9.9), "--max-latency-rise", 10)
    assert (outcome.code, "the images differ" in outcome.text) == (3, True)
    assert cli("compare", before, before, "--max-latency-rise", 10).code == 0
    edit_row(copy, 1, latency={"flags": ("busy",)})
    outcome = cli("compare", before, before, "--max-latency-rise", 10)
    assert (outcome.code, "other processes used the processor" in outcome.text) == (3, True)


def test_the_gate_on_the_tail(copy):
    def with_tails(run, *slowest):
        return set_calls(run, 1, *([10 + n / 100] * 40 + [ms] * 10 for n, ms in enumerate(slowest)))

    before, later = with_tails(copy, 12, 12.1, 12.2), Path(shutil.copytree(copy, "later"))
    verdicts = [
        [
            detbench.compare(before, after, **{limit: 10}).verdict
            for limit in ("max_latency_rise", "max_p95_rise")
        ]
        for after in (
            with_tails(later, *tails) for tails in [(12, 12.2, 12), (11, 13, 16), (30, 31, 32)]
        )
    ]
    assert verdicts == [["pass", "pass"], ["pass", "inconclusive"], ["regression", "regression"]]


def test_an_unclear_gate_says_how_many_images_would_tell(cli, finished_run):
    rows = f"{finished_run}:1", f"{finished_run}:3"
    [pair] = detbench.compare(*rows).pairs
    halfway = -100 * (pair.ap_change.value + pair.ap_change.low) / 2
    # The gap is half of the interval's half-width, and 80% power takes 1.43 half-widths.
    assert "About 290 more images" in cli("compare", *rows, "--max-ap-drop", halfway).text


def test_one_file_pairs_across_a_change_of_name_within_its_family():
    def row(detector, weights, family):
        plan = Mock(family=family, fingerprint=Mock(key=detector + weights))
        return Mock(setting=Setting(detector=detector, weights=weights), plan=plan)

    before = [row("fcos-r50", "/a/fcos-r50/best", "FCOS"), row("ssd300", "/a/ssd/best", "SSD")]
    after = [row("yolov8n", "/b/yolo/best", "YOLOv8"), row("fcos-r18", "/b/fcos-r50/best", "FCOS")]
    pairs = [(before[0], after[1]), (before[1], None), (None, after[0])]
    assert [partners[:2] for partners in pair_up(before, after)] == pairs
