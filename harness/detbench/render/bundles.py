"""A bundle in words: its README, and what `export` prints."""

from detbench.core.errors import counted
from detbench.plugin.bundle import Bundle
from detbench.render.blocks import Block, Code
from detbench.render.formats import figure, points

AGPL = (
    "Its licence is AGPL-3.0. If you ship it, or serve it over a network, you must offer the "
    "source of the whole application under that licence too, or buy another from its maker."
)
USE = """import detbench

detector = detbench.load_detector({folder!r})
[found] = detector.predict([detbench.read_image("photo.jpg")])"""


def bundle_facts(bundle: Bundle) -> list[str]:
    measured, threshold, check = bundle.measured, bundle.threshold, bundle.check
    data = f"{measured['dataset']} {measured['split']}".rstrip()
    accuracy = f"AP {points(measured['AP'])}"
    if measured["AP_low"] is not None:
        accuracy += f" ({points(measured['AP_low'])} to {points(measured['AP_high'])})"
    accuracy += f" on {counted(measured['images'], 'image')} of {data}"
    if measured["AP_without_copies"] is not None:
        accuracy += f"; {points(measured['AP_without_copies'])} on those that are not in training"
    facts = [f"{accuracy}."]
    if measured["p50_ms"] is not None:
        facts.append(
            f"p50 {figure(measured['p50_ms'])} ms for {counted(measured['batch'], 'image')}, in "
            f"{figure(measured['peak_mb'])} MB, with {counted(measured['threads'], 'thread')} on "
            f"{measured['hardware']}."
        )
    if threshold:
        facts.append(f"Score threshold {threshold.score:.3f}, chosen for {threshold.goal}.")
    if threshold and threshold.precision is not None:
        facts[-1] += (
            f" On held-out images it gives precision {points(threshold.precision)} and recall "
            f"{points(threshold.recall)}."
        )
    if check:
        facts.append(
            f"On {counted(check.images, 'image')}, {check.matched:.0%} of its best boxes are the "
            f"measured ones, within {check.score_tolerance:g} in score and "
            f"{check.box_tolerance:.1%} of the image."
        )
    licence = f"Its licence is {bundle.licence or 'not stated'}."
    return [*facts, AGPL if "AGPL" in bundle.licence.upper() else licence]


def title_of(bundle: Bundle) -> str:
    return f"{bundle.name} for {bundle.runtime}, in {bundle.precision}"


def readme_blocks(bundle: Bundle) -> list[Block]:
    return [
        f"A detbench bundle: {title_of(bundle)}.",
        bundle_facts(bundle),
        "It needs detbench's base install and its runtime's package, and no torch.",
        Code("detbench predict FOLDER photos street.mp4 --out seen"),
        "From Python, boxes come at every score, so keep those from the threshold up.",
        Code(USE.format(folder="FOLDER")),
        "card.json says how to run the graphs in any language; see docs/bundles.md in detbench. "
        "test/ has a generated image, and the outputs and boxes to expect for it.",
    ]
