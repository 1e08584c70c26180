"""The outcome of `compare`, in words and as JSON."""

import shlex
from collections.abc import Callable
from typing import Any

from detbench.core.interval import Interval
from detbench.decide.comparison import Comparison, Finding, Pair, Standing
from detbench.decide.harm import ThresholdChange
from detbench.decide.pairing import Difference
from detbench.metrics.latency import FEWEST_CALLS, FEWEST_REPEATS
from detbench.reports.blocks import Block, Code, Table
from detbench.reports.data_notes import data_line, data_notes
from detbench.reports.figures import change, figure, points, roughly
from detbench.reports.picks import threshold_json
from detbench.reports.repeating import measuring_commands, without
from detbench.reports.tables import row_notes
from detbench.reports.terms import score_text
from detbench.runs.comparability import Obstacle
from detbench.runs.row import Row

CLASSES_SHOWN = 8
OUTDATED = {Obstacle.OTHER_SAMPLE, Obstacle.OTHER_CAP}
OBSTACLES = {
    None: "",
    Obstacle.OTHER_IMAGES: "the images differ",
    Obstacle.OTHER_LABELS: "the labels or classes differ",
    Obstacle.OTHER_SAMPLE: "the sample changed, since --limit no longer takes the first images",
    Obstacle.OTHER_CAP: "the runs count different numbers of boxes per image",
    Obstacle.ALL_COPIES: "nearly every image is also in a split that training uses",
    Obstacle.DISTURBED: "a row's timing is flagged, so measure it again on a quiet machine",
    Obstacle.FEW_CALLS: f"p95 needs {FEWEST_CALLS[95]} timed calls in both runs",
    Obstacle.FEW_GROUPS: "the images form too few groups for an interval",
    Obstacle.OTHER_HARDWARE: "the hardware differs",
    Obstacle.NOT_TIMED: "a row has no p50",
    Obstacle.FEW_IMAGES: "too few images for an interval",
    Obstacle.FEW_REPEATS: f"a latency gate needs --repeats {FEWEST_REPEATS} or more in both runs",
}


def comparison_blocks(comparison: Comparison) -> list[Block]:
    headers = ["row", "gate", "AP", "change (95%)", "p50 ms", "change (95%)"]
    lines = [
        [
            pair.name,
            pair.verdict or "-",
            " → ".join(map(points, _both(pair, _ap))),
            change(pair.ap_change),
            " → ".join(map(figure, _both(pair, _p50))),
            change(pair.latency_change, "%"),
        ]
        for pair in comparison.pairs
    ]
    if not comparison.gate.is_set:
        for line in (headers, *lines):
            del line[1]
    blocks: list[Block] = [_data(comparison), Table(headers, lines, left=len(headers) - 4)]
    blocks.append(_data_notes(comparison))
    for pair in comparison.pairs:
        if details := _details(pair):
            blocks += [f"{pair.name}:", details]
    if command := _baseline_command(comparison):
        blocks += ["To make the baseline again, where it was first made:", Code(command)]
    if comparison.verdict:
        is_unsure = any(found.is_unsure for pair in comparison.pairs for found in pair.findings)
        why = ", as --if-unsure pass allows" if is_unsure and comparison.verdict == "pass" else ""
        blocks.append(f"Gate: {comparison.verdict}{why}.")
    return blocks


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    pairs = [
        {
            "name": pair.name,
            "rows": _both(pair, lambda row: row.number),
            "ap": _both(pair, _ap),
            "p50_ms": _both(pair, _p50),
            "ap_change": pair.ap_change._asdict(),
            "smallest_drop_ruled_out": pair.smallest_drop_ruled_out,
            **_threshold_json(pair.at_threshold),
            "by_size": {size: interval._asdict() for size, interval in pair.by_size.items()},
            "by_class": {name: interval._asdict() for name, interval in pair.by_class.items()},
            "by_slice": {name: interval._asdict() for name, interval in pair.by_slice.items()},
            "latency_change": pair.latency_change._asdict(),
            "p95_change": pair.p95_change._asdict(),
            "accuracy_blocked": OBSTACLES[pair.accuracy_obstacle],
            "latency_blocked": OBSTACLES[pair.latency_obstacle],
            "differences": [_difference(difference) for difference in pair.differences],
            "verdict": pair.verdict,
            "reasons": _reasons(pair),
            "caveats": _caveats(pair),
        }
        for pair in comparison.pairs
    ]
    return {
        "data": _data(comparison),
        "notes": _data_notes(comparison),
        "gate": comparison.gate,
        "verdict": comparison.verdict,
        "pairs": pairs,
        "baseline_command": _baseline_command(comparison),
    }


def _threshold_json(found: ThresholdChange | None) -> dict[str, Any]:
    promises = found.promises if found else []
    return {
        "thresholds": [threshold_json(found.before), threshold_json(found.after)]
        if found
        else None,
        "at_threshold": {
            promise.name: {
                "before": promise.before,
                "after": promise.after,
                "change": promise.change._asdict(),
            }
            for promise in promises
        },
    }


def _ap(row: Row) -> float:
    return row.judged.ap.value


def _p50(row: Row) -> float:
    return row.latency.p50.value


def _both(pair: Pair, of: Callable[[Row], Any]) -> list[Any]:
    return [of(row) if row else None for row in (pair.before, pair.after)]


def _data(comparison: Comparison) -> str:
    before = [pair.before for pair in comparison.pairs if pair.before]
    after = [pair.after for pair in comparison.pairs if pair.after]
    return " Against: ".join(dict.fromkeys(data_line(row.manifest) for row in (*before, *after)))


