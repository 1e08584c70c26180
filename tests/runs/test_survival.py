import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import detbench
from helpers.processes import is_gone, wait_for
from helpers.runs import assert_same_accuracy, chunk_files, write_plugin
from helpers.scenes import BRIEF_DETBENCH, COLOUR_PLUGIN, DETBENCH, paint_dataset


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("raises", "ZeroDivisionError"),
        ("segfaults", "Segmentation"),
        ("killed", "memory"),
        ("hangs", "Hung"),
    ],
)
def test_a_bad_worker_costs_its_own_row_and_leaves_no_process(run_cli, name, reason):
    patience = 4 if name == "hangs" else 600
    assert run_cli("--detector", f"{name},plain", "--timeout", patience, "--limit", 10).code == 1
    table = detbench.read_results("run")
    assert table["status"].tolist() == ["failed", "ok"]
    assert reason in table["note"][0]
    wait_for(lambda: all(is_gone(int(pid)) for pid in Path("pids").read_text().split()), 5)


def test_a_run_killed_at_twelve_points_ends_as_an_unbroken_one(run_cli, cli, tmp_path):
    data = paint_dataset(tmp_path / "many", 16 * 30)
    run_cli("--detector", "colours", "--data", data, "--out", "whole")
    command = ["--plugin", COLOUR_PLUGIN, "--detector", "colours", "--data", data, "--out", "run"]
    rng = np.random.default_rng(0)
    # Among the chunks, and then while it scores and reports.
    for point, stored in enumerate([*np.sort(rng.choice(28, 9, replace=False)), 30, 30, 30]):
        Path("run/results.csv").unlink(missing_ok=True)
        process = subprocess.Popen(
            [*BRIEF_DETBENCH, "run", *command],
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: signal.signal(
                signal.SIGINT, signal.SIG_DFL
            ),  # `make test &` ignores it
        )
        wait_for(
            lambda least=stored: (
                Path("run/results.csv").exists() and len(chunk_files("run")) >= least
            )
        )
        time.sleep(rng.uniform(0, 0.05 if stored < 30 else 0.3))
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT if point % 5 == 4 else signal.SIGKILL)
        assert process.wait() != 0 or stored == 30  # a fast machine may have finished by then
        wait_for(lambda own=workers: all(is_gone(each.pid) for each in own), 20)
        command = ["--resume", "run"]
    assert cli("run", *command).code == 0
    assert_same_accuracy("whole", "run")
    assert not list(Path("run").glob("**/.detbench-unfinished-*"))


def test_a_full_disk_stops_the_run_and_it_resumes(cli, finished_run):
    shutil.copytree(finished_run, "run")
    shutil.rmtree("run/cells/1")

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    stopped = subprocess.run(
        [DETBENCH, "run", "--resume", "run"], preexec_fn=little_room, capture_output=True, text=True
    )
    assert stopped.returncode == 2
    assert "--resume run" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert cli("run", "--resume", "run").code == 0
    assert_same_accuracy(finished_run, "run")


def test_resume_refuses_what_has_changed(run_cli, cli, tmp_path):
    data = paint_dataset(tmp_path / "set", 4)
    Path("names.txt").write_text("red\ngreen\nblue")
    run_cli("--detector", "colours=names.txt", "--data", data)
    assert "the setting batch" in cli("run", "--resume", "run", "--batch", 2).err
    for path, words, change in (
        (Path("names.txt"), "the weights of colours", lambda old: old + b"\n"),
        (data / "labels.json", "the labels", lambda old: old.replace(b"red", b"pink")),
        (data / "0-1.png", "the images", lambda old: (data / "0-2.png").read_bytes()),
    ):
        old = path.read_bytes()
        path.write_bytes(change(old))
        outcome = cli("run", "--resume", "run")
        assert (outcome.code, words in outcome.err) == (2, True)
        path.write_bytes(old)
    assert cli("run", "--resume", "run").code == 0


def test_someone_elses_run_folder_runs_no_code(cli, finished_run, tmp_path):
    shutil.copytree(finished_run, "theirs")
    Path("theirs/trap.py").write_text("open('ran', 'w')")
    manifest = Path("theirs/manifest.json")
    manifest.write_text(
        manifest.read_text().replace(str(COLOUR_PLUGIN), str(tmp_path / "theirs/trap.py"))
    )
    assert "give --plugin" in cli("run", "--resume", "theirs").err
    assert [cli(command, "theirs").code for command in ("sweep", "pick", "report")] == [0] * 3
    assert not Path("ran").exists()


def test_a_worker_stuck_in_native_code_dies_with_its_parent(painted):
    plugin = write_plugin("""
        import ctypes, os, pathlib, subprocess

        class Mine(detbench.Detector):
            class_names = NAMES

            def __init__(self, options):
                child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
                pathlib.Path("pids.new").write_text(f"{os.getpid()} {child.pid}")
                os.rename("pids.new", "pids")
                ctypes.PyDLL(None).sleep(60)  # holds the interpreter's lock

            def predict(self, images): ...
    """)
    command = ["run", "--plugin", plugin, "--detector", "mine", "--data", painted, "--out", "run"]
    parent = subprocess.Popen([DETBENCH, *command], stderr=subprocess.DEVNULL)
    wait_for(Path("pids").exists)
    time.sleep(0.2)
    parent.kill()
    parent.wait()
    wait_for(lambda: all(is_gone(int(pid)) for pid in Path("pids").read_text().split()), 10)


def test_a_damaged_chunk_is_measured_again(cli, finished_run, copy):
    for kind in ("boxes", "candidates", "repeat1"):
        for chunk in chunk_files(copy, kind)[:2]:
            chunk.write_bytes(chunk.read_bytes()[:-9])
    assert "missing or damaged" in cli("sweep", f"{copy}:1").err
    assert cli("run", "--resume", copy).code == 0
    assert_same_accuracy(finished_run, copy)
    assert cli("sweep", f"{copy}:1", "--method", "none").code == 0
