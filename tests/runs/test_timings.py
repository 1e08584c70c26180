from msgspec.structs import replace

import detbench
from detbench.core.machine import Load
from detbench.runs.store.chunks import Conditions
from detbench.runs.timings import machine_flags, with_timings


def test_flags_for_a_busy_or_throttled_machine():
    calm = Conditions(hardware="", cores=2, allocator="", load_s=0)
    loads = Load(10, 0.1, 0), Load(10, 8, 0), Load(10, 0, 1)
    raised = [machine_flags([replace(calm, load=load)], threads=2) for load in loads]
    assert raised == [[], ["busy"], ["throttled"]]


def test_latency_is_never_pooled_across_hardware(copy):
    row = detbench.open_run(copy).rows[0].stored
    *_, last = row.measurement.times(1)
    last.conditions.hardware = "another"
    row.measurement.add("repeat1", 32, last)
    outcome = with_timings(row.outcome(), row, [1])
    assert outcome.execution.hardware != "another"
    assert (outcome.latency.samples, "2 kinds" in outcome.caveats[-1].text) == (32, True)
