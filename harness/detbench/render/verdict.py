"""What to ship, how sure that is, and what else was close: one story for every output."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from detbench.core.errors import counted, some_of
from detbench.core.interval import Interval
from detbench.decide.ranking import (
    TIE,
    ap_change,
    by_accuracy,
    per_image,
    plotted,
    slowness,
    tied_best,
)
from detbench.decide.recommendation import Recommendation
from detbench.render.formats import bounds, figure, points
from detbench.render.picks import NOTABLY_FASTER, export_command, missed
from detbench.render.summary import named, numbered
from detbench.results.row import Row

OWN_DATA = "detbench search --data data.yaml --detector best.pt --budget 'p95<=50ms'"


@dataclass
class Verdict:
    headline: str
    why: str
    commands: dict[str, str] = field(default_factory=dict)
    """What to do next, by the words that lead to it."""
    certainty: list[str] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)


def verdict_on(rows: Sequence[Row], found: Recommendation | None) -> Verdict:
    untrained = [row for row in rows if row.status == "untrained"]
    if found is None:
        verdict = _without_accuracy(rows, untrained)
    else:
        verdict = _on_accuracy(found)
        verdict.alternatives += _dropped_detectors(rows)
        if untrained:
            names = some_of(list(dict.fromkeys(row.label.detector for row in untrained)))
            verdict.certainty.append(f"Not in the running: {names}. {_why_random(untrained)}")
    if unfetched := dict.fromkeys(row.setting.detector for row in untrained if _obstacle(row)):
        fetch = shlex.join(["detbench", "fetch", *unfetched])
        verdict.commands["Once their hosts can be reached, get the published weights"] = fetch
    if (found is None and untrained) or rows[0].manifest.config.data == "sample":
        verdict.commands["To choose on your own labels and weights"] = OWN_DATA
    return verdict


def _on_accuracy(found: Recommendation) -> Verdict:
    row, budget = found.pick.nearest, " and ".join(found.terms)
    speed = f", at {figure(per_image(row).value)} ms an image" if row.latency.p50.is_known else ""
    ap = "AP" if len(row.basis) == len(row.dataset) else "clean AP"
    figures = f"Its {ap} is {points(row.judged.ap.value)}{speed}."
    if found.pick.row is None:
        misses = ", and ".join(missed(limit, row) for limit in found.pick.misses)
        why = f"The nearest is {named(row)}: {misses or 'it is too near its limit to prove'}."
        verdict = Verdict(f"Nothing fits {budget}.", f"{why} {figures}")
    elif row.manifest.config.data == "sample":
        why = f"On its few images the leader is {named(row)}. {figures}"
        verdict = Verdict("Choose nothing by this smoke test.", why)
    else:
        verb = "Choose" if row.setting.is_file else "Ship"
        verdict = Verdict(f"{verb} {named(row)}.", f"{_rule(found, budget)} {figures}")
        if row.execution.provider:
            verdict.commands["To write it as a bundle that needs no torch"] = export_command(row)
    verdict.certainty, verdict.alternatives = _certainty(found), _alternatives(found)
    return verdict


def _rule(found: Recommendation, budget: str) -> str:
    if found.terms:
        best = "fastest" if found.pick.by_speed else "most accurate"
        return f"It is the {best} setting that the search found within {budget}."
    if found.fitting == 1:
        return "It is the only row with an accuracy."
    if found.pick.tied > 1:
        return (
            f"Of {found.fitting} rows, {len(tied_best(found.shortlist))} share the best AP to "
            f"within {points(TIE)}, and it is the fastest of those."
        )
    return f"It is the most accurate of {found.fitting} rows."


def _certainty(found: Recommendation) -> list[str]:
    row, ties, lines = found.pick.nearest, found.ties, []
    if row.judged.ap.has_bounds:
        lines.append(
            f"On another {counted(len(row.basis), 'such image')}, its AP would likely be "
            f"{bounds(*row.judged.ap[1:])}. This and ranges in brackets are 95% intervals."
        )
    compared = len(found.shortlist) >= found.fitting
    if ties:
        tie = "1 other row ties" if len(ties) == 1 else f"{len(ties)} other rows tie"
        lines.append(
            f"{tie if compared else f'At least {tie}'} with it: these images cannot tell its AP "
            f"from that of {numbered(ties, 12)}."
        )
    elif found.fitting > 1 and not found.pick.by_speed:
        others = "every other row" if compared else f"the {len(found.shortlist) - 1} nearest rows"
        which = " that fits and ran on all the images" if found.terms else ""
        lines.append(f"Its lead over {others}{which} is clear.")
    return lines


def _alternatives(found: Recommendation) -> list[str]:
    best, *others = found.shortlist
    faster = [
        row
        for row in sorted(plotted(others), key=slowness)
        if row.execution.hardware == best.execution.hardware
        and slowness(row) < slowness(best) / NOTABLY_FASTER
    ]
    is_agpl = "AGPL" in best.plan.licence
    roles = {
        "The fastest that ties": [row for row in faster if row in found.ties],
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
    return [f"{role} is {named(row)}. {_against(best, row)}" for row, role in role_of.items()]


def _dropped_detectors(rows: Sequence[Row]) -> list[str]:
    """For each that a search never finished: why it dropped the setting that got furthest."""
    scored = {row.label.detector for row in rows if row.can_ship}
    dropped = sorted((row for row in rows if row.status == "dropped"), key=lambda r: r.images)
    furthest = {row.label.detector: row for row in dropped if row.label.detector not in scored}
    return [
        f"The search dropped all of {detector}. Its furthest was {named(row)}. "
        + " ".join(caveat.text for caveat in row.caveats if caveat.kind == "status")
        for detector, row in furthest.items()
    ]


def _against(best: Row, row: Row) -> str:
    text = f"It {_in_words(ap_change(best, row))}"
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


def _in_words(change: Interval) -> str:
    size = points(abs(change.value))
    text = f"{'loses' if change.value < 0 else 'gains'} {size} AP"
    if size == points(0):
        return "has the same AP"
    if change.excludes_zero:
        least, most = sorted((abs(change.low), abs(change.high)))
        return f"{text} ({bounds(least, most)})"
    return f"{text}, which may be chance"


def _obstacle(row: Row) -> str:
    """Why its weights could not be had, if they were wanted."""
    return next((c.text for c in row.caveats if c.text.startswith("Cannot fetch")), "")


def _why_random(untrained: Sequence[Row]) -> str:
    if any(map(_obstacle, untrained)):
        return "The weights were random, because the published ones could not be fetched."
    return "The weights were random, as `=untrained` asks."


def _without_accuracy(rows: Sequence[Row], untrained: Sequence[Row]) -> Verdict:
    if not untrained:
        statuses = some_of(sorted({row.status for row in rows}))
        return Verdict("Nothing was scored.", f"Every row is {statuses}; each has its reason.")
    times = {
        row: (row.latency.stages["preprocess"] + row.latency.stages["network"]) / row.setting.batch
        for row in untrained
        if "network" in row.latency.stages
    }
    why = _why_random(untrained)
    if ranked := sorted(times, key=times.__getitem__):
        ends = [f"{row.name} takes {figure(times[row])} ms" for row in (ranked[0], ranked[-1])]
        speeds = ", and at the other end ".join(dict.fromkeys(ends))
        why += f" Speed up to the network's output does not depend on them: {speeds} an image."
    return Verdict("This run measured speed, but not accuracy.", why)
