"""Define the charts in Vega-Lite. The page draws them, and frontier.png is rendered from one."""

import textwrap
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detbench.core.downloads import cache_folder
from detbench.core.files import write_file
from detbench.decide.ranking import frontier, per_image, plotted
from detbench.runs.row import Row

Spec = dict[str, Any]
# Okabe and Ito's colours, which colour-blind readers can tell apart. Shapes repeat the difference.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c8c8c")
SHAPES = ("circle", "square", "triangle-up", "diamond", "triangle-down", "cross")
FRONTIER_HEIGHT_PX = 360  # set by judgement
PICTURE_WIDTH_PX = 760  # set by judgement
LINE_HEIGHT_PX = 15  # set by judgement: for the names beside the dots
CHARACTER_WIDTH_PX = 5.9  # set by judgement: about the mean, in the font of those names
MAX_NAME_CHARACTERS = 48  # set by judgement
LEGEND_COLUMN_PX = 180  # Set by judgement: the legend gets a column for each such width.
GREY = "#8c96a1"
BASE_SPEC = {
    "autosize": {"type": "fit-x", "contains": "padding"},
    "config": {
        "view": {"stroke": None},
        "axis": {
            "domain": False,
            "ticks": False,
            "labelPadding": 6,
            "gridColor": "#e6e9ed",
            "labelFontSize": 12,
            "titleFontSize": 12,
            "titleFontWeight": "normal",
        },
        "legend": {
            "orient": "bottom",
            "title": None,
            "labelFontSize": 12,
            "symbolOpacity": 1,
            "columnPadding": 24,
        },
    },
}


def _axis(field: str, title: str, **scale: Any) -> Spec:
    return {"field": field, "type": "quantitative", "title": title, "scale": scale}


def frontier_chart(rows: Sequence[Row]) -> Spec | None:
    """Plot AP against latency, with the Pareto frontier. Return `None` if no row has both.

    Each dot's `id` is the index of its row in `rows`. The chart's parameter `selected` holds the
    `id` of the dot that is ringed, which is the first row until the page changes it.
    """
    on_frontier = set(frontier(rows))
    dots = [_dot(row, rows.index(row), row in on_frontier) for row in plotted(rows)]
    if not dots:
        return None

    # Both axes are padded, to leave room for the names above and to the left of the dots. The left
    # margin is a fifth of the log range, and at least a factor of 1.3. Half a point at each end
    # keeps the AP range from being empty.
    min_ms = min(dot["ms_low"] for dot in dots)
    max_ms = max(dot["ms_high"] for dot in dots)
    ms_range = [min_ms / max(1.3, (max_ms / min_ms) ** 0.2), max_ms * 1.2]
    min_ap = min(dot["ap_low"] for dot in dots)
    max_ap = max(dot["ap_high"] for dot in dots)
    ap_span = max_ap - min_ap
    ap_range = [min_ap - 0.04 * ap_span - 0.5, max_ap + 0.1 * ap_span + 0.5]
    x = _axis("ms", "p50 latency per image, ms", type="log", domain=ms_range, nice=False)
    x["axis"] = {"values": _log_ticks(*ms_range), "format": "~g", "labelOverlap": True}
    y = _axis("ap", "AP", domain=ap_range, nice=False, zero=False)

    by_detector: Spec = {"field": "detector", "type": "nominal"}
    detectors = list(dict.fromkeys(dot["detector"] for dot in dots))
    shape = by_detector | {"scale": {"domain": detectors, "range": SHAPES}}
    colour = by_detector | {"scale": {"domain": detectors, "range": COLOURS}}
    # The number of columns decides the legend's height. It cannot depend on Vega's `width`, which
    # still shrinks after that height is settled. A PNG has no container, and uses its own width.
    columns = f"max(1, floor((containerSize()[0] || {PICTURE_WIDTH_PX}) / {LEGEND_COLUMN_PX}))"
    colour["legend"] = {"columns": {"expr": columns}, "symbolLimit": 24}

    names = {"values": _place_names([dot for dot in dots if dot["is_best"]], *ap_range)}
    # A name ends just left of its dot, unless it would then run off the chart.
    name_dx = {"expr": f"max(-6, {CHARACTER_WIDTH_PX} * length(datum.name) - scale('x', datum.ms))"}

    def layer(mark: Spec, encoding: Spec, **properties: Any) -> Spec:
        return {"mark": mark, "encoding": {"x": x, "y": y} | encoding, **properties}

    frontier_line = layer(
        {
            "type": "line",
            "interpolate": "step-after",
            "color": GREY,
            "strokeDash": [5, 4],
            "strokeWidth": 1.2,
        },
        # Each kind of hardware has its own frontier, and so its own line.
        {"detail": {"field": "hardware"}},
        transform=[{"filter": "datum.is_best"}],
    )
    error_bars = [
        layer(
            {"type": "rule", "opacity": 0.45},
            {"color": colour, **ends},
            transform=[{"filter": "datum.is_best || datum.id === selected"}],
        )
        for ends in (
            {"y": y | {"field": "ap_low"}, "y2": {"field": "ap_high"}},
            {"x": x | {"field": "ms_low"}, "x2": {"field": "ms_high"}},
        )
    ]
    lines_to_names = layer(
        {"type": "rule", "color": GREY, "strokeDash": [1, 2]},
        {"y2": {"field": "place"}},
        data=names,
    )
    points = layer(
        {
            "type": "point",
            "filled": True,
            "opacity": 0.9,
            "size": {"expr": "datum.is_best ? 120 : 55"},
        },
        {"color": colour, "shape": shape},
        name="dots",
    )
    ring = layer(
        {"type": "point", "size": 420, "color": "#1b1f24", "strokeWidth": 1.5},
        {},
        name="ring",
        transform=[{"filter": "datum.id === selected"}],
    )
    name_texts = layer(
        {"type": "text", "align": "right", "fontSize": 11, "dx": name_dx, "dy": -5},
        {"y": y | {"field": "place"}, "text": {"field": "name"}},
        name="names",
        data=names,
    )
    return BASE_SPEC | {
        "height": FRONTIER_HEIGHT_PX,
        "params": [{"name": "selected", "value": 0}],
        "data": {"values": dots},
        "layer": [frontier_line, *error_bars, lines_to_names, points, ring, name_texts],
    }


