"""What `pick` prints: the verdict and the Python that loads its row, or the same as JSON."""

from typing import Any

import msgspec

from detbench.decide.assessment import thresholds_by_detector_class
from detbench.decide.decision import Decision
from detbench.decide.operating_point import OperatingPoint
from detbench.models.setting import LOADING_AXES
from detbench.reports.alternatives import rival_sentence
from detbench.reports.blocks import Block, Code
from detbench.reports.data_notes import data_line
from detbench.reports.row_tables import results_table
from detbench.reports.verdict import caveats_of, verdict_on
from detbench.runs.row import Row
from detbench.runs.table import columns_of
from detbench.suppression.recipe import Recipe


def pick_blocks(decision: Decision) -> list[Block]:
    """Lay out the verdict with a table of its row and of those that tie with it."""
    row = decision.nearest
    verdict = verdict_on(decision.rows, decision)
    rivals = [rival_sentence(rival, decision) for rival in decision.rivals]
    blocks: list[Block] = [
        data_line(row.manifest),
        *verdict.opening(),
        results_table([row, *(rival.row for rival in decision.rivals)]),
        [*verdict.certainty, *caveats_of(row), *rivals, *verdict.alternatives[:1]],
        *verdict.closing(),
    ]
    if decision.row and not row.setting.is_file:
        blocks += ["To load it in Python:", Code(loading_code(row, decision.threshold))]
    return blocks


def pick_json(decision: Decision) -> dict[str, Any]:
    """Describe a decision. `row` has the columns of results.csv, or is null if nothing fits."""
    row = decision.nearest
    point = decision.threshold
    verdict = verdict_on(decision.rows, decision)
    has_code = decision.row and not row.setting.is_file
    return {
        "row": columns_of(row) if decision.row else None,
        "run": str(row.run_folder),
        "budget": decision.budget.texts,
        "rule": decision.budget.rule,
        "fitting": len(decision.fitting),
        "threshold": threshold_json(point) if decision.row and point.is_usable else None,
        "terms": {result.term.text: result.status for result in decision.terms},
        "unproven": decision.unproven,
        "best_proven": _with_run(decision.best_proven) if decision.best_proven else None,
        "rivals": [_with_run(rival.row) for rival in decision.rivals],
        "nearest": None if decision.row else columns_of(row),
        "notes": [*([] if decision.row else [verdict.why]), *verdict.certainty, *caveats_of(row)],
        "python": loading_code(row, point) if has_code else None,
    }


def threshold_json(point: OperatingPoint) -> dict[str, Any] | None:
    """Describe an operating point as bundle.json does."""
    record = point.as_record()
    return None if record is None else dict(msgspec.to_builtins(record))


def _with_run(row: Row) -> dict[str, Any]:
    return {"run": str(row.run_folder), **columns_of(row)}


def loading_code(row: Row, point: OperatingPoint) -> str:
    """Return Python that loads exactly this row's setting, and applies its thresholds."""
    setting = row.setting
    arguments: dict[str, object] = {
        "weights": setting.weights,
        "options": setting.options,
        **setting.values_on(LOADING_AXES),
        "batch": None if setting.batch == 1 else setting.batch,
        "nms": point.recipe or setting.recipe or setting.nms,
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
    lines += [
        f"    {name}={_literal(value)}," for name, value in arguments.items() if value or value == 0
    ]
    lines += [")", '[found] = detector.predict([detbench.read_image("photo.jpg")])']
    if not point.is_usable:
        return "\n".join(lines)
    if by_class := thresholds_by_detector_class(row, point, merged=True):
        lines += [
            f"by_class = {by_class!r}",
            f"thresholds = [by_class.get(name, {point.score!r}) for name in detector.class_names]",
            "shipped = found[found.scores >= [thresholds[label] for label in found.labels]]",
        ]
    else:
        lines.append(f"shipped = found[found.scores >= {point.score!r}]")
    return "\n".join(lines)


def _literal(value: object) -> str:
    """Return Python source for a value. A `Recipe` leaves out most fields that are defaults."""
    if not isinstance(value, Recipe):
        return repr(value)
    defaults = msgspec.structs.asdict(Recipe())
    fields = [
        f"{name}={field!r}"
        for name, field in msgspec.structs.asdict(value).items()
        if name in ("method", "iou") or (name != "goal" and field != defaults[name])
    ]
    return f"detbench.Recipe({', '.join(fields)})"