def _data_notes(comparison: Comparison) -> list[str]:
    rows = [row for pair in comparison.pairs for row in (pair.after, pair.before) if row]
    return data_notes(rows)


def _baseline_command(comparison: Comparison) -> str | None:
    """The baseline's own commands, into a new folder, if its age is what blocks the comparison."""
    for pair in comparison.pairs:
        obstacles = {pair.accuracy_obstacle, pair.latency_obstacle}
        if not pair.before or not pair.after or not obstacles & OUTDATED:
            continue
        cap = pair.after.manifest.config.max_detections
        more = ["--max-detections", str(cap)] if cap else []
        commands = measuring_commands(pair.before.manifest, f"{pair.before.run_folder}-new")
        return " && ".join(
            shlex.join([*without(words[:-2], "--max-detections")[0], *more, *words[-2:]])
            for words in commands
        )
    return None


def _caveats(pair: Pair) -> list[str]:
    """What limits either row. One that failed has said why already."""
    before, after = (
        row_notes(row) if row and row.status != "failed" else []
        for row in (pair.before, pair.after)
    )
    return [
        *(f"Both rows: {note}" for note in before if note in after),
        *(f"The earlier row: {note}" for note in before if note not in after),
        *(f"The later row: {note}" for note in after if note not in before),
    ]


def _reasons(pair: Pair) -> list[str]:
    after = pair.after
    match pair.standing:
        case Standing.FAILED if after:
            return [f"The row failed: {' '.join(caveat.text for caveat in after.caveats)}"]
        case Standing.LOST:
            return [f"The row is {after.status if after else 'gone'}."]
        case Standing.NEW:
            return ["Nothing earlier to compare with."]
        case Standing.UNTRAINED:
            return ["Untrained rows have no accuracy or total latency."]
        case Standing.AMBIGUOUS:
            return ["Several rows could be its partner. Name the two, as in RUN:3."]
    findings = [found for found in pair.findings if found.verdict != "pass" or found.is_unsure]
    reasons = [_finding(finding, pair) for finding in findings]
    if pair.is_challenger:
        reasons.insert(0, "This is the best new model of the later run, which kept its old choice.")
    return reasons


def _finding(finding: Finding, pair: Pair) -> str:
    """Say why one limit of the gate is not clearly met."""
    if finding.obstacle:
        return f"{finding.measure} cannot be judged: {OBSTACLES[finding.obstacle]}."
    is_latency = finding.measure in ("p50", "p95")
    harm = f"{'rise' if is_latency else 'drop'} in {finding.measure}"
    limit = f"{finding.limit:g}%" if is_latency else f"{finding.limit:g} points"
    if finding.verdict == "regression":
        where = f" on {finding.slice}" if finding.slice else ""
        where = where if is_latency or finding.measure == "AP" else " at the shipped threshold"
        return f"The {harm}{where} is clearly over {limit}."
    text = f"The {harm} may or may not be over {limit}."
    if is_latency:
        return f"{text} More repeats would tell."
    text += (
        f" The smallest drop that these images rule out is {points(pair.smallest_drop_ruled_out)}."
    )
    if finding.more_images > 0:
        text += f" About {roughly(finding.more_images)} more images would tell, with 80% power."
    return text


def _at_threshold(found: ThresholdChange) -> str:
    """Say what each side ships, and how the earlier side's promises fare."""
    sides = found.before, found.after
    scores = " → ".join(
        score_text(side.score) + " and by class" * bool(side.by_class) for side in sides
    )
    figures = {
        "precision": " → ".join(points(side.precision.value) for side in sides),
        "recall": " → ".join(points(side.recall.value) for side in sides),
    }
    for name, before, after, interval, *_ in found.promises:
        figures[name] = f"{points(before)} → {points(after)}, a change of {change(interval)}"
    listed = "; ".join(f"{name} {text}" for name, text in figures.items())
    return f"At each side's own score threshold ({scores}): {listed}."


def _difference(difference: Difference) -> str:
    name, *values = difference
    return f"{name} " + " → ".join("none" if v in (None, "", {}) else str(v) for v in values)


def _details(pair: Pair) -> list[str]:
    details = _reasons(pair) + _caveats(pair)
    told = {finding.obstacle for finding in pair.findings}
    for what, obstacle in ("Accuracy", pair.accuracy_obstacle), ("Latency", pair.latency_obstacle):
        if obstacle and obstacle not in told:
            details.append(f"{what} is not compared: {OBSTACLES[obstacle]}.")
    if pair.at_threshold:
        details.append(_at_threshold(pair.at_threshold))
    if any(interval.value for interval in pair.by_class.values()):
        sizes = [
            f"{size} {change(found)}" for size, found in pair.by_size.items() if found.is_known
        ]
        details += [f"By size: {', '.join(sizes)}.", _clearest("class", pair.by_class)]
        details += [_clearest("slice", pair.by_slice)] if pair.by_slice else []
    if pair.p95_change.has_bounds:
        details.append(f"p95: {change(pair.p95_change, '%')}.")
    if pair.differences:
        details.append(f"Differs in: {'; '.join(map(_difference, pair.differences))}.")
    return details


def _clearest(part: str, changes: dict[str, Interval]) -> str:
    ranked = sorted(changes, key=lambda c: (not changes[c].excludes_zero, -abs(changes[c].value)))
    shown = ", ".join(f"{name} {change(changes[name])}" for name in ranked[:CLASSES_SHOWN])
    if len(ranked) > CLASSES_SHOWN:
        return f"By {part} (the clearest {CLASSES_SHOWN} of {len(ranked)}): {shown}."
    return f"By {part}: {shown}."
