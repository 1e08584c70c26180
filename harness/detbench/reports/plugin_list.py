"""Format the installed detectors, runtimes and NMS methods for `detbench list`."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence

from detbench.models.listing import Catalogue, Entry
from detbench.reports.blocks import Block, Table

NAMES_WIDTH = 44  # characters; set by judgement so that the table fits a terminal
WEIGHTS_MARKS = {"cached": "*", "give =WEIGHTS": "+"}  # by `Entry.weights`
NO_BREAK_SPACE = "\u00a0"  # keeps a detector and its AP on one line


def _name_with_ap(entry: Entry) -> str:
    ap = "" if entry.published_ap is None else f"{NO_BREAK_SPACE}{entry.published_ap:.1f}"
    return f"{entry.detector}{WEIGHTS_MARKS.get(entry.weights, '')}{ap}"


def _licences(family: Sequence[Entry]) -> str:
    """Return the licence of a family's code, and that of its published weights if it differs."""
    code = family[0].licence
    published = [entry for entry in family if entry.weights in ("cached", "to download")]
    weights = (published[0].weights_licence or "not stated") if published else code
    return code if weights == code else f"{code};\nweights {weights}"


def catalogue_blocks(catalogue: Catalogue) -> list[Block]:
    """Lay out a table with one line per detector family, then the runtimes and NMS methods."""
    families: dict[tuple[str, str, bool, str], list[Entry]] = defaultdict(list)
    for entry in catalogue.detectors:
        family_name = entry.family or entry.detector
        families[family_name, entry.licence, entry.trains, entry.needs].append(entry)
    lines = []
    for (*_, trains, needs), family in families.items():
        names = ", ".join(map(_name_with_ap, family))
        if needs:
            names += f" ({needs})"
        names = textwrap.fill(names, NAMES_WIDTH, break_on_hyphens=False)
        names = names.replace(NO_BREAK_SPACE, " ")
        lines.append([family[0].family, names, _licences(family), "yes" if trains else ""])
    runtimes = [f"{name} ({need})" if need else name for name, need in catalogue.runtimes.items()]
    return [
        Table(["family", "detectors, with their published AP", "licence", "trains"], lines, left=4),
        "* Its weights are cached. + It has none of its own: give NAME=WEIGHTS.",
        f"Runtimes: {', '.join(runtimes)}\nNMS methods: {', '.join(catalogue.nms_methods)}\n"
        "predictions=FILE adds a row from a file of predictions.",
    ]
