"""A run in words: the terminal's last, and results.md."""

from detbench.core.errors import counted
from detbench.decide.decision import decide
from detbench.reports import tables as summary
from detbench.reports.blocks import Block, Code
from detbench.reports.data_notes import data_notes
from detbench.reports.diagnoses import RowDiagnosis
from detbench.reports.repeating import commands_to_repeat
from detbench.reports.slices import failure_blocks
from detbench.reports.verdict import verdict_on
from detbench.runs.run import Run


def terminal_blocks(run: Run) -> list[Block]:
    """The verdict comes last, where the eye is."""
    return [summary.opening(run.rows), *_rows(run, wide=False), *_story(run, most=1)]


def markdown_blocks(run: Run) -> list[Block]:
    made = run.manifest.invocations[-1]
    versions = ", ".join(f"{name} {number}" for name, number in made.versions.items())
    repeat = f"Run on {made.created[:10]} with {versions}. To repeat it:"
    story, rows = _story(run, most=None), _rows(run, wide=True)
    return [summary.opening(run.rows), *story, *rows, repeat, Code(commands_to_repeat(run.rows))]


def _story(run: Run, most: int | None) -> list[Block]:
    """With at most this many alternatives, and causes of lost AP."""
    decision = decide(run.rows)
    verdict = verdict_on(run.rows, decision)
    causes = RowDiagnosis(decision.nearest, decision.threshold).findings() if decision else []
    remarks = [*verdict.certainty, *causes[:most], *verdict.alternatives[:most]]
    return [*verdict.opening(), remarks, *verdict.closing()]


def _rows(run: Run, wide: bool) -> list[Block]:
    kept, skipped = summary.listed(run.rows), [row for row in run.rows if row.status == "skipped"]
    notes = [*data_notes(run.rows), *summary.notes_by_row(kept)]
    notes += [f"Skipped {note[0].lower()}{note[1:]}" for note in summary.notes_by_row(skipped)]
    blocks: list[Block] = [summary.results_table(kept, wide) if kept else "", summary.legend(kept)]
    blocks += [notes, *failure_blocks(run.rows, wide)]
    if dropped := [row for row in run.rows if row.status == "dropped"]:
        blocks.append(f"A search dropped {counted(len(dropped), 'other setting')}.")
        blocks.append(summary.left_out_table(dropped) if wide else "")
    return blocks
