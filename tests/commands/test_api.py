import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import detbench
from detbench.commands.main import SUMMARIES, load_command
from detbench.models.setting import AXES
from helpers.scenes import COLOUR_PLUGIN

REFERENCE = Path(__file__).parents[2] / "docs/python.md"
COMMANDS = "search run export predict pick compare sweep report evaluate inspect train"


def test_the_whole_way_in_python(painted):
    common = {"plugin": COLOUR_PLUGIN, "data": painted, "runtime": ["numpy"]}
    run = detbench.run(detector=["colours", "blurry"], **common, out="a")
    detbench.run(detector="blurry", **common, out="b")
    assert detbench.open_run("a").table.equals(run.table)
    assert {row.setting: row.number for row in run.rows}[run.rows[1].setting] == 2
    with pytest.raises(AttributeError):
        run.rows[0].setting.detector = "other"

    chosen = detbench.pick(run, budget=["p50<=1s"])
    assert chosen.row is run.rows[0]
    assert detbench.pick(run, budget="p50<=0.001ms").row is None
    comparison = detbench.compare("a:1", "b:1", max_ap_drop=0.5)
    assert (comparison.verdict, detbench.compare(run, run).verdict) == ("regression", None)
    sweeps = detbench.sweep(run.rows[1], method="merge", iou=[0.4, 0.5])
    assert detbench.load_detector("blurry", nms=sweeps[0].recipe_path, plugins=COLOUR_PLUGIN)
    assert detbench.report(run, "b", out="both.html").is_file()
    scored = detbench.evaluate(painted, "a/rows/2/predictions.parquet")
    assert scored.intervals["AP"] == pytest.approx(run.rows[1].accuracy.ap)

    listed = detbench.list_plugins(COLOUR_PLUGIN)
    for result in (run, chosen, comparison, sweeps, scored, detbench.inspect(painted), listed):
        assert result._repr_html_().count("<tr") == len(result.table) + 1 > 1
    assert "&lt;/script&gt;" in listed._repr_html_()


def test_evaluate_prints_its_interval(cli, finished_run):
    files = finished_run / "dataset.json", finished_run / "rows/3/predictions.parquet"
    _, low, high = detbench.open_run(finished_run).rows[2].accuracy.ap
    assert f"({100 * low:.1f} to {100 * high:.1f})" in cli("evaluate", *files).out
    printed = json.loads(cli("evaluate", *files, "--json").out)
    assert (printed["AP_low"], printed["AP_high"]) == pytest.approx((low, high))
    assert "AP50 with its 95% interval" in cli("evaluate", *files, "--protocol", "voc12").out


def test_the_list_of_commands_imports_none_of_them():
    command = [sys.executable, "-X", "importtime", "-m", "detbench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"  {name} " in done.stdout for name in SUMMARIES)
    assert "numpy" not in done.stderr


def test_nms_can_say_where_each_kept_box_came_from():
    xyxy = [[0, 0, 10, 10], [0, 1, 10, 11], [20, 20, 30, 30]]
    candidates = detbench.Detections(xyxy, [0.5, 0.8, 0.9], [0, 0, 0])
    kept, indices = detbench.nms(candidates, return_indices=True)
    assert indices.tolist() == [2, 1]
    assert kept.xyxy.tolist() == detbench.nms(candidates).xyxy.tolist() == [xyxy[2], xyxy[1]]


def test_a_new_torch_plugin_is_followed_by_training(cli):
    outcome = cli("plugin", "new", "mine", "--torch")
    assert "detbench train --detector mine --data DATASET --out trained" in outcome.out
    assert "import torch" in Path("mine/detbench_mine.py").read_text()


@pytest.mark.parametrize("name", COMMANDS.split())
def test_each_flag_is_a_keyword(name):
    command = load_command(name)
    params = command.get_params(typer.Context(command))
    flags = {flag[2:].replace("-", "_") for p in params for flag in p.opts if "--" in flag}
    flags -= {axis.flag for axis in AXES if name in ("run", "search")}
    only_for_printing = {"json", "markdown", "help"}
    if name == "evaluate":  # the result has these, and `iou_thresholds` is its keyword
        only_for_printing |= {"per_class", "cross_check", "iou"}
    if name == "search":  # which takes the keywords of `run`
        only_for_printing |= set(inspect.signature(detbench.run).parameters)
    assert flags - only_for_printing <= set(inspect.signature(getattr(detbench, name)).parameters)


def test_every_public_name_is_in_the_reference_and_every_command_documents_its_arguments():
    assert set(detbench.__all__) - set(re.findall(r"`(\w+)", REFERENCE.read_text())) == set()
    for name in detbench.__all__:
        value = getattr(detbench, name)
        if inspect.isfunction(value) and value.__module__.startswith("detbench.commands"):
            documented = re.findall(r"^ {8}\**(\w+):", value.__doc__, re.MULTILINE)
            assert set(inspect.signature(value).parameters) <= set(documented), name
            assert ">>>" in value.__doc__
