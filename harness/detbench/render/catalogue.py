"""What `list` found, in words."""

from detbench.plugin.catalogue import Catalogue
from detbench.render.blocks import Block, Table
from detbench.render.formats import EMPTY


def catalogue_blocks(catalogue: Catalogue) -> list[Block]:
    lines = [
        [
            entry.detector,
            entry.family,
            entry.licence,
            entry.weights,
            "yes" if entry.trains else "",
            EMPTY if entry.published_ap is None else f"{entry.published_ap:.1f}",
        ]
        for entry in catalogue.detectors
    ]
    runtimes = [f"{name} ({need})" if need else name for name, need in catalogue.runtimes.items()]
    return [
        Table(
            ["detector", "family", "licence", "weights", "trains", "published AP"], lines, left=5
        ),
        f"Runtimes: {', '.join(runtimes)}\nNMS methods: {', '.join(catalogue.nms_methods)}\n"
        "predictions=FILE adds a row from a file of predictions.",
    ]