def _dot(row: Row, index: int, is_on_frontier: bool) -> Spec:
    """Return a row's record in the chart, with latency in ms per image and AP in points.

    Both come as `Interval(value, low, high)`, whose bounds are a confidence interval. The AP is the
    one that decisions use, which leaves out images that are also in training.
    """
    dot = {
        "id": index,
        "name": row.name,
        "detector": row.label.detector,
        "hardware": row.execution.hardware,
        "is_best": is_on_frontier,
    }
    for field, interval, scale in ("ms", per_image(row), 1), ("ap", row.judged.ap, 100):
        # An unknown bound becomes the value itself, which draws no error bar.
        value, low, high = (scale * np.nan_to_num(interval, nan=interval.value)).tolist()
        dot |= {field: value, f"{field}_low": low, f"{field}_high": high}
    return dot


def _log_ticks(low: float, high: float) -> list[float]:
    """Return round tick values for a log axis, more of them per decade if its range is narrow."""
    steps = (1, 2, 5) if high > 8 * low else (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
    ticks = np.outer(10.0 ** np.arange(-4, 7), steps).ravel()
    return list(ticks[(ticks >= low) & (ticks <= high)].tolist())


def _place_names(dots: list[Spec], min_ap: float, max_ap: float) -> list[Spec]:
    """Give the frontier's dots a `place`, which is the height in AP points for the dot's name.

    Each name gets a line of its own. It goes above its dot, where no row on the same hardware can
    be, since none is both faster and more accurate. If there are too many dots, an evenly spaced
    subset is named.
    """
    line_height = (max_ap - min_ap) * LINE_HEIGHT_PX / FRONTIER_HEIGHT_PX
    max_names = FRONTIER_HEIGHT_PX // LINE_HEIGHT_PX // 2
    dots = sorted(dots, key=lambda dot: dot["ap"])
    chosen = np.unique(np.linspace(0, len(dots) - 1, max_names).round().astype(int))
    dots = [dots[index] for index in chosen]

    # Push each name up until it clears the one below, and then down until all fit under the top.
    offsets = line_height * np.arange(len(dots))
    wanted = [dot["ap"] + 0.5 * line_height for dot in dots]
    places = np.maximum.accumulate(wanted - offsets) + offsets
    places = np.minimum(places, max_ap - 0.8 * line_height - offsets[::-1])
    return [
        dot | {"place": place, "name": _shortened(dot["name"])}
        for dot, place in zip(dots, places.tolist(), strict=True)
    ]


def _shortened(name: str) -> str:
    half = MAX_NAME_CHARACTERS // 2
    return name if len(name) <= MAX_NAME_CHARACTERS else f"{name[:half]}…{name[-half:]}"


def curve_chart(x_title: str, y_title: str, has_diagonal: bool = False) -> Spec:
    """Define a line chart from 0 to 1 on both axes.

    The page supplies the data, as records of `x`, `y` and the `name` of a row. `has_diagonal` is
    for a reliability diagram: it adds the line of perfect calibration, and a point for each bin.
    """
    axes = {
        field: _axis(field, title, domain=[0, 1]) | {"axis": {"tickCount": 5}}
        for field, title in (("x", x_title), ("y", y_title))
    }
    colour: Spec = {"field": "name", "sort": None, "scale": {"range": COLOURS}}
    colour["legend"] = {"direction": "vertical", "labelLimit": {"expr": "width - 30"}}
    lines = {
        "name": "curves",
        "mark": {"type": "line", "point": has_diagonal},
        "encoding": axes | {"color": colour},
    }
    diagonal = {
        "data": {"values": [{"x": 0, "y": 0}, {"x": 1, "y": 1}]},
        "mark": {"type": "line", "color": GREY, "strokeDash": [5, 4], "strokeWidth": 1},
        "encoding": axes,
    }
    return BASE_SPEC | {"height": 240, "layer": [diagonal, lines] if has_diagonal else [lines]}


def write_picture(chart: Spec, title: str, path: Path) -> None:
    """Render a chart with a title as a PNG file, without any network access."""
    import vl_convert

    heading = {
        "text": textwrap.wrap(title, 120),
        "anchor": "start",
        "fontWeight": "normal",
        "fontSize": 12,
    }
    spec = chart | {"width": PICTURE_WIDTH_PX, "padding": 12, "title": heading}
    text = msgspec.json.encode(spec).decode()
    write_file(path, vl_convert.vegalite_to_png(text, scale=1.5, allowed_base_urls=[]))


@cache
def chart_library() -> str:
    """Return Vega, Vega-Lite and Vega-Embed as one script. Bundling is slow, so it is cached."""
    cached_file = cache_folder() / f"vega-{version('vl-convert-python')}.js"
    if not cached_file.exists():
        import vl_convert

        write_file(cached_file, vl_convert.javascript_bundle())  # type: ignore[call-arg]
    return cached_file.read_text("utf-8")
