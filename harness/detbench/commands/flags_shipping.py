"""`detbench export` and `detbench predict`"""

import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import detbench
from detbench.commands import options
from detbench.commands.exit_codes import DONE, FAILED
from detbench.commands.options import joined
from detbench.core.errors import counted
from detbench.reports.blocks import Code
from detbench.reports.terminal import show, show_blocks

Out = Annotated[Path, Option(metavar="DIR", help="An empty or new folder.")]


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """Let SIGTERM unwind the stack as Ctrl-C does, so that open files are finished."""

    def stop(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # `timeout` sends it twice
        raise SystemExit(128 + number)  # the code that a shell gives for a signal

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def export(
    run: Annotated[str, Argument(metavar="RUN[:ROW]", help="Default: the row that `pick` names.")],
    out: Out,
    budget: options.Budget = None,
    plugins: options.Plugins = None,
) -> None:
    """Write the chosen row and its threshold as a bundle that runs without torch."""
    from detbench.models.bundle_record import bundle_in
    from detbench.models.registry import Registry
    from detbench.reports.bundles import bundle_facts, title_of
    from detbench.reports.verdict import unused_folder

    with _cleaning_up_on_sigterm():
        folder = detbench.export(run, out=out, budget=joined(budget), plugin=plugins)
    bundle = bundle_in(folder)
    assert bundle is not None
    is_ambiguous = Registry().is_detector(str(folder)) or str(folder).startswith("-")
    model = f"./{folder}" if is_ambiguous else str(folder)
    image = f"{model}/test/image.png"
    use = shlex.join(["detbench", "predict", model, image, "--out", unused_folder("seen")])
    show_blocks(
        [f"Wrote {folder}: {title_of(bundle)}.", bundle_facts(bundle), "To try it:", Code(use)]
    )


def predict(
    model: Annotated[str, Argument(metavar="MODEL", help="A bundle, a model's file, or a name.")],
    sources: Annotated[list[Path], Argument(metavar="SOURCE...", help="Images, videos, folders.")],
    out: Out,
    threshold: Annotated[float | None, Option(help="Default: the bundle's, or 0.25.")] = None,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    precision: Annotated[str | None, Option(help="Default: the model's own.")] = None,
    plugins: options.Plugins = None,
) -> None:
    """Find objects in images and videos, and write COCO JSON and drawn copies."""
    with _cleaning_up_on_sigterm():
        done = detbench.predict(
            model,
            *sources,
            out=out,
            threshold=threshold,
            device=device,
            precision=precision,
            plugin=plugins,
        )
    amounts = f"{done.boxes:,} boxes in {counted(done.images, 'image')}"
    show(f"{amounts}: {done.path}, with drawn copies beside it.")
    if done.failures:
        show(f"{counted(len(done.failures), 'file')} could not be read in full.")
    raise Exit(FAILED if done.failures else DONE)
