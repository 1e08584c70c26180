"""Each chart as one Vega-Lite definition, which the page draws and the picture is made from."""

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
HEIGHT, LINE, LETTER, LONGEST_NAME = 360, 15, 5.9, 48  # pixels, but the last
PICTURE_WIDTH = 760
GREY = "#8c96a1"
LOOK = {
    "autosize": {"type": "fit-x", "contains": "padding"},
    "config": {
        "view": {"stroke": None},
        "axis": {"domain": False, "ticks": False, "labelPadding": 6, "gridColor": "#e6e9ed"}
        | {"labelFontSize": 12, "titleFontSize": 12, "titleFontWeight": "normal"},
        "legend": {"orient": "bottom", "title": None, "labelFontSize": 12, "symbolOpacity": 1}
        | {"columnPadding": 24},
    },
}


def _axis(field: str, title: str | None = None, **scale: Any) -> Spec:
    return {"field": field, "type": "quantitative", "title": title, "scale": scale}


def frontier_chart(rows: Sequence[Row], selected: Row | None) -> Spec | None:
    """AP against latency. A dot's `id` is its place among the rows."""
    best = set(frontier(rows))
    dots: list[Spec] = []
    for row in plotted(rows):
        ms, ap = (np.nan_to_num(at, nan=at.value) for at in (per_image(row), row.judged.ap))
        dots.append(
            dict(zip(("ms", "ms_low", "ms_high"), ms.tolist(), strict=True))
            | dict(zip(("ap", "ap_low", "ap_high"), (100 * ap).tolist(), strict=True))
            | {"id": rows.index(row), "name": row.name, "detector": row.label.detector}
            | {"hardware": row.execution.hardware, "is_best": row in best}
        )
    if not dots:
        return None
    least, most = min(dot["ms_low"] for dot in dots), max(dot["ms_high"] for dot in dots)
    times = [least / max(1.3, (most / least) ** 0.2), most * 1.2]  # with room for names
    low, high = min(dot["ap_low"] for dot in dots), max(dot["ap_high"] for dot in dots)
    aps = [low - 0.04 * (high - low) - 0.5, high + 0.1 * (high - low) + 0.5]
    titles = "p50 latency per image, ms", "AP"
    x = _axis("ms", titles[0], type="log", domain=times, nice=False)
    x["axis"] = {"values": _ticks(*times), "format": "~g", "labelOverlap": True}
    y = _axis("ap", titles[1], domain=aps, nice=False, zero=False)
    names: Spec = {"field": "detector", "type": "nominal"}
    known = list(dict.fromkeys(dot["detector"] for dot in dots))
    colour: Spec = names | {"scale": {"domain": known, "range": COLOURS}}
    # Not from `width`, which shrinks to fit once the legend's height has been settled.
    columns = f"max(1, floor((containerSize()[0] || {PICTURE_WIDTH}) / 180))"
    colour["legend"] = {"columns": {"expr": columns}, "symbolLimit": 24}
    shape = names | {"scale": {"domain": known, "range": SHAPES}}
    faint = {"type": "rule", "opacity": 0.45}
    is_best, is_selected = {"filter": "datum.is_best"}, {"filter": "datum.id === selected"}
    labels = {"values": _labels([dot for dot in dots if dot["is_best"]], *aps)}
    beside = {"expr": f"max(-6, {LETTER} * length(datum.name) - scale('x', datum.ms))"}
    text = {"type": "text", "align": "right", "fontSize": 11, "dx": beside, "dy": -5}
    layers = [
        {
            "transform": [is_best],
            "mark": {"type": "line", "interpolate": "step-after", "color": GREY}
            | {"strokeDash": [5, 4], "strokeWidth": 1.2},
            "encoding": {"x": x, "y": y, "detail": {"field": "hardware"}},
        },
        *(
            {"transform": [{"filter": "datum.is_best || datum.id === selected"}], "mark": faint}
            | {"encoding": {"x": x, "y": y, "color": colour} | ends}
            for ends in (
                {"y": y | {"field": "ap_low"}, "y2": {"field": "ap_high"}},
                {"x": x | {"field": "ms_low"}, "x2": {"field": "ms_high"}},
            )
        ),
        {
            "data": labels,
            "mark": {"type": "rule", "color": GREY, "strokeDash": [1, 2]},
            "encoding": {"x": x, "y": y, "y2": {"field": "place"}},
        },
        {
            "name": "dots",
            "mark": {"type": "point", "filled": True, "opacity": 0.9}
            | {"size": {"expr": "datum.is_best ? 120 : 55"}},
            "encoding": {"x": x, "y": y, "color": colour, "shape": shape},
        },
        {
            "name": "ring",
            "transform": [is_selected],
            "mark": {"type": "point", "size": 420, "color": "#1b1f24", "strokeWidth": 1.5},
            "encoding": {"x": x, "y": y},
        },
        {
            "name": "names",
            "data": labels,
            "mark": text,
            "encoding": {"x": x, "y": y | {"field": "place"}, "text": {"field": "name"}},
        },
    ]
    chosen = {"name": "selected", "value": rows.index(selected) if selected else -1}
    return LOOK | {"height": HEIGHT, "params": [chosen], "data": {"values": dots}, "layer": layers}


