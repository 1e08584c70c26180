"""From a row's timed calls to its latency and memory."""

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

BUSY_CORES, THROTTLED = 0.25, 0.02  # on average over a row's images


def with_timings(outcome: Outcome, row: StoredRow, repeats: Sequence[int]) -> Outcome:
    """Add the figures of these repeats of a row, and store the calls that they come from."""
    chunks = [(n, chunk) for n in repeats for chunk in row.measurement.times(n)]
    calls = pd.DataFrame(
        [(n, *call, chunk.conditions.hardware) for n, chunk in chunks for call in chunk.calls],
        columns=["repeat", *CALL_COLUMNS, "hardware"],
    ).astype(dict.fromkeys(CALL_COLUMNS, float) | {"repeat": int, "image": int, "photos": int})
    row.save_calls(calls)

    machines = Counter(chunk.conditions.hardware for _, chunk in chunks)
    [(hardware, _)] = machines.most_common(1)
    conditions = [chunk.conditions for _, chunk in chunks if chunk.conditions.hardware == hardware]
    calls = calls[calls["hardware"] == hardware]
    first_shapes = [ms for _, chunk in chunks for ms in chunk.first_shape_ms if not math.isnan(ms)]
    flags = (disturbances(row, repeat) for repeat in repeats)
    figures = replace(
        _latency(calls, conditions, grouping_of(row.run.dataset).groups),
        flags=tuple(dict.fromkeys(flag for of_repeat in flags for flag in of_repeat)),
        first_shape_ms=float(np.median(first_shapes)) if first_shapes else math.nan,
    )

    caveats = [caveat for caveat in outcome.caveats if caveat.kind != "latency"]
    if len(machines) > 1:
        text = f"Ran on {len(machines)} kinds of hardware; times are from {hardware} alone."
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
    whole = calls.dropna(subset="total_ms")  # an untrained row has no total
    repeats = [times.to_numpy() for _, times in whole.groupby("repeat")["total_ms"]]
    stages = {stage: calls[f"{stage}_ms"].dropna() for stage in STAGES}
    seconds = whole["total_ms"].sum() / 1000
    # Spare images are numbered on from the scored ones, and each is a group of its own.
    groups = np.append(
        groups, groups.max() + 1 + np.arange(calls["image"].to_numpy().max(initial=0))
    )
    sources = [groups[images.to_numpy()] for _, images in whole.groupby("repeat")["image"]]
    return Latency(
        p50=latency.percentile(repeats, 50, sources),
        p95=latency.percentile(repeats, 95, sources),
        p99=latency.percentile(repeats, 99, sources),
        stages={stage: float(times.median()) for stage, times in stages.items() if len(times)},
        images_per_s=float(whole["photos"].sum() / seconds) if seconds else math.nan,
        samples=len(calls),
        repeats=int(calls["repeat"].nunique()),
        load_s=float(np.median([state.load_s for state in conditions])),
        first_call_ms=float(np.median([state.first_call_ms for state in conditions])),
        allocator=conditions[0].allocator,
    )


def disturbances(row: StoredRow, repeat: int) -> list[str]:
    """The flags that one repeat earns."""
    chunks = list(row.measurement.times(repeat))
    threads = row.description().execution.threads or 1
    flags = machine_flags([chunk.conditions for chunk in chunks], threads)
    totals = np.array([call[-1] for chunk in chunks for call in chunk.calls])
    return [*flags, "drifting"] if latency.drifts(totals[~np.isnan(totals)]) else flags


def machine_flags(conditions: Sequence[Conditions], threads: int) -> list[str]:
    """Whether other processes, or a quota or heat, took time from these calls."""
    loads = [state.load for state in conditions]
    seconds = max(LOAD_WINDOW_S, sum(load.seconds for load in loads))
    spare_cores = max(0, conditions[0].cores - threads)
    flags = []
    if sum(load.others_s for load in loads) / seconds > BUSY_CORES + spare_cores / 2:
        flags.append("busy")
    if sum(load.throttled_s for load in loads) / seconds > THROTTLED:
        flags.append("throttled")
    return list(
        dict.fromkeys([*flags, *(flag for state in conditions for flag in state.gpu_flags)])
    )
