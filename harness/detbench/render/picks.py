"""The outcome of `pick`, in words and as JSON."""

import math
import shlex
from typing import Any

import msgspec

from detbench.decide.budget import BarredLicence, Limit, Measure, Unproven
from detbench.decide.pick import Pick, Rival
from detbench.decide.ranking import TIE
from detbench.render.blocks import Block, Code
from detbench.render.data import data_line, data_notes
from detbench.render.formats import change, figure, points, roughly, with_bounds
from detbench.render.summary import named, results_table, row_notes
from detbench.results.row import Row
from detbench.results.table import columns_of
from detbench.store.config import MOST_REPEATS
from detbench.suppression.recipe import Recipe

UNITS = {
    "p50": "ms",
    "p95": "ms",
    "p99": "ms",
    "throughput": "img/s",
    "memory": "MB",
    "gpu-memory": "MB",
}
NOTABLY_FASTER = 1.1


def pick_blocks(pick: Pick) -> list[Block]:
    row, data = pick.nearest, data_line(pick.nearest.manifest)
    if pick.row is None:
        why = ", and ".join(missed(limit, row) for limit in pick.misses)
        nearest = f"Nothing fits. The nearest is {named(row)}: {why}."
        return [data, nearest, results_table([row]), _caveats(row)]
    ap = "AP" if len(row.basis) == len(row.dataset) else "Clean AP"
    blocks: list[Block] = [
        data,
        f"Pick {named(row)}: {_rule(pick)}. {ap} {with_bounds(row.judged.ap)}.",
        results_table([row, *(rival.row for rival in pick.rivals)]),
        [*doubts(pick), *(_rival(rival, pick.by_speed) for rival in pick.rivals)],
        _threshold(pick),
    ]
    if row.execution.provider:
        blocks.append(f"To ship it without torch: {export_command(row)}")
    if not row.setting.is_file:
        blocks.append(Code(loading_code(row)))
    return blocks


def export_command(row: Row) -> str:
    return shlex.join(["detbench", "export", f"{row.run_folder}:{row.number}", "--out", "shipped"])


def _rule(pick: Pick) -> str:
    among = f"the {len(pick.fitting)} that fit"
    if len(pick.fitting) == 1:
        return "the only one that fits"
    if pick.by_speed:
        return f"the fastest per image of {among}"
    if pick.tied > 1:
        return f"of {among}, the fastest of the {pick.tied} within {points(TIE)} of the best AP"
    return f"the most accurate of {among}"


def _threshold(pick: Pick) -> str:
    """Offer the recipe of the row's sweep, or a sweep."""
    row = pick.nearest
    if pick.sweep is None:
        sweep = shlex.join(["detbench", "sweep", f"{row.run_folder}:{row.number}"])
        return f"For a score threshold to ship: {sweep}" if row.has_candidates else ""
    point, goal = pick.sweep.record.points[0], pick.sweep.record.goal
    if point.threshold is None:
        return f"Its sweep found no score threshold that gives {goal}."
    return (
        f"Its sweep chose the score threshold {point.threshold:.3f} for {goal}: precision "
        f"{points(point.precision)} and recall {points(point.recall)} on held-out images. To ship "
        f"that, give nms={str(pick.sweep.recipe_path.resolve())!r} below."
    )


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
        "unproven": [unproven.bound.measure.name for unproven in pick.unproven],
        "threshold": pick.sweep.record.points[0].threshold if pick.sweep else None,
        "swept_recipe": str(pick.sweep.recipe_path) if pick.sweep else None,
        "nearest": None if pick.row else columns_of(row),
        "notes": doubts(pick) if pick.row else [missed(limit, row) for limit in pick.misses],
        "python": loading_code(row) if pick.row and not row.setting.is_file else None,
    }


def _amount(measure: Measure, value: float) -> str:
    return points(value) if measure.kind == "accuracy" else f"{figure(value)} {UNITS[measure.name]}"


def missed(limit: Limit, row: Row) -> str:
    if isinstance(limit, BarredLicence):
        return f"its licence is {row.plan.licence or 'not stated'}"
    measure, found = limit.measure, limit.measure.of(row)
    if not found.is_known:
        return f"its {measure.name} was not measured"
    amounts = _amount(measure, found.value), _amount(measure, limit.limit)
    return f"its {measure.name} is {amounts[0]}, against {amounts[1]}"


def _rival(rival: Rival, by_speed: bool) -> str:
    opening = f"Row {rival.row.reference}, {rival.row.name}, cannot be told from it in"
    if by_speed:
        return f"{opening} speed."
    text = f"{opening} AP: {change(rival.ap_change)}"
    if rival.speedup > NOTABLY_FASTER:
        text += f", and is {rival.speedup:.1f} times as fast"
    if rival.more_images > 0:
        text += f". About {roughly(rival.more_images)} more images would tell"
    return f"{text}."


def _caveats(row: Row) -> list[str]:
    return [*data_notes([row]), *row_notes(row)]


def doubts(pick: Pick) -> list[str]:
    row = pick.nearest
    texts = [_unproven(unproven, row) for unproven in pick.unproven]
    if proven := pick.best_proven:
        texts.append(f"The best row whose tail is proven is {proven.reference}, {proven.name}.")
    if pick.weights_have_changed:
        texts.append(
            f"{row.setting.weights_path} has changed since this was measured, and is now "
            "another model. Measure that one with `detbench run --add-to`."
        )
    for bound in pick.narrow_fits:
        reach = _amount(bound.measure, bound.worst_case(row))
        texts.append(f"It fits narrowly: the interval of its {bound.measure.name} reaches {reach}.")
    return texts + _caveats(row)


def _unproven(unproven: Unproven, row: Row) -> str:
    measure, limit = unproven.bound
    text = (
        f"Its {measure.name} is unproven: {unproven.over} of {unproven.calls:,} calls took over "
        f"{_amount(measure, limit)}"
    )
    per_repeat = row.plan.timed_calls or max(1, row.images // row.setting.batch)
    repeats = row.plan.repeats + math.ceil(((unproven.needed or 0) - unproven.calls) / per_repeat)
    if unproven.needed is None or repeats > MOST_REPEATS:
        return f"{text}, and more calls are unlikely to settle it."
    command = ["detbench", "run", "--add-to", f"{row.run_folder}:{row.number}"]
    return (
        f"{text}, and it takes {unproven.needed:,} such calls to show. To prove it: "
        f"{shlex.join(command)} --repeats {repeats}"
    )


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
        "tile": setting.tile,
        "batch": None if setting.batch == 1 else setting.batch,
        "nms": setting.recipe or setting.nms,
        "class_map": row.stored.run.task.class_map,
        "max_detections": row.stored.run.task.max_detections,
        "calibration": str(row.stored.calibration_path.resolve()) if setting.calibration else None,
        "card": str(row.stored.card_path.resolve()) if setting.card else None,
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
