"""`sweep` and `report`, which both rewrite a run's page."""

from collections.abc import Callable
from pathlib import Path

from detbench.analysis.thresholds import parse_goal
from detbench.api.arguments import Numbers, PathLike, Texts, numbers, paths, texts
from detbench.datasets.slicing import sliced
from detbench.decide.sweep import Grid, Sweeps, rows_to_sweep, sweep_row
from detbench.plugin.registry import Registry
from detbench.render import outputs
from detbench.render.html import write_page
from detbench.render.terminal import progress_bars
from detbench.results.run import Rows, open_run, select_rows


def sweep(
    run: Rows,
    *,
    method: Texts = None,
    iou: Numbers = None,
    floor: Numbers = None,
    cap: Numbers = None,
    goal: str = "f1",
    per_class: bool = False,
    plugin: Texts = None,
) -> Sweeps:
    """Try NMS recipes on a run's stored candidates, and choose a score threshold to ship.

    It needs no model. It chooses on half of the images, and reports on the other half.

    Args:
        run: A run, of which each model's first row is swept; or a row, or `RUN:3`.
        method: NMS methods. Default: all.
        iou: IoU thresholds. Default: 0.4 to 0.8.
        floor: Score floors. Default: the row's own.
        cap: The most boxes per image. Default: the row's own.
        goal: What the threshold is for, at IoU 0.5: `f1`, `precision>=0.9` or `recall>=0.8`.
        per_class: Put a threshold for each class in the saved recipe.
        plugin: `.py` files that offer NMS methods.

    Example:
        >>> [found] = detbench.sweep("results/latest:1", goal="precision>=0.9")
        >>> detector = detbench.load_detector("detr-r50", nms=found.recipe_path)
    """
    ious, floors = numbers(iou, float, "iou"), numbers(floor, float, "floor")
    grid = Grid(texts(method), ious, floors, numbers(cap, int, "cap"))
    aim, registry = parse_goal(goal), Registry(paths(plugin))
    rows, found = rows_to_sweep(select_rows(run)), Sweeps()
    for row in rows:
        with progress_bars() as show_progress:
            on_progress = _for_task(show_progress, row.name)
            found.append(sweep_row(row, grid, aim, per_class, registry, on_progress))
        outputs.write_sweep(found[-1])
    for folder in {row.run_folder for row in rows}:
        outputs.write_reports(open_run(folder))
    return found


def _for_task(show: Callable[[str, float, str], None], name: str) -> Callable[[float], None]:
    return lambda share: show(name, share, "sweeping")


def report(
    *runs: Rows,
    out: PathLike | None = None,
    no_photos: bool = False,
    by: Texts = None,
    metadata: PathLike | None = None,
) -> Path:
    """Write one page that works offline, and its frontier as a picture beside it.

    Args:
        *runs: Runs or rows on the same data.
        out: A file or folder. Default: report.html in the run, or here for anything else.
        no_photos: Keep images out. For a run's own page, later sweeps and additions do so too.
        by: Like `metadata`, as in `run`: slices to add to the runs, and to their slices.csv.
        metadata: A CSV file with a line per image.

    Returns:
        The page's path.

    Example:
        >>> detbench.report("a", "b", out="both.html")
    """
    rows = select_rows(runs)
    folders = {row.run_folder for row in rows}
    if by or metadata:
        for run in map(open_run, folders):
            run.store.save_slices(sliced(run.dataset, texts(by), metadata))
            outputs.write_tables(open_run(run))
        fresh = {folder: open_run(folder).rows for folder in folders}
        rows = select_rows([fresh[row.run_folder][row.number - 1] for row in rows])
    is_whole_run = len(folders) == 1 and len(rows) == len(rows[0].manifest.rows)
    page = Path(out).expanduser() if out else rows[0].run_folder if is_whole_run else Path()
    if page.is_dir() or not page.suffix:
        page /= "report.html"
    picture = "frontier.png" if page.stem == "report" else f"{page.stem}-frontier.png"
    with_images = not no_photos and all(row.manifest.config.photos for row in rows)
    write_page(rows, page, page.with_name(picture), with_images)
    for folder in folders:
        if page.resolve() == (folder / "report.html").resolve():
            open_run(folder).store.remember_images(with_images)
    return page
