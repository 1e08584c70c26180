import csv
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import detbench
from helpers.scenes import paint_dataset

AWKWARD = ("</script><b>x", "=1+1", "a|[red]b")
AWKWARD_DETECTOR = "a|[red]b</script><b>x"


@contextmanager
def opened(path, width=1280):
    """The page in a browser with no network. Any error or request fails the test."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page, problems = (
            browser.new_page(offline=True, viewport={"width": width, "height": 800}),
            [],
        )
        page.on("pageerror", problems.append)
        page.on("console", problems.append)
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "data:")) or problems.append(request),
        )
        page.goto(Path(path).absolute().as_uri())
        yield page
        assert problems == []


def test_the_page_sorts_switches_class_and_explores_nms(finished_run):
    with opened(finished_run / "report.html") as page:
        assert re.match("Most accurate.*: colours", page.inner_text("#verdict"))
        assert page.locator("#frontier circle").count() == 4
        for order in (-1, 1):
            page.get_by_role("button", name="AP", exact=True).or_(
                page.locator("th[aria-sort] button")
            ).first.click()
            shown = [
                float(text) for text in page.locator("#results td:nth-child(4)").all_inner_texts()
            ]
            assert shown == sorted(shown)[::order]

        page.select_option("#row", label="blurry none")
        before = page.locator(".curve").last.get_attribute("d")
        page.select_option("#class", label="green")
        assert page.locator(".curve").last.get_attribute("d") != before

        page.select_option("#explored", label="blurry")
        explored = page.evaluate("DATA.explorers[1]")
        row = detbench.open_run(finished_run).rows[explored["row"] - 1]
        [stored] = row.stored.candidates(np.array([explored["position"]])).images
        counts = set()
        for score, iou in (("0.05", "0.3"), ("0.05", "0.8"), ("0.3", "0.8")):
            page.fill("#score", score)
            page.fill("#iou", iou)
            drawn = page.locator("#explorer figure:last-child rect").evaluate_all(
                "all => all.map(r => +r.dataset.index)"
            )
            kept = detbench.nms(stored, iou=float(iou), score_floor=float(score))
            np.testing.assert_array_equal([explored["xyxy"][at] for at in drawn], kept.xyxy)
            counts.add(len(drawn))
        assert len(counts) == 3


def test_the_page_shows_where_two_rows_disagree(run_cli):
    run_cli("--detector", "colours", "--nms", "native,best-only", "--no-timing")
    with opened("run/report.html") as page:
        assert page.locator("#disagreements figure image").count() == 8


def test_several_runs_on_a_phone_without_images(cli, finished_run):
    shutil.copytree(finished_run, "again")
    assert cli("report", finished_run, "again", "--no-photos", "--out", "both.html").code == 0
    assert '"jpeg"' not in Path("both.html").read_text()
    assert Path("both-frontier.png").read_bytes().startswith(b"\x89PNG")
    with opened("both.html", width=380) as page:
        assert page.locator("#results tbody tr").count() == 8
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_awkward_names_stay_text_everywhere(run_cli, cli, tmp_path):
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
        assert page.locator("b").count() == 0
        assert set(page.locator("#class option").all_inner_texts()) == {"all classes", *AWKWARD}
        assert AWKWARD_DETECTOR in page.inner_text("#verdict")


def test_a_report_without_images_stays_so_when_other_commands_rewrite_it(cli, copy):
    def has_images():
        return '"jpeg"' in (copy / "report.html").read_text()

    assert has_images()
    cli("report", copy, "--no-photos")
    for command in (["sweep", f"{copy}:1", "--method", "none"], ["run", "--resume", copy]):
        assert (cli(*command).code, has_images()) == (0, False)
    cli("report", copy)
    cli("sweep", f"{copy}:1", "--method", "none")
    assert has_images()
