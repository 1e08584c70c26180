"""Put a decision into words: what to ship, how sure that is, and what else was close.

A *row* is one setting with its results. A budget's term is *proven* when its confidence bound, and
not only the measured value, is within the limit.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from detbench.core.errors import some_of
from detbench.decide.decision import Decision, stored_budget
from detbench.decide.ranking import TIE, per_image
from detbench.reports.alternatives import alternatives, dropped_detectors
from detbench.reports.blocks import Block, Code
from detbench.reports.data_notes import data_notes
from detbench.reports.figures import bounds, figure, points
from detbench.reports.row_tables import named, numbered, row_notes
from detbench.reports.terms import misses_in_words, term_sentences, threshold_sentence
from detbench.runs.comparability import replaced_rows
from detbench.runs.row import Row
from detbench.runs.run import is_whole_run

OWN_DATA_COMMAND = "detbench search --data data.yaml --detector best.pt --budget 'p95<=50ms'"
# In AP, set by judgement: from this bias up, the verdict warns of sparse classes.
NOTABLE_BIAS = 0.02
SPARSE_CLASS_OBJECTS = 10  # set by judgement: a class with fewer objects counts as sparse
RULES = {
    "most accurate": "is the most accurate",
    "fastest": "is the fastest per image",
    "most precise": "has the best precision at that recall",
    "highest recall": "has the best recall at that precision",
}


@dataclass
class Verdict:
    """The sentences that the terminal, Markdown and the page each lay out in their own way."""

    title: str
    why: str
    threshold: str = ""
    title_end: str = ""
    """The rest of the headline, which the page sets in lighter type: the chosen row's setting."""
    commands: dict[str, str] = field(default_factory=dict)
    """What to do next, by the words that lead to it."""
    certainty: list[str] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)

    @property
    def headline(self) -> str:
        return self.title + self.title_end

    def opening(self) -> list[Block]:
        """Return the choice and its threshold, as paragraphs."""
        return [f"{self.headline} {self.why}", self.threshold]

    def closing(self) -> list[Block]:
        """Return the commands, each after its words."""
        pairs = self.commands.items()
        return [block for words, command in pairs for block in (f"{words}:", Code(command))]


def verdict_on(rows: Sequence[Row], decision: Decision | None) -> Verdict:
    """Word a decision on some rows, or why there is none."""
    untrained = [row for row in rows if row.status == "untrained"]
    if decision is None:
        verdict = _without_accuracy(rows, untrained)
    else:
        verdict = _choice(decision)
        verdict.certainty = _certainty(decision)
        verdict.alternatives = alternatives(decision) + dropped_detectors(rows)
        if untrained:
            names = some_of(list(dict.fromkeys(row.label.detector for row in untrained)))
            verdict.certainty.append(f"Not in the running: {names}. {_why_random(untrained)}")
        if decision.disturbed:
            words = "To time the disturbed rows again, once the machine is quiet"
            verdict.commands[words] = " && ".join(
                dict.fromkeys(map(_retiming_command, decision.disturbed))
            )
    if unfetched := dict.fromkeys(
        row.setting.detector for row in untrained if _download_failed(row)
    ):
        fetch = shlex.join(["detbench", "fetch", *unfetched])
        verdict.commands["Once their hosts can be reached, get the published weights"] = fetch
    if (decision is None and untrained) or rows[0].manifest.config.data == "sample":
        verdict.commands["To choose on your own labels and weights"] = OWN_DATA_COMMAND
    return verdict


def refusal_of(decision: Decision) -> str:
    """Say in one paragraph why a decision has nothing to ship."""
    verdict = _choice(decision)
    return f"{verdict.headline} {verdict.why}"


def caveats_of(row: Row, footnote_mark: str = "* ") -> list[str]:
    """Return the caveats on a row and on its data. `footnote_mark` is as in `row_notes`."""
    return data_notes([row]) + row_notes(row, footnote_mark)


def unused_folder(name: str) -> str:
    """Return a name for `--out` that is free in the working folder, so that a command runs."""
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(candidate for candidate in names if not Path(candidate).exists())


