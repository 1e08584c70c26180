"""`sweep` and `report`, which both rewrite a run's page."""

from collections.abc import Callable
from pathlib import Path

from detbench.commands.arguments import Numbers, PathLike, Texts, numbers, paths, texts
from detbench.data.slicing import sliced
from detbench.decide.budget import parse_goal
from detbench.decide.nms_sweep import Grid, Sweeps, rows_to_sweep, set_goal, sweep_row
from detbench.models.registry import Registry
from detbench.reports import outputs
from detbench.reports.page_builder import write_page
from detbench.reports.terminal import progress_bars
from detbench.runs.run import Rows, is_whole_run, open_run, select_rows
from detbench.runs.store.folder import RunFolder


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

    It needs no model. It chooses the recipe on half of the images, and checks it on the other half.
    The run keeps the goal, so that `pick`, `export` and the report use it too.

    Args:
        run: A run, of which each model's best row is swept; or a row, or `RUN:3`.
        method: NMS methods. Default: all.
        iou: IoU thresholds. Default: 0.4 to 0.8.
        floor: Score floors. Default: the row's own.
        cap: The most boxes per image. Default: the row's own.
        goal: What the threshold is for, at IoU 0.5: `f1`, `precision>=0.9` or `recall>=0.8`.
            Recall and precision terms in the run's budget come before it.
        per_class: Choose a threshold for each class.
        plugin: `.py` files that offer NMS methods.

    Example:
        >>> [found] = detbench.sweep("results/latest:1", goal="precision>=0.9")
        >>> detector = detbench.load_detector("detr-r50", nms=found.recipe_path)
    """
    ious, floors = numbers(iou, float, "iou"), numbers(floor, float, "floor")
    grid = Grid(texts(method), ious, floors, numbers(cap, int, "cap"))
    terms = parse_goal(goal)
    registry = Registry(paths(plugin))
    given = dict(zip(("method", "iou", "floor", "cap"), grid, strict=True)) | {"goal": terms.texts}
    flags = [f"--{name}={','.join(map(str, values))}" for name, values in given.items() if values]
    flags += ["--per-class"] if per_class else []

    named = select_rows(run)
    rows = rows_to_sweep(named)
    set_goal(rows, is_whole_run(named), terms, per_class)
    found = Sweeps()
    for row in rows:
        with progress_bars() as show_progress:
            found.append(sweep_row(row, grid, registry, _for_task(show_progress, row.name), flags))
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
        no_photos: Keep images out. For a run's own page, every later report does so too.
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
    page = Path(out).expanduser() if out else rows[0].run_folder if is_whole_run(rows) else Path()
    if page.is_dir() or not page.suffix:
        page /= "report.html"
    picture = "frontier.png" if page.stem == "report" else f"{page.stem}-frontier.png"
    stores = [RunFolder.open(folder) for folder in folders]
    with_images = not no_photos and all(store.shows_images() for store in stores)
    write_page(rows, page, page.with_name(picture), with_images)
    for store in stores:
        if no_photos and page.resolve() == (store.path / "report.html").resolve():
            store.forbid_images()
    return page