def _ticks(low: float, high: float) -> list[float]:
    steps = (1, 2, 5) if high > 8 * low else (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
    ticks = np.outer(10.0 ** np.arange(-4, 7), steps).ravel()
    return list(ticks[(ticks >= low) & (ticks <= high)].tolist())


def _labels(best: list[Spec], low: float, high: float) -> list[Spec]:
    """Each name gets a line of its own, above its dot, where nothing is faster and better."""
    line, room = (high - low) * LINE / HEIGHT, HEIGHT // LINE // 2
    best = sorted(best, key=lambda dot: dot["ap"])
    best = [best[at] for at in np.unique(np.linspace(0, len(best) - 1, room).round().astype(int))]
    steps = line * np.arange(len(best))
    places = np.maximum.accumulate([dot["ap"] + 0.5 * line for dot in best] - steps) + steps
    places = np.minimum(places, high - 0.8 * line - steps[::-1])
    return [
        dot | {"place": place, "name": _shortened(dot["name"])}
        for dot, place in zip(best, places.tolist(), strict=True)
    ]


def _shortened(name: str) -> str:
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[:half]}…{name[-half:]}"


def curve_chart(x_title: str, y_title: str, has_diagonal: bool = False) -> Spec:
    """Lines from 0 to 1 on both axes. The page gives the data: `x`, `y` and a row's `name`."""
    axes = {"x": _axis("x", x_title, domain=[0, 1]), "y": _axis("y", y_title, domain=[0, 1])}
    axes = {name: axis | {"axis": {"tickCount": 5}} for name, axis in axes.items()}
    colour: Spec = {"field": "name", "sort": None, "scale": {"range": COLOURS}}
    colour["legend"] = {"direction": "vertical", "labelLimit": {"expr": "width - 30"}}
    lines = {"name": "curves", "mark": {"type": "line", "point": has_diagonal}}
    diagonal = {
        "data": {"values": [{"x": 0, "y": 0}, {"x": 1, "y": 1}]},
        "mark": {"type": "line", "color": GREY, "strokeDash": [5, 4], "strokeWidth": 1},
        "encoding": axes,
    }
    layers = [*([diagonal] if has_diagonal else []), lines | {"encoding": axes | {"color": colour}}]
    return LOOK | {"height": 240, "layer": layers}


def write_picture(chart: Spec, title: str, path: Path) -> None:
    import vl_convert

    heading = {"text": textwrap.wrap(title, 120), "anchor": "start", "fontWeight": "normal"}
    whole = chart | {"width": PICTURE_WIDTH, "padding": 12, "title": heading | {"fontSize": 12}}
    text = msgspec.json.encode(whole).decode()
    write_file(path, vl_convert.vegalite_to_png(text, scale=1.5, allowed_base_urls=[]))


@cache
def chart_library() -> str:
    """Vega, Vega-Lite and their embedder as one script, which is slow to put together."""
    kept = cache_folder() / f"vega-{version('vl-convert-python')}.js"
    if not kept.exists():
        import vl_convert

        write_file(kept, vl_convert.javascript_bundle())  # type: ignore[call-arg]
    return kept.read_text("utf-8")
