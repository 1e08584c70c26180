import shutil
from pathlib import Path

import pytest

import detbench
from detbench.runs.planning import start
from detbench.runs.store.folder import locked
from helpers.scenes import COLOUR_PLUGIN


def test_a_run_that_loses_the_race_for_a_folder_changes_nothing_in_it(painted, monkeypatch):
    common = {"plugin": COLOUR_PLUGIN, "data": painted, "limit": 4, "out": "run"}
    claim, stored = start.claimed, {}

    def after_another_run(out):  # both found the folder empty while they were planning
        monkeypatch.setattr(start, "claimed", claim)
        detbench.run(detector="blurry", **common)
        stored.update({file: file.read_bytes() for file in out.rglob("*") if file.is_file()})
        return claim(out)

    monkeypatch.setattr(start, "claimed", after_another_run)
    with pytest.raises(detbench.DetbenchError, match="is not empty"):
        detbench.run(detector="colours", **common)
    assert {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()} == stored


def test_a_folder_in_use_is_refused_before_anything_is_written(cli, run_cli, copy):
    manifest = (copy / "manifest.json").read_bytes()
    Path("run").mkdir()
    with locked(copy), locked(Path("run")):
        outcomes = [
            cli("run", "--add-to", copy, "--detector", "plain"),
            cli("run", "--resume", copy, "--timeout", 5),
            run_cli("--detector", "plain"),
        ]
    assert [(o.code, "another detbench is running" in o.err) for o in outcomes] == [(2, True)] * 3
    assert (copy / "manifest.json").read_bytes() == manifest
    assert not Path("run/manifest.json").exists()


def test_the_users_own_hidden_files_are_left_alone(run_cli, cli):
    names = ".my-notes-2027", ".lock", ".cache/.12345678-data", ".settings-old/file"
    for name in names:
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text("mine")
    assert run_cli("--detector", "plain", "--limit", 2).code == 0
    assert cli("run", "--resume", "run").code == 0
    assert [Path("run", name).read_text() for name in names] == ["mine"] * len(names)


def test_no_command_reads_the_csv_files(cli, finished_run, copy):
    for file in copy.rglob("*.csv"):
        file.write_text("spoilt")
    assert detbench.read_results(copy).equals(detbench.read_results(finished_run))
    assert cli("compare", finished_run, copy, "--max-ap-drop", 0).code == 0
    assert [cli(command, copy).code for command in ("pick", "report")] == [0, 0]


def test_a_published_table_reads_as_its_run_does(finished_run):
    Path("published").mkdir()
    shutil.copy(finished_run / "results.csv", "published")
    assert detbench.read_results("published").equals(detbench.read_results(finished_run))


def test_a_newer_format_is_refused(cli, copy):
    (copy / "manifest.json").write_text('{"format": 99}')
    for command in ("pick", "compare {}", "sweep", "report", "run --resume", "run --add-to"):
        outcome = cli(*command.format(copy).split(), copy)
        assert (outcome.code, "Upgrade detbench" in outcome.err) == (2, True)
    with pytest.raises(detbench.DetbenchError, match="format 99"):
        detbench.read_results(copy)
