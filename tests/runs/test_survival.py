import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import detbench
from detbench.metrics.protocols import COCO_METRICS
from helpers.scenes import COLOUR_PLUGIN, DETBENCH, paint_dataset


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def chunks_in(run):
    return len(list(Path(run).glob("cells/*/repeat*.npz")))


def assert_same_accuracy(first, second):
    stored = [pd.read_parquet(f"{run}/rows/1/predictions.parquet") for run in (first, second)]
    pd.testing.assert_frame_equal(*stored, check_exact=True)
    tables = [detbench.read_results(run)[["status", *COCO_METRICS]] for run in (first, second)]
    pd.testing.assert_frame_equal(*tables, check_exact=True)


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


def test_a_run_killed_at_twenty_points_ends_as_an_unbroken_one(run_cli, cli, tmp_path):
    data = paint_dataset(tmp_path / "many", 16 * 30)
    run_cli("--detector", "colours", "--data", data, "--out", "whole")
    command = ["--plugin", COLOUR_PLUGIN, "--detector", "colours", "--data", data, "--out", "run"]
    rng = np.random.default_rng(0)
    # Among the chunks, and then while it scores and reports.
    for point, stored in enumerate([*np.sort(rng.choice(28, 17, replace=False)), 30, 30, 30]):
        Path("run/results.csv").unlink(missing_ok=True)
        process = subprocess.Popen([DETBENCH, "run", *command], stderr=subprocess.DEVNULL)
        wait_for(
            lambda least=stored: Path("run/results.csv").exists() and chunks_in("run") >= least
        )
        time.sleep(rng.uniform(0, 0.05 if stored < 30 else 0.3))
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT if point % 5 == 4 else signal.SIGKILL)
        assert process.wait() != 0
        wait_for(lambda own=workers: all(is_gone(each.pid) for each in own), 20)
        command = ["--resume", "run"]
    assert cli("run", *command).code == 0
    assert_same_accuracy("whole", "run")
    assert not list(Path("run").glob("**/.????????-*"))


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
        (data / "0-1.png", "the photos", lambda old: (data / "0-2.png").read_bytes()),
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


@pytest.fixture
def cluster():
    """A scheduler and two worker processes, on loopback alone."""
    dask = [sys.executable, "-m", "dask"]
    local = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        "cluster.json",
    ]
    quiet = {"stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen([*dask, "scheduler", "--port", "0", *local], **quiet)]
    processes += [
        subprocess.Popen([*dask, "worker", "--nthreads", "1", "--no-nanny", *local], **quiet)
        for _ in range(2)
    ]
    try:
        from distributed import Client

        with Client(scheduler_file="cluster.json", timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            address = client.scheduler.address
        yield address, [psutil.Process(each.pid) for each in processes[1:]]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def on_cluster(address, data):
    detectors = "--plugin", COLOUR_PLUGIN, "--detector", "slow,colours"
    return [*detectors, "--data", data, "--cluster", address]


def test_a_cluster_that_loses_a_worker_gives_the_local_metrics(run_cli, cluster, painted):
    address, workers = cluster
    run_cli("--detector", "slow,colours", "--out", "local")
    common = on_cluster(address, painted)
    process = subprocess.Popen([DETBENCH, "run", *common, "--no-timing", "--out", "run"])
    wait_for(lambda: all(each.children() for each in workers))
    workers[0].kill()
    assert process.wait(90) == 0
    assert_same_accuracy("local", "run")
    assert (
        "No worker of the cluster has the device"
        in run_cli(*common, "--device", "cuda:99", "--out", "gpu").err
    )


def test_timed_cells_take_turns_on_one_machine(cluster, painted):
    address, workers = cluster
    common = on_cluster(address, painted)
    process, most = subprocess.Popen([DETBENCH, "run", *common, "--out", "run"]), 0
    while process.poll() is None:
        first = workers[0].children()
        most = max(most, len(workers[1].children()) + sum(not is_gone(each.pid) for each in first))
        time.sleep(0.05)
    assert (process.returncode, most) == (0, 1)
    assert detbench.read_results("run")["p50_ms"][0] >= 30
