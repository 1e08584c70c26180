"""Describe the rows (settings with their results) that came close to the chosen one."""

from collections.abc import Sequence

from detbench.core.interval import Interval
from detbench.decide.decision import Decision, Rival
from detbench.decide.ranking import ap_change, by_accuracy, per_image, plotted, slowness
from detbench.reports.figures import bounds, change, points, roughly
from detbench.reports.row_tables import named
from detbench.runs.row import Row

NOTABLY_FASTER = 1.1  # set by judgement: a smaller speedup is not worth a word


def alternatives(decision: Decision) -> list[str]:
    """Name the rows that a reader may prefer, such as the fastest that ties, each with its cost."""
    best = decision.nearest
    others = [row for row in decision.shortlist[1:] if row in decision.candidates]
    faster = [
        row
        for row in sorted(plotted(others), key=slowness)
        if row.execution.hardware == best.execution.hardware
        and slowness(row) < slowness(best) / NOTABLY_FASTER
    ]
    ties = [rival.row for rival in decision.rivals]
    is_agpl = "AGPL" in best.plan.licence
    roles = {
        "The fastest that ties": [row for row in faster if row in ties],
        "The fastest": faster,
        "The best that is not AGPL": by_accuracy(
            [row for row in others if is_agpl and "AGPL" not in row.plan.licence]
        ),
        "The best of another detector": by_accuracy(
            [row for row in others if row.label.detector != best.label.detector]
        ),
    }
    role_of: dict[Row, str] = {}
    for role, rows in roles.items():
        if rows:
            role_of.setdefault(rows[0], role)
    role_of = role_of or dict.fromkeys(by_accuracy(others)[:1], "The runner-up")
    lines = [
        f"{role} is {named(row)}. {_comparison(best, row)}"
        + ("" if decision.assess(row).fits else " It does not fit.")
        for row, role in role_of.items()
    ]
    return [*_bundle_alternative(decision), *lines]


def best_bundle(decision: Decision) -> str:
    """Name the best row that fits and can be a bundle, if there is one."""
    row = next((row for row in decision.fitting if not row.cannot_export), None)
    return f" The best that can is {named(row)}." if row else ""


def rival_sentence(rival: Rival, decision: Decision) -> str:
    """Say how near a row that ties is, and how many more images would tell the two apart."""
    opening = f"Row {rival.row.reference}, {rival.row.name}, is not significantly different in"
    if decision.budget.rule == "fastest":
        return f"{opening} speed."
    text = f"{opening} {decision.budget.merit}: {change(rival.change)}"
    if rival.speedup > NOTABLY_FASTER:
        text += f", and is {rival.speedup:.1f} times as fast"
    if rival.more_images > 0:
        text += f". About {roughly(rival.more_images)} more images would tell"
    return f"{text}."


def _bundle_alternative(decision: Decision) -> list[str]:
    """If the chosen row cannot be exported, say why, and name the best row that can."""
    row = decision.row
    if row is None or row.setting.is_file or not row.cannot_export:
        return []
    return [f"Row {row.reference} cannot be a bundle. {row.cannot_export}.{best_bundle(decision)}"]


def dropped_detectors(rows: Sequence[Row]) -> list[str]:
    """For each detector that a search dropped entirely, say why its furthest setting lost."""
    scored = {row.label.detector for row in rows if row.can_ship}
    dropped = sorted((row for row in rows if row.status == "dropped"), key=lambda r: r.images)
    furthest = {row.label.detector: row for row in dropped if row.label.detector not in scored}
    return [
        f"The search dropped all of {detector}. Its furthest was {named(row)}. "
        + " ".join(caveat.text for caveat in row.caveats if caveat.kind == "status")
        for detector, row in furthest.items()
    ]


def _comparison(best: Row, row: Row) -> str:
    """Compare a row with the best: in AP and, if they ran on the same hardware, in speed."""
    text = f"It {_ap_change_words(ap_change(best, row))}"
    if len(plotted([best, row])) == 2 and row.execution.hardware == best.execution.hardware:
        ratio = slowness(best) / slowness(row)
        quicker, slower = sorted((per_image(best), per_image(row)))
        is_clear = quicker.high < slower.low
        if ratio > NOTABLY_FASTER:
            return f"{text}, and {'is' if is_clear else 'may be'} {ratio:.1f} times as fast."
        if ratio < 1 / NOTABLY_FASTER:
            verb = "takes" if is_clear else "may take"
            return f"{text}, and {verb} {1 / ratio:.1f} times as long."
    return f"{text}."


def _ap_change_words(change: Interval) -> str:
    """Describe a change in AP, with its interval if it is significant."""
    size = points(abs(change.value))
    text = f"{'loses' if change.value < 0 else 'gains'} {size} AP"
    if size == points(0):
        return "has the same AP"
    if change.excludes_zero:
        least, most = sorted((abs(change.low), abs(change.high)))
        return f"{text} ({bounds(least, most)})"
    return f"{text}, which may be chance"
