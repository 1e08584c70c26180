"""What changed between two runs or two rows, and whether that passes a gate."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import msgspec

from detbench.analysis import latency
from detbench.analysis.bootstrap import Interval, resample
from detbench.core.errors import DetbenchError
from detbench.report.blocks import Block, Table
from detbench.report.formats import change, figure, points
from detbench.report.summary import data_line
from detbench.run.columns import SETTINGS
from detbench.run.folder import Row

PASS, INCONCLUSIVE, REGRESSION = VERDICTS = ("pass", "inconclusive", "regression")
EXIT_CODES = {PASS: 0, REGRESSION: 1, INCONCLUSIVE: 3}
SIZES = ("small", "medium", "large")
CLASSES_SHOWN = 8
_DESCRIBING = (
    *SETTINGS,
    "nms_method",
    "nms_iou",
    "score_floor",
    "max_detections",
    "provider",
    "hardware",
    "allocator",
)


class Gate(msgspec.Struct):
    max_ap_drop: float | None = None
    """In points."""
    max_latency_rise: float | None = None
    """In per cent of p50."""

    @property
    def is_set(self) -> bool:
        return self != Gate()


class Change(msgspec.Struct):
    """Later minus earlier, with a 95% interval. AP is in fractions; latency is relative."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, interval: Interval) -> "Change":
        return cls(*(None if each != each else each for each in interval))

    def text(self, unit: str = "") -> str:
        return change(msgspec.structs.astuple(self), unit)

    @property
    def is_clear(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


class Pair(msgspec.Struct):
    name: str
    rows: tuple[int | None, int | None]
    ap: tuple[float | None, float | None] = (None, None)
    p50_ms: tuple[float | None, float | None] = (None, None)
    ap_change: Change = msgspec.field(default_factory=Change)
    by_size: dict[str, Change] = {}
    by_class: dict[str, Change] = {}
    latency_change: Change = msgspec.field(default_factory=Change)
    accuracy_blocked: str = ""
    latency_blocked: str = ""
    differences: list[str] = []
    verdict: str | None = None
    reasons: list[str] = []


class Comparison(msgspec.Struct):
    data: str
    gate: Gate
    verdict: str | None
    pairs: list[Pair]


def compare(before: Sequence[Row], after: Sequence[Row], gate: Gate) -> Comparison:
    pairs = [_compare_pair(old, new, gate) for old, new in _pair_up(before, after)]
    verdicts = [pair.verdict for pair in pairs if pair.verdict]
    overall = max(verdicts, key=VERDICTS.index, default=INCONCLUSIVE) if gate.is_set else None
    data = " Against: ".join(dict.fromkeys(data_line(side[0].run) for side in (before, after)))
    return Comparison(data, gate, overall, pairs)


def _pair_up(before: Sequence[Row], after: Sequence[Row]) -> list[tuple[Row | None, Row | None]]:
    """Two single rows are a pair. Otherwise settings must match; weights and threads may not."""
    if not before or not after:
        raise DetbenchError("There are no rows to compare")
    if len(before) == len(after) == 1:
        return [(before[0], after[0])]
    partner: dict[Row, Row] = {}
    for ignored in ((), ("weights",), ("weights", "threads")):
        for old in (row for row in before if row not in partner):
            free = (new for new in after if new not in partner.values())
            alike = [n for n in free if all(old[s] == n[s] for s in SETTINGS if s not in ignored)]
            alike.sort(
                key=lambda new: PurePath(new["weights"]).name != PurePath(old["weights"]).name
            )
            if alike:
                partner[old] = alike[0]
    added = [(None, new) for new in after if new not in partner.values()]
    return [*((old, partner.get(old)) for old in before), *added]


def _compare_pair(old: Row | None, new: Row | None, gate: Gate) -> Pair:
    names = dict.fromkeys(row.name for row in (old, new) if row)

    def both(column: str) -> tuple[Any, Any]:
        return old[column] if old else None, new[column] if new else None

    pair = Pair(" → ".join(names), both("row"), both("AP"), both("p50_ms"))
    worked = old is not None and old["status"] in ("ok", "untrained")
    if new is not None and new["status"] == "failed":
        return _judged(pair, gate, [(REGRESSION, f"The row failed: {new['note']}")])
    if old is None or not worked:
        return _judged(pair, gate, [("", "Nothing earlier to compare with.")])
    if new is None or new["status"] not in ("ok", old["status"]):
        return _judged(
            pair, gate, [(REGRESSION, f"The row is {new['status'] if new else 'gone'}.")]
        )
    pair.differences = _differences(old, new)
    if old["status"] == "untrained":
        return _judged(pair, gate, [("", "Untrained rows have no accuracy or total latency.")])
    _compare_accuracy(pair, old, new)
    _compare_latency(pair, old, new)
    findings = []
    if gate.max_ap_drop is not None:
        own = pair.ap_change
        drop = Change(*(None if each is None else -each for each in (own.value, own.high, own.low)))
        findings.append(
            _judge("AP", "drop", drop, gate.max_ap_drop, "points", pair.accuracy_blocked)
        )
    if gate.max_latency_rise is not None and old["device"]:
        few = f"a latency gate needs --repeats {latency.FEWEST_REPEATS} or more in both runs"
        blocked = pair.latency_blocked or few * (pair.latency_change.low is None)
        findings.append(
            _judge("p50", "rise", pair.latency_change, gate.max_latency_rise, "%", blocked)
        )
    return _judged(pair, gate, findings)


def _judged(pair: Pair, gate: Gate, findings: list[tuple[str, str]]) -> Pair:
    pair.reasons = [reason for _, reason in findings if reason]
    verdicts = [verdict for verdict, _ in findings if verdict]
    pair.verdict = max(verdicts, key=VERDICTS.index) if gate.is_set and verdicts else None
    return pair


def _judge(
    what: str, verb: str, harm: Change, limit: float, unit: str, blocked: str
) -> tuple[str, str]:
    """A verdict needs the whole interval on one side of the limit."""
    if blocked or harm.low is None or harm.high is None:
        return (
            INCONCLUSIVE,
            f"{what} cannot be judged: {blocked or 'too few photos for an interval'}.",
        )
    if 100 * harm.high <= limit + 1e-9:
        return PASS, ""
    allowed = f"{limit:g} {unit}".replace(" %", "%")
    if 100 * harm.low > limit:
        return REGRESSION, f"The {verb} in {what} is clearly over {allowed}."
    more = "photos" if what == "AP" else "repeats"
    return (
        INCONCLUSIVE,
        f"The {verb} in {what} may or may not be over {allowed}; more {more} would tell.",
    )


def other_data(old: Row, new: Row) -> str:
    """Why two rows' accuracy cannot be compared, if so."""
    was, now = old.run.manifest.data, new.run.manifest.data
    if was.labels_sha256 != now.labels_sha256:
        same_photos = list(old.run.dataset.image_ids) == list(new.run.dataset.image_ids)
        return "the labels or classes differ" if same_photos else "the images differ"
    return "the images differ" * (len({was.photos_sha256, now.photos_sha256} - {""}) > 1)


def _compare_accuracy(pair: Pair, old: Row, new: Row) -> None:
    pair.accuracy_blocked = other_data(old, new)
    if pair.accuracy_blocked:
        return
    earlier, later = old.evaluate(), new.evaluate()
    whole, *sizes = (resample(later, size) - resample(earlier, size) for size in range(4))
    pair.ap_change = Change.of(whole.interval())
    pair.by_size = {
        name: Change.of(each.interval()) for name, each in zip(SIZES, sizes, strict=True)
    }
    named = enumerate(earlier.dataset.class_names)
    pair.by_class = {name: Change.of(whole.of_class(at)) for at, name in named if whole.photos[at]}


def _compare_latency(pair: Pair, old: Row, new: Row) -> None:
    if None in pair.p50_ms:
        pair.latency_blocked = "a row has no p50"
    elif old["hardware"] != new["hardware"]:
        pair.latency_blocked = "the hardware differs"
    else:
        pair.latency_change = Change.of(latency.median_change(old.latencies(), new.latencies()))


def _differences(old: Row, new: Row) -> list[str]:
    sides = [
        {name: row[name] for name in _DESCRIBING}
        | {"weights' hash": row.cell.weights_sha256[:12], **row.run.manifest.versions}
        | {
            f"hash of {PurePath(p).name}": h[:12]
            for p, h in row.run.manifest.file_sha256.items()
            if p.endswith((".py", ".toml"))
        }
        for row in (old, new)
    ]
    values = {name: [side.get(name) for side in sides] for name in sides[0] | sides[1]}
    return [
        f"{name} " + " → ".join("none" if each in (None, "") else str(each) for each in both)
        for name, both in values.items()
        if both[0] != both[1]
    ]


def comparison_blocks(comparison: Comparison) -> list[Block]:
    gated = comparison.gate.is_set
    rows = [
        [
            pair.name,
            *([pair.verdict or "-"] * gated),
            " → ".join(map(points, pair.ap)),
            pair.ap_change.text(),
            " → ".join(map(figure, pair.p50_ms)),
            pair.latency_change.text("%"),
        ]
        for pair in comparison.pairs
    ]
    headers = ["row", *["gate"] * gated, "AP", "change (95%)", "p50 ms", "change (95%)"]
    blocks: list[Block] = [comparison.data, Table(headers, rows, 1 + gated)]
    for pair in comparison.pairs:
        if details := _details(pair):
            blocks += [f"{pair.name}:", details]
    return [*blocks, f"Gate: {comparison.verdict}." * gated]


def _details(pair: Pair) -> list[str]:
    details = list(pair.reasons)
    for what, blocked in (("Accuracy", pair.accuracy_blocked), ("Latency", pair.latency_blocked)):
        if blocked and not any(blocked in reason for reason in pair.reasons):
            details.append(f"{what} is not compared: {blocked}.")
    if any(each.value for each in pair.by_class.values()):
        sizes = [
            f"{name} {each.text()}" for name, each in pair.by_size.items() if each.value is not None
        ]
        details.append(f"By size: {', '.join(sizes)}.")
        ranked = sorted(
            pair.by_class.items(), key=lambda item: (not item[1].is_clear, -abs(item[1].value or 0))
        )
        shown = [f"{name} {each.text()}" for name, each in ranked[:CLASSES_SHOWN]]
        which = f" (the clearest {len(shown)} of {len(ranked)})" * (len(shown) < len(ranked))
        details.append(f"By class{which}: {', '.join(shown)}.")
    return details + [f"Differs in: {'; '.join(pair.differences)}."] * bool(pair.differences)
