"""Make stored runs say what a test needs, and small plugins that a test can edit."""

import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
from msgspec.structs import replace

import detbench
from detbench.metrics.latency import percentile
from detbench.metrics.protocols import COCO_METRICS
from helpers.scenes import COLOUR_PLUGIN


def edit_row(run, number, **changes):
    """Change a row's stored outcome. A dict changes the fields of that part."""
    stored = detbench.open_run(run).rows[number - 1].stored
    outcome = stored.outcome()
    parts = {n: replace(getattr(outcome, n), **c) for n, c in changes.items() if type(c) is dict}
    stored.save_outcome(replace(outcome, **changes | parts))


def set_calls(run, number, *repeats):
    """A row as if each repeat's calls had taken these milliseconds. Gives that row's name."""
    row = detbench.open_run(run).rows[number - 1]
    hardware = row.execution.hardware
    calls = [(repeat, ms, hardware) for repeat, times in enumerate(repeats) for ms in times]
    table = pd.DataFrame(calls, columns=["repeat", "total_ms", "hardware"])
    row.stored.save_calls(table.assign(image=table.groupby("repeat").cumcount() % row.images))
    times = [np.array(times, float) for times in repeats]
    figures = {f"p{percent}": percentile(times, percent) for percent in (50, 95, 99)}
    edit_row(run, number, latency=figures | {"flags": (), "first_shape_ms": np.nan})
    return f"{run}:{number}"


def set_latencies(run, *milliseconds):
    """Give the rows these p50s, and a p95 that is a third more."""
    for number, p50 in enumerate(milliseconds, 1):
        set_calls(run, number, [p50] * 180 + [4 * p50 / 3] * 20)


def set_hardware(run, hardware):
    for row in detbench.open_run(run).rows:
        edit_row(run, row.number, execution={"hardware": hardware})
        row.stored.save_calls(row.stored.calls().assign(hardware=hardware))


def set_repeats(run, *milliseconds):
    """Row 1 as if each repeat's calls had all taken this long."""
    return set_calls(run, 1, *([ms] * 10 for ms in milliseconds))


def write_plugin(source, file="mine.py"):
    """A plugin file that offers its class `Mine` as `mine`, and can use the colour plugin."""
    opening = f"""
        import sys
        import numpy as np
        import detbench
        sys.path.append({str(COLOUR_PLUGIN.parent)!r})
        from colour_plugin import NAMES, Colours, as_it_is, rectangles
    """
    closing = """
        @detbench.hookimpl
        def detbench_detectors():
            return [detbench.DetectorSpec(name="mine", load=Mine, **globals().get("SPEC", {}))]

        @detbench.hookimpl
        def detbench_runtimes():
            return [detbench.RuntimeSpec(name="as-is", prepare=as_it_is)]
    """
    Path(file).write_text("\n".join(map(textwrap.dedent, (opening, source, closing))))
    return Path(file).absolute()


def chunk_files(run, kind="boxes"):
    return sorted(Path(run).glob(f"cells/*/{kind}-*"))


def assert_same_accuracy(first, second):
    stored = [pd.read_parquet(f"{run}/rows/1/predictions.parquet") for run in (first, second)]
    pd.testing.assert_frame_equal(*stored, check_exact=True)
    tables = [detbench.read_results(run)[["status", *COCO_METRICS]] for run in (first, second)]
    pd.testing.assert_frame_equal(*tables, check_exact=True)
