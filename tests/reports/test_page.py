import csv
import json
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import detbench
from helpers.graphs import write_graph
from helpers.runs import edit_row, set_latencies
from helpers.scenes import COLOUR_PLUGIN, COLOURS, paint_dataset

AWKWARD = ("</script><b>x", "=1+1", "a|[red]b")
AWKWARD_DETECTOR = "a|[red]b</script><b>x"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
BOXES = "all => all.map(each => each.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def opened():
    """Opens a page in a browser with no network. Any error or request fails the test."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")

    @contextmanager
    def open_page(path, **device):
        with browser.new_context(offline=True, **device) as context:
            page, problems = context.new_page(), []
            page.set_default_timeout(10_000)
            page.on("pageerror", problems.append)
            page.on("console", lambda message: problems.append(message.text))
            page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r))
            page.goto(Path(path).absolute().as_uri())
            yield page
        assert problems == []

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        yield open_page


def assert_shows(page, name):
    """The menu, the table, the frontier, the diagnosis, the images and the curves agree."""
    page.wait_for_function(
        """name => document.querySelector(".ring_marks path")?.__data__.datum.name === name &&
            document.querySelector("#curves .role-legend-label")?.textContent === name""",
        arg=name,
    )
    assert page.inner_text("#row option:checked").endswith(f". {name}")
    assert name in page.inner_text("#results [aria-current=true]")
    assert f"that {name} loses" in page.inner_text("#failures")
    assert page.inner_text("#examples figcaption").startswith(f"{name} on")


def overlap(one, other):
    ends = ("left", "right"), ("top", "bottom")
    return all(one[low] + 1 < other[high] and other[low] + 1 < one[high] for low, high in ends)


def test_one_row_is_shown_throughout_also_after_back(opened, copy):
    set_latencies(copy, 20, 30, 5, 8)
    with opened(detbench.report(copy)) as page:
        assert page.inner_text("#verdict h2") == "Ship row 1, colours native."
        assert "row 3, blurry native. It loses" in page.inner_text("#others ul")
        assert_shows(page, "colours native")
        page.select_option("#row", label="4. blurry none")
        assert_shows(page, "blurry none")
        before = page.get_attribute(".curves_marks path", "d")
        page.select_option("#class", label="green")
        page.wait_for_selector(f'.curves_marks path[d="{before}"]', state="detached")
        page.goto("about:blank")
        page.go_back()
        assert_shows(page, "blurry none")
        assert page.inner_text("#class option:checked") == "green"
        page.go_back()
        page.go_back()
        assert_shows(page, "colours native")


def test_by_keyboard_alone(opened, finished_run):
    with opened(finished_run / "report.html") as page:
        page.locator("#results").get_by_role("button", name="blurry native").press("Enter")
        assert_shows(page, "blurry native")
        for table, column in ("#results", 2), (".classes:visible", 3):
            for order in -1, 1:
                page.locator(f"{table} th:nth-child({column}) button").press("Space")
                cells = page.locator(f"{table} td:nth-child({column})").all_text_contents()
                assert list(map(float, cells)) == sorted(map(float, cells))[::order]
        page.locator("#examples svg").first.press("ArrowRight")
        assert page.inner_text("#examples p").partition(":")[0] in COLOURS

        page.locator("#explorer summary").press("Enter")
        shown, image = page.evaluate("[DATA.rows[selected].candidates, DATA.explored.at]")
        [stored] = (
            detbench.open_run(finished_run).rows[2].stored.candidates(np.array([image])).images
        )
        counts = set()
        for key, iou in ("Home", "0.3"), ("Home", "0.8"), ("End", "0.8"):
            page.get_by_role("slider", name="Least score").press(key)
            page.get_by_role("slider", name="NMS IoU").fill(iou)
            boxes = page.locator("#explorer figure:last-child rect")
            drawn = boxes.evaluate_all("all => all.map(box => +box.dataset.index)")
            floor = stored.scores.max() if key == "End" else 0
            kept = detbench.nms(stored, iou=float(iou), score_floor=float(floor))
            np.testing.assert_array_equal([shown["xyxy"][at] for at in drawn], kept.xyxy)
            counts.add(len(drawn))
        assert (len(counts), min(counts) > 0) == (3, True)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_joined_runs_by_touch_on_a_phone_without_images(opened, cli, copy, theme):
    set_latencies(copy, 20, 30, 5, 8)
    set_latencies(shutil.copytree(copy, "again"), 10, 40, 2, 60)
    assert cli("report", copy, "again", "--no-photos", "--out", "both.html").code == 0
    assert '"jpeg":' not in Path("both.html").read_text()
    assert Path("both-frontier.png").read_bytes().startswith(b"\x89PNG")
    with opened("both.html", color_scheme=theme, **PHONE) as page:
        assert_shows(page, "colours native (again)")
        assert len({text.split()[0] for text in page.locator("#row option").all_inner_texts()}) == 8
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        [p95] = page.locator("#results th", has_text="p95").evaluate_all(BOXES)
        assert p95["right"] <= 390
        page.locator("#others .scroll").first.evaluate("table => table.scrollLeft = 999")
        assert page.locator("#results td").first.bounding_box()["x"] >= 0
        ink = page.evaluate("getComputedStyle(document.body).color")
        assert (
            page.locator(".names_marks text").first.evaluate("t => getComputedStyle(t).fill") == ink
        )

        page.locator("#frontier").scroll_into_view_if_needed()
        leftmost = min(page.locator(".dots_marks path").evaluate_all(BOXES), key=lambda b: b["x"])
        page.touchscreen.tap(leftmost["x"] - 6, leftmost["y"])
        assert_shows(page, "blurry native (again)")
        page.evaluate(
            """document.querySelector("#examples").replaceChildren(imageFigure({size: [90, 90]},
            [20, 80].map(side => ({x: 5, y: 5, width: side, height: side, label: side})), ""))"""
        )
        page.locator("#examples rect").first.tap(force=True)
        assert page.inner_text("#examples p") == "20"


@pytest.mark.parametrize("width", [340, 400])
def test_the_legend_is_whole_where_it_wraps(opened, finished_run, width):
    with opened(finished_run / "report.html", viewport={"width": width, "height": 800}) as page:
        last = page.locator("#frontier .role-legend-label").nth(1).bounding_box()
        chart = page.locator("#frontier svg").bounding_box()
        assert last["y"] + last["height"] <= chart["y"] + chart["height"]


def test_two_hundred_rows_with_failures(opened, run_cli):
    recipes = ",".join(f"greedy:{iou:.3f}" for iou in np.linspace(0.05, 0.99, 50))
    flags = "--detector", "colours,blurry", "--precision", "fp32,fp16", "--nms", recipes
    run_cli(*flags, "--limit", 12)
    for number in range(1, 51, 2):  # so that the frontier is long
        ap = detbench.Interval(0.4 + number / 900, 0.3, 0.5)
        edit_row(
            "run",
            number + 100,
            accuracy={"ap": ap},
            latency={"p50": detbench.Interval(number / 1e4)},
        )
    edit_row("run", 50, status="failed")
    with opened(detbench.report("run"), **PHONE) as page:
        assert "other rows tie" in page.inner_text("#certainty")
        assert page.inner_text("#left-out summary").startswith("100 skipped")
        assert page.locator("#results tbody tr:visible").count() <= 16
        assert page.locator("#results mark:visible").all_inner_texts() == ["failed"]
        page.check("#unfold")
        assert page.locator("#results tbody tr:visible").count() == 100
        names = page.locator(".names_marks text").evaluate_all(BOXES)
        assert len(names) > 8
        assert not any(overlap(one, other) for at, one in enumerate(names) for other in names[:at])
        assert all(name["left"] >= 0 and name["right"] <= 390 for name in names)


def test_the_pages_own_commands_run(opened, cli, painted):
    write_graph("my model.onnx")
    Path("classes.txt").write_text("\n".join(COLOURS))
    how = {"detector": "my model.onnx", "data": painted, "runtime": "onnxruntime"}
    run = detbench.run(add_to=f"{detbench.run(**how, out='my run').folder}:1", nms="none")
    [sweep] = detbench.sweep("my run:1", method="greedy", goal="recall>=0.5")
    with opened("my run/report.html", permissions=["clipboard-read", "clipboard-write"]) as page:
        assert page.locator("#results tbody tr").count() == 2
        page.select_option("#row", label=f"1. {run.rows[0].name}")
        threshold = sweep.record.points[0].threshold
        page.get_by_text(f"Score threshold {threshold:.3f}").filter(visible=True).first.wait_for()
        commands = []
        for button in page.locator(".command button").all():
            button.click()
            page.wait_for_function(
                "button => button.textContent === 'Copied'", arg=button.element_handle()
            )
            commands += page.evaluate("navigator.clipboard.readText()").splitlines()
    assert [cli(*shlex.split(command)[1:]).code for command in commands] == [0] * 4
    again = detbench.open_run("my run-again")
    assert again.table["AP"].tolist() == run.table["AP"].tolist()
    assert again.rows[0].stored.sweep().points == sweep.record.points
    assert Path("shipped/card.json").exists()


def test_every_output_leads_with_the_class_that_is_never_found(opened, cli, painted):
    labels = json.loads((painted / "labels.json").read_text())
    blue = next(each["id"] for each in labels["categories"] if each["name"] == "blue")
    found = [box | {"score": 0.9} for box in labels["annotations"] if box["category_id"] != blue]
    Path("found.json").write_text(json.dumps(found))
    outcome = cli("run", "--detector", "predictions=found.json", "--data", painted, "--out", "run")
    sentence = "The class blue is never found, which costs 33.3 of the 33.3 AP points lost."
    assert sentence in outcome.text
    assert sentence in Path("run/results.md").read_text()
    with opened("run/report.html") as page:
        assert page.inner_text(".findings li") == sentence
        assert page.inner_text(".classes td") == "blue"


def test_an_untrained_run_says_why_and_what_comes_next(opened, cli, painted, monkeypatch):
    monkeypatch.setattr("detbench_plugins.detectors.catalogue", dict)
    outcome = cli("run", "--plugin", COLOUR_PLUGIN, "--data", painted, "--out", "run")
    with opened("run/report.html") as page:
        for text in outcome.text, page.inner_text("#verdict"):
            assert "random, because the published ones could not be fetched" in text
            assert ("remote takes" in text, "detbench fetch remote" in text) == (True, True)


def test_awkward_names_stay_text_everywhere(opened, run_cli, cli, tmp_path):
    data = paint_dataset(tmp_path / "=cmd $x^$", 20, AWKWARD)
    Path("names.txt").write_text("\n".join(AWKWARD))
    outcome = run_cli(
        "--data", data, "--detector", f"{AWKWARD_DETECTOR}=names.txt,blurry=names.txt"
    )
    assert (outcome.code, AWKWARD_DETECTOR in outcome.out) == (0, True)
    assert all(name in cli("sweep", "run:1", "--method", "none").out for name in AWKWARD)

    for file in ("results.csv", "per_class.csv"):
        cells = {
            cell for row in csv.reader(Path("run", file).read_text().splitlines()) for cell in row
        }
        assert "'=1+1" in cells
        assert not any(cell.startswith("=") for cell in cells)
    assert detbench.read_results("run")["licence"][0] == "=1+1"
    for markdown in (
        Path("run/results.md").read_text(),
        cli("compare", "run:1", "run:2", "--markdown").out,
    ):
        assert r"| a\|\[red\]b&lt;/script&gt;&lt;b&gt;x " in markdown
    with opened("run/report.html") as page:
        assert_shows(page, AWKWARD_DETECTOR)
        assert page.locator("b").count() == 0
        assert set(page.locator("#class option").all_inner_texts()) == {"all classes", *AWKWARD}
        assert AWKWARD_DETECTOR in page.inner_text("#verdict")
        assert str(data) in shlex.split(page.inner_text("#repeat pre"))


def test_a_report_without_images_stays_so_when_other_commands_rewrite_it(cli, copy):
    def has_images():
        return '"jpeg":' in (copy / "report.html").read_text()

    assert has_images()
    cli("report", copy, "--no-photos")
    later = ["sweep", f"{copy}:1", "--method", "none"], ["report", copy, "--by", "crowding"]
    for command in (*later, ["run", "--resume", copy]):
        assert (cli(*command).code, has_images()) == (0, False)
    assert '"jpeg":' not in detbench.report(f"{copy}:1", out="one.html").read_text()
    (copy / ".detbench-no-photos").unlink()
    cli("report", copy)
    assert has_images()
