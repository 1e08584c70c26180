"""What `list` found, in words."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence

from detbench.models.listing import Catalogue, Entry
from detbench.reports.blocks import Block, Table

NAMES_WIDTH = 44
MARKS = {"cached": "*", "give =WEIGHTS": "+"}


def _named(entry: Entry) -> str:
    ap = "" if entry.published_ap is None else f"\u00a0{entry.published_ap:.1f}"
    return f"{entry.detector}{MARKS.get(entry.weights, '')}{ap}"


def _licences(entries: Sequence[Entry]) -> str:
    code, published = (
        entries[0].licence,
        [e for e in entries if e.weights in ("cached", "to download")],
    )
    weights = published[0].weights_licence or "not stated" if published else code
    return code if weights == code else f"{code}; weights {weights}"


def catalogue_blocks(catalogue: Catalogue) -> list[Block]:
    families: dict[object, list[Entry]] = defaultdict(list)
    for entry in catalogue.detectors:
        needs = entry.weights if entry.weights.startswith("needs") else ""
        families[entry.family or entry.detector, entry.licence, entry.trains, needs].append(entry)
    lines = []
    for entries in families.values():
        first, names = entries[0], ", ".join(map(_named, entries))
        names += f" ({first.weights})" if first.weights.startswith("needs") else ""
        wrapped = textwrap.fill(names, NAMES_WIDTH, break_on_hyphens=False).replace("\u00a0", " ")
        licences = _licences(entries).replace("; ", ";\n")
        lines.append([first.family, wrapped, licences, "yes" if first.trains else ""])
    runtimes = [f"{name} ({need})" if need else name for name, need in catalogue.runtimes.items()]
    return [
        Table(["family", "detectors, with their published AP", "licence", "trains"], lines, left=4),
        "* Its weights are cached. + It has none of its own: give NAME=WEIGHTS.",
        f"Runtimes: {', '.join(runtimes)}\nNMS methods: {', '.join(catalogue.nms_methods)}\n"
        "predictions=FILE adds a row from a file of predictions.",
    ]
