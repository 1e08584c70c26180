"""Format the result of `compare`, as text and as JSON.

A *pair* is a row (one setting with its results) from the earlier run, and its match in the later
run. The *gate* holds the limits on how far accuracy may drop and latency may rise.
"""

import shlex
from collections.abc import Callable
from typing import Any

from detbench.core.interval import Interval
from detbench.decide.comparison import Comparison
from detbench.decide.harm import ThresholdChange
from detbench.decide.pairing import Difference
from detbench.decide.row_pair import Finding, Pair, Standing
from detbench.metrics.latency import FEWEST_CALLS, FEWEST_REPEATS
from detbench.reports.blocks import Block, Code, Table
from detbench.reports.data_notes import data_line, data_notes
from detbench.reports.figures import change, figure, points, roughly
from detbench.reports.picks import threshold_json
from detbench.reports.repeating import measuring_commands, split_off_flag
from detbench.reports.row_tables import row_notes
from detbench.reports.terms import score_text
from detbench.runs.comparability import Obstacle
from detbench.runs.row import Row

MAX_CHANGES_SHOWN = 8  # set by judgement: classes or slices
# Measuring the earlier run again would remove these obstacles.
OUTDATED_BASELINE = {Obstacle.OTHER_SAMPLE, Obstacle.OTHER_CAP}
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
    """Lay out a table of the pairs, then each pair's details, and last the gate's verdict."""
    headers = ["row", "gate", "AP", "change (95%)", "p50 ms", "change (95%)"]
    lines = [
        [
            pair.name,
            pair.verdict or "-",
            " → ".join(map(points, _before_and_after(pair, _ap))),
            change(pair.ap_change),
            " → ".join(map(figure, _before_and_after(pair, _p50))),
            change(pair.latency_change, "%"),
        ]
        for pair in comparison.pairs
    ]
    if not comparison.gate.is_set:  # The gate's column would be empty.
        for line in (headers, *lines):
            del line[1]
    table = Table(headers, lines, left=len(headers) - 4)
    blocks: list[Block] = [_data_line(comparison), table, _data_notes(comparison)]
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
    """Return what `compare --json` prints. AP and all the changes are fractions."""
    pairs = [
        {
            "name": pair.name,
            "rows": _before_and_after(pair, lambda row: row.number),
            "ap": _before_and_after(pair, _ap),
            "p50_ms": _before_and_after(pair, _p50),
            "ap_change": pair.ap_change._asdict(),
            "smallest_drop_ruled_out": pair.smallest_drop_ruled_out,
            **_threshold_json(pair.at_threshold),
            "by_size": _intervals_json(pair.by_size),
            "by_class": _intervals_json(pair.by_class),
            "by_slice": _intervals_json(pair.by_slice),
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
        "data": _data_line(comparison),
        "notes": _data_notes(comparison),
        "gate": comparison.gate,
        "verdict": comparison.verdict,
        "pairs": pairs,
        "baseline_command": _baseline_command(comparison),
    }


def _intervals_json(changes: dict[str, Interval]) -> dict[str, Any]:
    return {name: interval._asdict() for name, interval in changes.items()}


def _threshold_json(change: ThresholdChange | None) -> dict[str, Any]:
    """Return both rows' score thresholds, and how precision and recall change at them."""
    if change is None:
        return {"thresholds": None, "at_threshold": {}}
    return {
        "thresholds": [threshold_json(change.before), threshold_json(change.after)],
        "at_threshold": {
            name: {"before": before, "after": after, "change": interval._asdict()}
            for name, before, after, interval, *_ in change.promises
        },
    }


def _ap(row: Row) -> float:
    return row.judged.ap.value


def _p50(row: Row) -> float:
    return row.latency.p50.value


def _before_and_after(pair: Pair, getter: Callable[[Row], Any]) -> list[Any]:
    """Apply `getter` to a pair's earlier and later row. A missing row gives `None`."""
    return [getter(row) if row else None for row in (pair.before, pair.after)]


def _data_line(comparison: Comparison) -> str:
    """Describe the data of both runs, or only once if it is the same."""
    before = [pair.before for pair in comparison.pairs if pair.before]
    after = [pair.after for pair in comparison.pairs if pair.after]
    return " Against: ".join(dict.fromkeys(data_line(row.manifest) for row in (*before, *after)))


def _data_notes(comparison: Comparison) -> list[str]:
    rows = [row for pair in comparison.pairs for row in (pair.after, pair.before) if row]
    return data_notes(rows)


def _baseline_command(comparison: Comparison) -> str | None:
    """Return a command that measures the earlier run again, if being outdated is what blocks it.

    The command writes to a new folder, and takes the later run's `--max-detections`.
    """
    for pair in comparison.pairs:
        obstacles = {pair.accuracy_obstacle, pair.latency_obstacle}
        if not pair.before or not pair.after or not obstacles & OUTDATED_BASELINE:
            continue
        max_detections = pair.after.manifest.config.max_detections
        flags = ["--max-detections", str(max_detections)] if max_detections else []
        commands = measuring_commands(pair.before.manifest, f"{pair.before.run_folder}-new")
        # The last two words of each command name its folder, and they stay last.
        return " && ".join(
            shlex.join([*split_off_flag(words[:-2], "--max-detections")[0], *flags, *words[-2:]])
            for words in commands
        )
    return None


def _caveats(pair: Pair) -> list[str]:
    """Return the notes on both rows. A failed row is left out, because `_reasons` covers it."""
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
    """Say why a pair could not be compared, or else which limits it does not clearly meet."""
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
    reasons = [_explain_finding(finding, pair) for finding in findings]
    if pair.is_challenger:
        reasons.insert(0, "This is the best new model of the later run, which kept its old choice.")
    return reasons


def _explain_finding(finding: Finding, pair: Pair) -> str:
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


def _threshold_sentence(found: ThresholdChange) -> str:
    """Give both rows' score thresholds, and the change in precision and recall at them."""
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
    """Describe a setting that differs between the rows, as in `size 320 → 640`."""
    name, *values = difference
    return f"{name} " + " → ".join(
        "none" if value in (None, "", {}) else str(value) for value in values
    )


def _details(pair: Pair) -> list[str]:
    """Return the sentences under a pair: its verdict's reasons, its caveats and its breakdowns."""
    details = _reasons(pair) + _caveats(pair)
    explained = {finding.obstacle for finding in pair.findings}
    for what, obstacle in ("Accuracy", pair.accuracy_obstacle), ("Latency", pair.latency_obstacle):
        if obstacle and obstacle not in explained:
            details.append(f"{what} is not compared: {OBSTACLES[obstacle]}.")
    if pair.at_threshold:
        details.append(_threshold_sentence(pair.at_threshold))
    if any(interval.value for interval in pair.by_class.values()):
        sizes = [
            f"{size} {change(found)}" for size, found in pair.by_size.items() if found.is_known
        ]
        details += [f"By size: {', '.join(sizes)}.", _clearest_changes("class", pair.by_class)]
        if pair.by_slice:
            details.append(_clearest_changes("slice", pair.by_slice))
    if pair.p95_change.has_bounds:
        details.append(f"p95: {change(pair.p95_change, '%')}.")
    if pair.differences:
        details.append(f"Differs in: {'; '.join(map(_difference, pair.differences))}.")
    return details


def _clearest_changes(part: str, changes: dict[str, Interval]) -> str:
    """List the changes in AP by class or by slice: significant ones first, and then the largest."""
    ranked = sorted(
        changes, key=lambda name: (not changes[name].excludes_zero, -abs(changes[name].value))
    )
    shown = ", ".join(f"{name} {change(changes[name])}" for name in ranked[:MAX_CHANGES_SHOWN])
    if len(ranked) > MAX_CHANGES_SHOWN:
        return f"By {part} (the clearest {MAX_CHANGES_SHOWN} of {len(ranked)}): {shown}."
    return f"By {part}: {shown}."
