"""The rows that nothing beats on both accuracy and latency, and their picture for a README."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detbench.core.files import write_file
from detbench.run.folder import Row

# Okabe and Ito's colours, which colour-blind readers can tell apart. Shapes repeat the difference.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c8c8c")
MARKERS = "os^DvPX*"


def placed(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.scored and row["p50_ms"] is not None]


def frontier(rows: Sequence[Row]) -> list[Row]:
    """Fastest first. Each kind of hardware has a frontier of its own."""
    found = []
    best: dict[str, float] = {}
    for row in sorted(placed(rows), key=lambda row: (row["p50_ms"], -row["AP"])):
        if round(row["AP"], 3) > best.get(row["hardware"], -1):
            found.append(row)
            best[row["hardware"]] = round(row["AP"], 3)
    return found


def draw_frontier(rows: Sequence[Row], title: str, path: Path) -> None:
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    def reach(row: Row, middle: str, low: str, high: str, scale: float) -> list[list[float]]:
        return [[scale * abs((row[end] or row[middle]) - row[middle])] for end in (low, high)]

    best, handles = frontier(rows), {}
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((8, 4.4), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="p50 latency per call, ms", ylabel="AP")
        for hardware in {row["hardware"] for row in best}:
            own = [row for row in best if row["hardware"] == hardware]
            axes.step(
                [r["p50_ms"] for r in own],
                [100 * r["AP"] for r in own],
                where="post",
                c="#bbb",
                ls="--",
            )
        kinds = list(dict.fromkeys(row.detector for row in placed(rows)))
        settings = list(dict.fromkeys(row.setting for row in placed(rows)))
        for row in placed(rows):
            colour = COLOURS[kinds.index(row.detector) % len(COLOURS)]
            marker = MARKERS[settings.index(row.setting) % len(MARKERS)]
            errors: dict[str, Any] = {
                "yerr": reach(row, "AP", "AP_low", "AP_high", 100),
                "xerr": reach(row, "p50_ms", "p50_low_ms", "p50_high_ms", 1),
            }
            axes.errorbar(
                row["p50_ms"], 100 * row["AP"], fmt="none", c=colour, alpha=0.35, lw=1, **errors
            )
            axes.plot(row["p50_ms"], 100 * row["AP"], marker, c=colour, ms=7, mec="white", mew=0.6)
            handles[0, row.detector] = axes.plot([], [], c=colour, lw=5)[0]
            if len(settings) > 1:
                handles[1, row.setting] = axes.plot([], [], marker, c="#555")[0]
        keys = sorted(handles, key=lambda key: key[0])[:24]
        figure.legend(
            [handles[key] for key in keys],
            [key[1] for key in keys],
            loc="outside right center",
            frameon=False,
        )
        left, right = axes.get_xlim()
        axes.xaxis.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5)) if right > 5 * left else ticker.MaxNLocator(6)
        )
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(color="#eee")
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(textwrap.fill(title, 90), loc="left", fontsize=9)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=130)
    write_file(path, picture.getvalue())
