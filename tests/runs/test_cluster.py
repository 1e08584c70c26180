import subprocess
import sys
import time

import psutil
import pytest

import detbench
from helpers.processes import is_gone, wait_for
from helpers.runs import assert_same_accuracy
from helpers.scenes import BRIEF_DETBENCH, COLOUR_PLUGIN, DETBENCH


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


def test_timed_jobs_take_turns_on_one_machine(cluster, painted):
    address, workers = cluster
    common = on_cluster(address, painted)
    process, most = subprocess.Popen([*BRIEF_DETBENCH, "run", *common, "--out", "run"]), 0
    while process.poll() is None:
        first = workers[0].children()
        most = max(most, len(workers[1].children()) + sum(not is_gone(each.pid) for each in first))
        time.sleep(0.05)
    assert (process.returncode, most) == (0, 1)
    assert detbench.read_results("run")["p50_ms"][0] >= 30
