"""`detbench export`: write the chosen row of a run as a bundle.

A row is one detector measured under one setting. A bundle is a folder with that model's
exported graphs, its card (how to feed and read them), its NMS recipe and its score threshold.
"""

import os
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

import detbench
from detbench.commands import flags
from detbench.commands.arguments import BudgetTerms, PathLike, Texts, paths
from detbench.commands.pick import parse_budget, pick
from detbench.core.errors import DetbenchError, Shortfall, Unsupported
from detbench.core.files import output_folder, write_file
from detbench.decide.decision import Decision
from detbench.models.bundle_record import bundle_in
from detbench.models.registry import Registry
from detbench.reports.blocks import Code, to_markdown
from detbench.reports.bundles import bundle_facts, export_refusal, readme_blocks, title_of
from detbench.reports.outputs import write_reports
from detbench.reports.terminal import log, show_blocks
from detbench.reports.verdict import unused_folder
from detbench.runs.planning.start import trusted_registry
from detbench.runs.row import Row
from detbench.runs.run import Rows, open_run, select_rows
from detbench.ship.choosing import Choice, settle
from detbench.ship.exporting import write_bundle


def export(run: Rows, *, out: PathLike, budget: BudgetTerms = None, plugin: Texts = None) -> Path:
    """Write the row that `pick` names, with its score threshold, as a bundle that needs no torch.

    A row on torch is first measured on the nearest runtime that exports, as a new row of its run.
    A row for which a sweep found better NMS is likewise measured again first.

    Args:
        run: A run; or one row or `RUN:3`, which is written even if it misses the run's budget.
        out: An empty or new folder.
        budget: Terms as in `pick`, which become the run's budget. Default: the run's budget.
        plugin: `.py` files that the row needs, if they have not been named on this machine.

    Returns:
        The bundle's folder.

    Raises:
        Unsupported: If the detector has no model card.
        Shortfall: If nothing fits the budget, or the bundle does not give the row's boxes.

    Example:
        >>> folder = detbench.export("results/latest", out="bundle")
        >>> detector = detbench.load_detector(folder)
    """
    folder = Path(out).expanduser()
    with output_folder(folder):
        terms = parse_budget(budget)
        rows = select_rows(run)
        # A run with a single row still has to meet its budget. A row that the user named does not.
        is_folder = isinstance(run, str | os.PathLike) and Path(run).expanduser().is_dir()
        is_named_row = len(rows) == 1 and not is_folder
        if len({row.run_folder for row in rows}) > 1:
            # `settle` works within one run, so choose among several runs first. `nearest` is the
            # best row that fits the budget, or else the one that misses it by least.
            rows = [pick(rows, budget=budget).nearest]
        registry = trusted_registry(rows[0].manifest.config.plugin, paths(plugin))
        measure = partial(_measure_again, plugin=plugin)
        # This is read first, because `settle` may store a change to the requirements.
        earlier_requirements = open_run(rows[0].run_folder).store.requirements

        # `settle` picks the row and its threshold. It calls `measure` if the row needs another
        # runtime or NMS, and raises the error from `explain` if the row cannot be exported.
        choice = Choice(
            budget=terms,
            is_named=is_named_row,
            registry=registry,
            measure=measure,
            explain=_export_error,
        )
        shipped = settle(rows, choice)
        bundle = write_bundle(shipped, registry, folder)
        write_file(folder / "README.md", to_markdown(readme_blocks(bundle)))

    # The run keeps the budget, so that its report agrees with what was exported. It is opened again
    # to see any new row. `requirements` is cached, so the change to it below is what gets saved.
    source = open_run(rows[0].run_folder)
    source.store.requirements.budget = shipped.budget.texts
    if source.store.requirements != earlier_requirements:
        try:
            source.store.save_requirements()
            write_reports(source)
        except OSError as error:
            log(f"{source.folder}: cannot keep this budget for its report ({error.strerror}).")
    return folder


def _measure_again(row: Row, changes: dict[str, str], plugin: Texts) -> Row:
    """Measure a row with another runtime or NMS, as a new row of its run, and return that row.

    `changes` always has a `runtime`, even an unchanged one, and has `nms` only if a sweep found a
    better one.
    """
    log(f"A bundle needs row {row.number} with {' and '.join(changes.values())}. Measuring that.")
    # The package imports `run` on first use, and most exports never need it.
    extended = detbench.run(
        add_to=f"{row.run_folder}:{row.number}",
        runtime=changes["runtime"],
        nms=changes.get("nms"),
        plugin=plugin,
    )
    # The last invocation is the call above. It lists the rows that it asked for, numbered from 1.
    new_number = extended.manifest.invocations[-1].requested[0]
    return extended.rows[new_number - 1]


def _export_error(decision: Decision, moved_to: Row | None) -> DetbenchError:
    """Return the error that says why a decision cannot be exported.

    `moved_to` is the row that was measured again for the export, if there is one. The error is
    `Unsupported` only if the chosen row fits the budget and its detector cannot be exported.
    """
    # `decision.row` is `None` if nothing fits, and is otherwise the same row as `nearest`. A row
    # that was measured again can be exported, so it was refused for losing AP or for the budget.
    is_shortfall = moved_to or not decision.nearest.cannot_export or not decision.row
    error_type = Shortfall if is_shortfall else Unsupported
    return error_type(export_refusal(decision, moved_to))


def export_command(
    run: Annotated[str, Argument(metavar="RUN[:ROW]", help="Default: the row that `pick` names.")],
    out: flags.NewFolder,
    budget: flags.Budget = None,
    plugin: flags.Plugins = None,
) -> None:
    """Write the chosen row and its threshold as a bundle that runs without torch."""
    with flags.cleaning_up_on_sigterm():
        folder = flags.forward(export, locals(), run)
    bundle = bundle_in(folder)
    assert bundle is not None
    # In the command that we suggest, the folder must not read as a detector's name or as a flag.
    is_ambiguous = Registry().is_detector(str(folder)) or str(folder).startswith("-")
    model = f"./{folder}" if is_ambiguous else str(folder)
    image = f"{model}/test/image.png"
    usage = shlex.join(["detbench", "predict", model, image, "--out", unused_folder("seen")])
    show_blocks(
        [f"Wrote {folder}: {title_of(bundle)}.", bundle_facts(bundle), "To try it:", Code(usage)]
    )
