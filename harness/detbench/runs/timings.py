"""Compute a row's latency and memory from its timed calls, and flag disturbed timings.

A row is one detector under one setting. A repeat is one timing of it in a fresh process, and is
stored in chunks of a few images each.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from msgspec.structs import replace

from detbench.core.arrays import Ints
from detbench.core.machine import LOAD_WINDOW_S
from detbench.data.similarity.groups import grouping_of
from detbench.metrics import latency
from detbench.models.detector import STAGES
from detbench.runs.store.chunks import CALL_COLUMNS, Conditions
from detbench.runs.store.outcome import Caveat, Latency, Memory, Outcome
from detbench.runs.store.stored_row import StoredRow

# Both limits apply to the average over a row's timed calls.
# Other processes may use this many cores before a row is flagged. Set by judgement.
BUSY_CORES = 0.25
# The CPU may be throttled for this share of the time. Set by judgement.
THROTTLED_SHARE = 0.02


def with_timings(outcome: Outcome, row: StoredRow, repeats: Sequence[int]) -> Outcome:
    """Return the outcome with the latency and memory of these repeats, and store their calls.

    If the chunks ran on several kinds of hardware, only the most common kind is used.
    """
    chunks = [(repeat, chunk) for repeat in repeats for chunk in row.measurement.times(repeat)]
    calls = pd.DataFrame(
        [
            (repeat, *call, chunk.conditions.hardware)
            for repeat, chunk in chunks
            for call in chunk.calls
        ],
        columns=["repeat", *CALL_COLUMNS, "hardware"],
    ).astype(dict.fromkeys(CALL_COLUMNS, float) | {"repeat": int, "image": int, "photos": int})
    row.save_calls(calls)

    chunks_by_hardware = Counter(chunk.conditions.hardware for _, chunk in chunks)
    [(hardware, _)] = chunks_by_hardware.most_common(1)
    conditions = [chunk.conditions for _, chunk in chunks if chunk.conditions.hardware == hardware]
    calls = calls[calls["hardware"] == hardware]
    first_shapes = [ms for _, chunk in chunks for ms in chunk.first_shape_ms if not math.isnan(ms)]
    flags = [flag for repeat in repeats for flag in disturbances(row, repeat)]
    figures = replace(
        _latency(calls, conditions, grouping_of(row.run.dataset).groups),
        flags=tuple(dict.fromkeys(flags)),
        first_shape_ms=float(np.median(first_shapes)) if first_shapes else math.nan,
    )

    caveats = [caveat for caveat in outcome.caveats if caveat.kind != "latency"]
    if len(chunks_by_hardware) > 1:
        text = (
            f"Ran on {len(chunks_by_hardware)} kinds of hardware; times are from {hardware} alone."
        )
        caveats.append(Caveat("latency", text))
    elif not figures.p50.is_known and not row.plan.setting.is_untrained:
        text = f"p50 needs {latency.FEWEST_CALLS[50]} timed calls; there were {len(calls)}."
        caveats.append(Caveat("latency", text))
    return replace(
        outcome,
        completed_repeats=max(repeats),
        latency=figures,
        memory=Memory(
            peak_mb=max(state.peak_mb for state in conditions),
            gpu_peak_mb=float(np.fmax.reduce([state.gpu_peak_mb for state in conditions])),
        ),
        execution=replace(outcome.execution, hardware=hardware),
        caveats=tuple(caveats),
    )


def _latency(calls: pd.DataFrame, conditions: Sequence[Conditions], groups: Ints) -> Latency:
    """Summarise timed calls. `groups` has each scored image's group, for the intervals."""
    complete = calls.dropna(subset="total_ms")  # an untrained row has no total
    by_repeat = complete.groupby("repeat")
    call_ms = [times.to_numpy() for _, times in by_repeat["total_ms"]]
    stages = {stage: calls[f"{stage}_ms"].dropna() for stage in STAGES}
    seconds = complete["total_ms"].sum() / 1000
    # Unscored images are numbered after the scored ones, and each is a group of its own.
    unscored_groups = groups.max() + 1 + np.arange(calls["image"].to_numpy().max(initial=0))
    groups = np.append(groups, unscored_groups)
    call_groups = [groups[images.to_numpy()] for _, images in by_repeat["image"]]
    return Latency(
        p50=latency.percentile(call_ms, 50, call_groups),
        p95=latency.percentile(call_ms, 95, call_groups),
        p99=latency.percentile(call_ms, 99, call_groups),
        stages={stage: float(times.median()) for stage, times in stages.items() if len(times)},
        images_per_s=float(complete["photos"].sum() / seconds) if seconds else math.nan,
        samples=len(calls),
        repeats=int(calls["repeat"].nunique()),
        load_s=float(np.median([state.load_s for state in conditions])),
        first_call_ms=float(np.median([state.first_call_ms for state in conditions])),
        allocator=conditions[0].allocator,
    )


def disturbances(row: StoredRow, repeat: int) -> list[str]:
    """Return the flags of one repeat: the machine's, and `drifting` if its times have a trend."""
    chunks = list(row.measurement.times(repeat))
    threads = row.description().execution.threads or 1
    flags = machine_flags([chunk.conditions for chunk in chunks], threads)
    totals = np.array([call[-1] for chunk in chunks for call in chunk.calls])  # total_ms is last
    return [*flags, "drifting"] if latency.drifts(totals[~np.isnan(totals)]) else flags


def machine_flags(conditions: Sequence[Conditions], threads: int) -> list[str]:
    """Return `busy` if other processes took CPU time, `throttled` if a quota or heat did.

    The GPU's flags are added. Other processes may also use half of the cores that the row's
    `threads` leave free.
    """
    loads = [state.load for state in conditions]
    seconds = max(LOAD_WINDOW_S, sum(load.seconds for load in loads))
    spare_cores = max(0, conditions[0].cores - threads)
    flags = []
    if sum(load.others_s for load in loads) / seconds > BUSY_CORES + spare_cores / 2:
        flags.append("busy")
    if sum(load.throttled_s for load in loads) / seconds > THROTTLED_SHARE:
        flags.append("throttled")
    flags += [flag for state in conditions for flag in state.gpu_flags]
    return list(dict.fromkeys(flags))