def _choice(decision: Decision) -> Verdict:
    """Word the chosen row or the nearest miss, with its threshold and its `export` command."""
    row = decision.nearest  # This is `decision.row` whenever a row fits.
    assessment = decision.assess(row)
    # "Clean AP" leaves out some images: normally those that have a copy in the training data.
    ap = "AP" if len(row.judged_images) == len(row.dataset) else "clean AP"
    speed = f", at {figure(per_image(row).value)} ms an image" if row.latency.p50.is_known else ""
    figures = f"Its {ap} is {points(row.judged.ap.value)}{speed}."
    # Besides the budget, these terms include the goal that the threshold was chosen for, such as a
    # sweep's. A row that fits the budget can therefore still miss one.
    missed = [result for result in decision.terms if result.status == "missed"]
    if assessment.finds_nothing:
        why = f"Even {named(row)}, has an AP of 0.0. Check its classes and its weights."
        return Verdict("Ship nothing: no row finds the objects.", why)
    if decision.row is None:
        why = f"The nearest is {named(row)}: {misses_in_words(assessment, assessment.misses)}."
        return Verdict(f"Nothing fits {_listed(decision.budget.texts)}.", f"{why} {figures}")
    if missed:
        why = f"The best is {named(row)}, but {misses_in_words(assessment, missed)}."
        goal = _listed([result.term.text for result in missed])
        return Verdict(f"No threshold to ship: {goal} is missed.", f"{why} {figures}")

    threshold = threshold_sentence(decision.threshold.as_record())
    # A sweep found better NMS on the stored boxes, but no row has been measured with it yet.
    if recipe := decision.threshold.recipe:
        threshold += (
            f" It is for the {recipe.method} NMS of its sweep, which `export` will measure."
        )
    if row.manifest.config.data == "sample":
        why = f"On its few images the leader is {named(row)}. {figures}"
        return Verdict("Choose nothing by this smoke test.", why, threshold)
    # A file of predictions has no model to ship, so it can only be chosen.
    title = (
        f"{'Choose' if row.setting.is_file else 'Ship'} row {row.reference}, {row.label.detector}"
    )
    if decision.unproven:
        title = f"Unproven: {_listed(decision.unproven)}. {title}"
    title_end = f" {row.label.setting}".rstrip() + "."
    verdict = Verdict(title, f"{_rule(decision)} {figures}", threshold, title_end)
    if not row.cannot_export and row.has_its_weights():
        verdict.commands["To write it as a bundle that needs no torch"] = _export_command(decision)
    return verdict


def _listed(terms: Sequence[str]) -> str:
    return " and ".join(terms)


def _rule(decision: Decision) -> str:
    """Say why the chosen row beats the others that fit."""
    rule = decision.budget.rule
    terms = _listed(decision.budget.texts)
    if len(decision.fitting) == 1:
        return f"It is the only row {f'that fits {terms}' if terms else 'in the running'}."
    among = f"{len(decision.fitting)} rows" + (f" that fit {terms}" if terms else "")
    merits = [decision.assess(row).merit_value for row in decision.fitting if rule != "fastest"]
    tied = sum(merit >= max(merits) - TIE for merit in merits)
    if tied > 1 and decision.nearest.latency.p50.is_known:
        return (
            f"Of {among}, {tied} share the best {decision.budget.merit} to within {points(TIE)}, "
            "and it is the fastest of those."
        )
    return f"Of {among}, it {RULES[rule]}."


def _export_command(decision: Decision) -> str:
    """Return the shortest `export` command that ships the chosen row under this budget."""
    row = decision.nearest
    is_stored = decision.budget == stored_budget([row])
    # `export RUN` decides again among all the rows, under the stored budget. The row is named
    # unless that repeats this decision and the budget has terms. `--budget none` clears them.
    is_run_enough = is_stored and decision.budget and is_whole_run(decision.rows)
    words = [str(row.run_folder) if is_run_enough else f"{row.run_folder}:{row.number}"]
    for term in [] if is_stored else decision.budget.texts or ["none"]:
        words += ["--budget", term]
    return shlex.join(["detbench", "export", *words, "--out", unused_folder("shipped")])


def _retiming_command(row: Row) -> str:
    """Return the command that times a disturbed row again. A search's covers all of its rows."""
    # Only a search records a budget with its command.
    if row.manifest.invocations[-1].budget is not None:
        return shlex.join(["detbench", "search", "--resume", str(row.run_folder)])
    return shlex.join(["detbench", "run", "--add-to", f"{row.run_folder}:{row.number}"])


