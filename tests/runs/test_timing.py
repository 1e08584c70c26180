"""What is timed. Detectors here sleep, and figures are held only to what sleeping guarantees."""

import os
import textwrap
from pathlib import Path

import pytest

import detbench
from detbench.core import threads
from detbench.runs import runner
from helpers.runs import write_plugin
from helpers.scenes import COLOUR_PLUGIN

SLOW_ON_A_NEW_SHAPE = """
    import time

    class Mine(detbench.Detector):
        class_names = NAMES

        def __init__(self, options):
            self.seen = set()

        def predict(self, images):
            if images[0].shape not in self.seen:
                self.seen.add(images[0].shape)
                time.sleep(1.5)
            return [rectangles(image) for image in images]
"""


def test_a_first_call_on_a_new_shape_stands_beside_the_steady_state(painted):
    plugin = write_plugin(SLOW_ON_A_NEW_SHAPE)
    [row] = detbench.run(detector="mine", plugin=plugin, data=painted).rows
    [calls] = row.call_times()
    assert len(calls) == 40
    assert calls.max() < 1500 <= row.latency.first_shape_ms


def test_more_calls_are_timed_only_when_that_is_cheap(painted, full_timing, monkeypatch):
    monkeypatch.setattr(runner, "RETIMINGS", 0)
    common = {"plugin": COLOUR_PLUGIN, "data": painted, "limit": 12}
    [quick] = detbench.run(detector="plain", **common).rows
    assert quick.latency.samples >= 100
    assert quick.latency.p95.has_bounds
    assert len(quick.stored.predictions()) == len(quick.dataset.objects)
    monkeypatch.setattr(runner, "CALL_TARGETS", [(100, 1.0)])
    [slow] = detbench.run(detector="slow", **common).rows
    assert (slow.latency.samples, slow.latency.p95.is_known) == (12, False)


@pytest.mark.parametrize(("disturbed", "processes"), [(0, 1), (1, 2), (9, 3)])
def test_a_disturbed_row_is_timed_again_a_few_times(painted, monkeypatch, disturbed, processes):
    def flags(conditions, threads):
        return ["busy"] if len(Path("loads").read_text()) <= disturbed else []

    monkeypatch.setattr(runner, "RETIMINGS", 2)
    monkeypatch.setattr("detbench.runs.timings.machine_flags", flags)
    plugin = write_plugin("""
        from colour_plugin import Plain

        def Mine(options):
            with open("loads", "a") as loads:
                loads.write("+")
            return Plain(lambda calls: None, options)
    """)
    [row] = detbench.run(detector="mine", plugin=plugin, data=painted, limit=12).rows
    assert len(Path("loads").read_text()) == processes
    assert (row.latency.samples, row.latency.flags) == (12, ("busy",) if disturbed > 2 else ())


def test_no_kernel_is_compiled_in_the_process_that_is_timed(painted, monkeypatch):
    plugin = write_plugin("""
        from numba.core import event

        SPEC = {"runtime": "as-is"}
        event.register("numba:compile", compilations := event.RecordingListener())

        class Mine(Colours):
            def __init__(self, options):
                super().__init__(1, options)

            def finish(self, *arguments):
                assert not compilations.buffer
                return super().finish(*arguments)
    """)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(Path("empty").absolute()))
    [row] = detbench.run(detector="mine", plugin=plugin, data=painted, limit=2).rows
    assert (row.status, any(Path("empty").rglob("*.nbi"))) == ("ok", True)


def test_opencv_keeps_to_the_threads(painted):
    plugin = write_plugin("""
        from colour_plugin import Plain

        def check(calls):
            import cv2

            assert cv2.getNumThreads() == 3

        def Mine(options):
            return Plain(check, options)
    """)
    [row] = detbench.run(detector="mine", plugin=plugin, data=painted, limit=2, threads=3).rows
    assert row.status == "ok"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 2),
        (
            "3:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(membership, files, cores, monkeypatch, tmp_path):
    for name, text in (files | {"membership": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(threads, "CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "MEMBERSHIP", tmp_path / "membership")
    assert threads.usable_cores() == cores


def test_compiling_has_its_own_process_and_patience_and_no_timed_call_plans(painted):
    Path("compiler.py").write_text(
        textwrap.dedent("""
        import os, time
        from pathlib import Path
        import detbench

        def prepare(detector, options):
            calls, engine = [], Path(__file__).with_name("engine")

            def run(network, *inputs):
                if not engine.exists():
                    engine.write_text(str(len(b"x" * 2**29)))
                    time.sleep(1.5)
                if calls[-1:] != [image := inputs[0][0].sum()]:
                    calls.append(image)
                    time.sleep(0.1 if len(calls) % 7 == 0 else 0)  # a plan that was evicted
                return network(*inputs)

            networks = {n: lambda *i, f=f: run(f, *i) for n, f in detector.networks.items()}
            how = {"plans": lambda: len(calls) // 7, "compiles": True, "notes": lambda: ["Built."]}
            return detbench.Prepared(networks=networks, provider="made up", threads=1, **how)

        @detbench.hookimpl
        def detbench_runtimes():
            return [detbench.RuntimeSpec(name="compiler", prepare=prepare)]
        """)
    )
    how = {"detector": "colours", "runtime": "compiler", "timeout": 1.2, "limit": 20}
    [row] = detbench.run(plugin=[COLOUR_PLUGIN, "compiler.py"], data=painted, out="run", **how).rows
    assert (row.status, "Built." in [caveat.text for caveat in row.caveats]) == ("ok", True)
    assert row.memory.peak_mb < 512
    assert row.stored.calls()["total_ms"].max() < 100 < row.latency.first_shape_ms


def test_a_run_with_production_timing_scores_and_times_its_row(painted, full_timing):
    [row] = detbench.run(detector="plain", plugin=COLOUR_PLUGIN, data=painted, limit=12).rows
    assert row.status == "ok"
    assert row.latency.samples >= 100
    assert len(row.stored.calls()) == row.latency.samples
    assert len(row.stored.predictions()) == len(row.dataset.objects)
