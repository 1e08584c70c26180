"""A picture of accuracy against latency, for a README."""

import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detbench.core.files import write_file
from detbench.core.interval import Interval
from detbench.decide.ranking import frontier, per_image, plotted
from detbench.results.row import Row

# Okabe and Ito's colours, which colour-blind readers can tell apart. Shapes repeat the difference.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c8c8c")
MARKERS = "os^DvPX*"


def _error_bar(interval: Interval, scale: float) -> list[list[float]]:
    reaches = interval.value - interval.low, interval.high - interval.value
    return [[0.0 if math.isnan(reach) else scale * abs(reach)] for reach in reaches]


def draw_frontier(rows: Sequence[Row], title: str, path: Path) -> None:
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    rows, best, handles = plotted(rows), frontier(rows), {}
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((8, 4.4), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="p50 latency per image, ms", ylabel="AP")
        for hardware in {row.execution.hardware for row in best}:
            steps = [row for row in best if row.execution.hardware == hardware]
            axes.step(
                [per_image(row).value for row in steps],
                [100 * row.judged.ap.value for row in steps],
                where="post",
                c="#bbb",
                ls="--",
            )
        detectors = list(dict.fromkeys(row.label.detector for row in rows))
        settings = list(dict.fromkeys(row.label.setting for row in rows))
        for row in rows:
            colour = COLOURS[detectors.index(row.label.detector) % len(COLOURS)]
            marker = MARKERS[settings.index(row.label.setting) % len(MARKERS)]
            point = per_image(row).value, 100 * row.judged.ap.value
            errors: dict[str, Any] = {
                "yerr": _error_bar(row.judged.ap, 100),
                "xerr": _error_bar(per_image(row), 1),
            }
            axes.errorbar(*point, fmt="none", c=colour, alpha=0.35, lw=1, **errors)
            axes.plot(*point, marker, c=colour, ms=7, mec="white", mew=0.6)
            handles[0, row.label.detector] = axes.plot([], [], c=colour, lw=5)[0]
            if len(settings) > 1:
                handles[1, row.label.setting] = axes.plot([], [], marker, c="#555")[0]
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