def _certainty(decision: Decision) -> list[str]:
    """Return all that bears on how far to trust the choice, the most important first."""
    row = decision.nearest
    lines = term_sentences(decision.assess(row)) if decision.row else []
    if decision.row and decision.best_proven is not row:
        lines.append(_proven_alternative(decision.best_proven))
    if decision.disturbed:
        lines.append(
            f"The timing of {numbered(decision.disturbed)} was disturbed, so a quiet machine may "
            "give another answer."
        )
    if row.weights_have_changed():
        lines.append(
            f"{row.setting.weights_path} has changed since this was measured, and is now "
            "another model. Measure that one with `detbench run --add-to`."
        )
    if row.judged.ap.has_bounds:
        lines.append(
            f"The 95% confidence interval of its AP is {bounds(*row.judged.ap[1:])}, for the mean "
            "over sets of this size. Ranges in brackets are such intervals too."
        )
    return [*lines, *_lead(decision), *_sparse_classes(row), *_set_aside(decision)]


def _proven_alternative(row: Row | None) -> str:
    if row is None:
        return "No row that was measured has every term proven."
    speed = f" at {figure(per_image(row).value)} ms" if row.latency.p50.is_known else ""
    return f"The best proven alternative is {named(row)}: AP {points(row.judged.ap.value)}{speed}."


def _lead(decision: Decision) -> list[str]:
    """Say whether the chosen row is significantly better than the others that fit.

    Only the fitting rows on `decision.shortlist` are tested against it, since each test needs a
    bootstrap. Its rivals are those that are not significantly different.
    """
    compared = [row for row in decision.fitting if row in decision.shortlist]
    if len(compared) < 2:
        return []
    has_compared_all = len(compared) == len(decision.fitting)
    merit = "speed" if decision.budget.rule == "fastest" else decision.budget.merit
    if ties := [rival.row for rival in decision.rivals]:
        tie = "1 other row ties" if len(ties) == 1 else f"{len(ties)} other rows tie"
        lines = [
            f"{tie if has_compared_all else f'At least {tie}'} with it: its {merit} is not "
            f"significantly different from that of {numbered(ties, 12)}."
        ]
    else:
        others = "every other row" if has_compared_all else f"the {len(compared) - 1} nearest rows"
        # A search under a budget drops some rows early, and those are not compared.
        which = " that fits and ran on all the images" if decision.budget else ""
        lines = [f"Its lead in {merit} over {others}{which} is clear."]
    models = {(row.setting.detector, row.plan.fingerprint.weights) for row in compared}
    if len(models) > 1 and merit != "speed":
        lines.append("Any lead is one checkpoint's, from one training seed, and not its family's.")
    return lines


def _sparse_classes(row: Row) -> list[str]:
    """Warn if classes with few objects bias a row's AP upwards by a notable amount."""
    bias = row.resampled.small_sample_bias()
    counts = row.judged_images.objects_per_class()
    counts = counts[counts > 0]
    sparse = int((counts < SPARSE_CLASS_OBJECTS).sum())
    if bias < NOTABLE_BIAS or not sparse:
        return []
    return [
        f"Classes are sparse: {sparse} of {len(counts)} have under {SPARSE_CLASS_OBJECTS} objects. "
        f"AP then runs high, by up to about {100 * bias:.0f} points here, and by more for some "
        "models than for others, which can flip a ranking."
    ]


def _set_aside(decision: Decision) -> list[str]:
    """Name the scored rows that could not be chosen, by cause."""
    candidates = set(decision.candidates)
    others = [row for row in decision.rows if row.can_ship and row not in candidates]
    manifests = {row.run_folder: row.manifest for row in others}
    replaced = {folder: replaced_rows(manifest) for folder, manifest in manifests.items()}
    by_cause: dict[str, list[Row]] = {}
    for row in others:
        if row.number in replaced[row.run_folder]:
            cause = "the weights or the code have been replaced since"
        elif row.number in row.stored.run.requirements.excluded_rows:
            cause = "the latest search asked for other settings"
        else:
            cause = "latency on another machine cannot be ranked"
        by_cause.setdefault(cause, []).append(row)
    return [f"The choice leaves out {numbered(rows)}: {cause}." for cause, rows in by_cause.items()]


def _download_failed(row: Row) -> bool:
    return any(caveat.kind == "download" for caveat in row.caveats)


def _why_random(untrained: Sequence[Row]) -> str:
    if any(map(_download_failed, untrained)):
        return "The weights were random, because the published ones could not be fetched."
    return "The weights were random, as `=untrained` asks."


def _without_accuracy(rows: Sequence[Row], untrained: Sequence[Row]) -> Verdict:
    """Word the verdict on rows of which none has an AP, giving the speed of any untrained ones."""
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
