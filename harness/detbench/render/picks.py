"""The outcome of `pick`, in words and as JSON."""

from typing import Any

import msgspec

from detbench.decide.budget import BarredLicence, Limit, Measure
from detbench.decide.pick import Pick, Rival
from detbench.render.blocks import Block, Code
from detbench.render.formats import change, figure, points, with_bounds
from detbench.render.summary import data_line, results_table
from detbench.results.row import Row
from detbench.results.table import columns_of
from detbench.suppression.recipe import Recipe

UNITS = {"p50": "ms", "p95": "ms", "throughput": "img/s", "memory": "MB", "gpu-memory": "MB"}
NOTABLY_FASTER = 1.1


def pick_blocks(pick: Pick) -> list[Block]:
    row, data = pick.nearest, data_line(pick.nearest.manifest)
    if pick.row is None:
        why = ", and ".join(_miss(limit, row) for limit in pick.misses)
        nearest = f"Nothing fits. The nearest is row {row.number}, {row.name}: {why}."
        return [data, nearest, results_table([row])]
    rule = "fastest" if pick.by_speed else "most accurate"
    blocks: list[Block] = [
        data,
        f"Pick row {row.number}, {row.name}: the {rule} of the {len(pick.fitting)} that fit. "
        f"AP {with_bounds(row.accuracy.ap)}.",
        results_table([row, *(rival.row for rival in pick.rivals)]),
        [*(_rival(rival, pick.by_speed) for rival in pick.rivals), *_doubts(pick)],
    ]
    if not row.setting.is_file:
        blocks.append(Code(loading_code(row)))
    return blocks


def pick_json(pick: Pick) -> dict[str, Any]:
    """`row` has the columns of results.csv, or is null if nothing fits."""
    row = pick.nearest
    return {
        "row": columns_of(row) if pick.row else None,
        "run": str(row.run_folder),
        "rule": "fastest" if pick.by_speed else "most accurate",
        "fitting": len(pick.fitting),
        "rivals": [
            {"run": str(rival.row.run_folder), **columns_of(rival.row)} for rival in pick.rivals
        ],
        "nearest": None if pick.row else columns_of(row),
        "notes": _doubts(pick) if pick.row else [_miss(limit, row) for limit in pick.misses],
        "python": loading_code(row) if pick.row and not row.setting.is_file else None,
    }


def _amount(measure: Measure, value: float) -> str:
    return points(value) if measure.kind == "accuracy" else f"{figure(value)} {UNITS[measure.name]}"


def _miss(limit: Limit, row: Row) -> str:
    if isinstance(limit, BarredLicence):
        return f"its licence is {row.plan.licence or 'not stated'}"
    measure, found = limit.measure, limit.measure.of(row)
    if not found.is_known:
        return f"its {measure.name} was not measured"
    amounts = _amount(measure, found.value), _amount(measure, limit.limit)
    return f"its {measure.name} is {amounts[0]}, against {amounts[1]}"


def _rival(rival: Rival, by_speed: bool) -> str:
    opening = f"Row {rival.row.number}, {rival.row.name}, cannot be told from it in"
    if by_speed:
        return f"{opening} speed."
    if rival.speedup > NOTABLY_FASTER:
        return f"{opening} AP: {change(rival.ap_change)}, and is {rival.speedup:.1f} times as fast."
    return f"{opening} AP: {change(rival.ap_change)}."


def _doubts(pick: Pick) -> list[str]:
    row, doubts = pick.nearest, []
    if pick.weights_have_changed:
        doubts.append(
            f"{row.setting.weights_path} has changed since this was measured, so the code below "
            "loads another model. Measure that one with `detbench run --add-to`."
        )
    if row.latency.flags:
        doubts.append(f"Its timing is flagged: {' '.join(row.latency.flags)}.")
    for bound in pick.narrow_fits:
        reach = _amount(bound.measure, bound.worst_case(row))
        doubts.append(
            f"It fits narrowly: the interval of its {bound.measure.name} reaches {reach}."
        )
    return doubts


def loading_code(row: Row) -> str:
    """Python that loads exactly this row's setting."""
    setting = row.setting
    arguments: dict[str, object] = {
        "weights": setting.weights,
        "options": setting.options,
        "device": setting.device,
        "runtime": setting.runtime,
        "precision": setting.precision,
        "threads": setting.threads,
        "size": setting.size,
        "batch": None if setting.batch == 1 else setting.batch,
        "nms": setting.recipe or setting.nms,
        "calibration": str(row.stored.calibration_path.resolve()) if setting.calibration else None,
        "plugins": list(setting.plugins),
    }
    # A detector whose classes all come from the dataset may have been prompted with them.
    if set(row.dataset.class_names).issuperset(row.stored.detector_classes()):
        arguments["class_names"] = list(row.dataset.class_names)
    lines = ["import detbench", ""]
    if "glibc" in row.latency.allocator:
        lines.append("detbench.keep_freed_memory()  # as when it was timed")
    lines += ["detector = detbench.load_detector(", f"    {setting.detector!r},"]
    lines += [f"    {name}={_literal(value)}," for name, value in arguments.items() if value]
    return "\n".join(
        [*lines, ")", '[found] = detector.predict([detbench.read_image("photo.jpg")])']
    )


def _literal(value: object) -> str:
    if not isinstance(value, Recipe):
        return repr(value)
    defaults = msgspec.structs.asdict(Recipe())
    fields = [
        f"{name}={field!r}"
        for name, field in msgspec.structs.asdict(value).items()
        if name in ("method", "iou") or field != defaults[name]
    ]
    return f"detbench.Recipe({', '.join(fields)})"
