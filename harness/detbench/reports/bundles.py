"""Describe a bundle, which is the folder that `export` writes, for its README and the terminal."""

from detbench.core.errors import counted
from detbench.decide.assessment import Assessment
from detbench.decide.decision import Decision
from detbench.decide.ranking import ap_change
from detbench.models.bundle_record import Bundle
from detbench.reports.alternatives import best_bundle
from detbench.reports.blocks import Block, Code
from detbench.reports.figures import change, figure, points, with_bounds
from detbench.reports.terms import misses_in_words, threshold_sentence
from detbench.reports.verdict import refusal_of
from detbench.runs.row import Row

AGPL_NOTICE = (
    "Its licence is AGPL-3.0. If you ship it, or serve it over a network, you must offer the "
    "source of the whole application under that licence too, or buy another from its maker."
)
PYTHON_EXAMPLE = """import detbench

detector = detbench.load_detector('FOLDER')
[found] = detector.predict([detbench.read_image("photo.jpg")])"""


def bundle_facts(bundle: Bundle) -> list[str]:
    """Describe a bundle's budget terms, accuracy, speed, threshold, export check and licence."""
    measured = bundle.measured
    data = f"{measured['dataset']} {measured['split']}".rstrip()
    ap = with_bounds([measured["AP"], measured["AP_low"], measured["AP_high"]])
    accuracy = f"AP {ap} on {counted(measured['images'], 'image')} of {data}"
    if measured["AP_without_copies"] is not None:
        accuracy += f"; {points(measured['AP_without_copies'])} on those that are not in training"
    facts = []
    for status in ("missed", "unproven", "proven"):
        if terms := [term for term, found in bundle.terms.items() if found == status]:
            facts.append(f"{status.capitalize()}: {' and '.join(terms)}.")
    facts.append(f"{accuracy}.")
    if measured["p50_ms"] is not None:
        facts.append(
            f"p50 {figure(measured['p50_ms'])} ms for {counted(measured['batch'], 'image')}, in "
            f"{figure(measured['peak_mb'])} MB, with {counted(measured['threads'], 'thread')} on "
            f"{measured['hardware']}."
        )
    facts.append(threshold_sentence(bundle.threshold))
    if check := bundle.check:
        facts.append(
            f"On {counted(check.images, 'image')}, {check.matched:.0%} of its best boxes are the "
            f"measured ones, within {check.score_tolerance:g} in score and "
            f"{check.box_tolerance:.1%} of the image."
        )
    licence = f"Its licence is {bundle.licence or 'not stated'}."
    return [*facts, AGPL_NOTICE if "AGPL" in bundle.licence.upper() else licence]


def export_refusal(decision: Decision, moved_to: Row | None) -> str:
    """Say why `export` wrote nothing.

    If the chosen row's runtime cannot be exported, `export` measures the same setting on one that
    can. `moved_to` is that new row, if it turned out worse or missed the budget.
    """
    row = decision.nearest
    name = f"Row {row.number}, {row.name},"
    if moved_to:
        moved = Assessment(moved_to, decision.budget)
        if moved.fits:
            why = f"its AP changes by {change(ap_change(row, moved_to))}"
        else:
            why = misses_in_words(moved, moved.misses)
        return (
            f"{name} is not written: on {moved_to.setting.runtime} {why}. To take that even so, "
            f"export {row.run_folder}:{moved_to.number}."
        )
    if decision.row and row.cannot_export:
        return f"{name} cannot be a bundle. {row.cannot_export}.{best_bundle(decision)}"
    if any(result.status == "missed" for result in decision.threshold.results):
        return f"{refusal_of(decision)} Give export a --budget whose threshold can be reached."
    return (
        f"{refusal_of(decision)} To take it even so, export {row.run_folder}:{row.number} with "
        "no --budget."
    )


def title_of(bundle: Bundle) -> str:
    return f"{bundle.name} for {bundle.runtime}, in {bundle.precision}"


def readme_blocks(bundle: Bundle) -> list[Block]:
    """Lay out a bundle's README: what was measured, and how to run it."""
    return [
        f"A detbench bundle: {title_of(bundle)}.",
        bundle_facts(bundle),
        "It needs detbench's base install and its runtime's package, and no torch.",
        Code("detbench predict FOLDER photos street.mp4 --out seen"),
        "From Python, boxes come at every score, so keep those from the threshold up.",
        Code(PYTHON_EXAMPLE),
        "card.json says how to run the graphs in any language; see docs/bundles.md in detbench. "
        "test/ has a generated image, and the outputs and boxes to expect for it.",
    ]
