"""Summarise a run, for the terminal and for results.md.

A *row* is one setting with its results, and the *verdict* says which row to ship.
"""

from detbench.core.errors import counted
from detbench.decide.decision import decide
from detbench.reports import row_tables
from detbench.reports.blocks import Block, Code
from detbench.reports.data_notes import data_notes
from detbench.reports.diagnoses import RowDiagnosis
from detbench.reports.repeating import commands_to_repeat
from detbench.reports.slices import failure_blocks
from detbench.reports.verdict import verdict_on
from detbench.runs.run import Run


def terminal_blocks(run: Run) -> list[Block]:
    """Lay out a run for the terminal. The verdict comes last, so that it stays on the screen."""
    return [
        row_tables.opening(run.rows),
        *_table_blocks(run, wide=False),
        *_verdict_blocks(run, max_remarks=1),
    ]


def markdown_blocks(run: Run) -> list[Block]:
    """Lay out results.md: the verdict, the full tables, and the commands to repeat the run."""
    invocation = run.manifest.invocations[-1]
    versions = ", ".join(f"{name} {number}" for name, number in invocation.versions.items())
    repeat = f"Run on {invocation.created[:10]} with {versions}. To repeat it:"
    return [
        row_tables.opening(run.rows),
        *_verdict_blocks(run, max_remarks=None),
        *_table_blocks(run, wide=True),
        repeat,
        Code(commands_to_repeat(run.rows)),
    ]


def _verdict_blocks(run: Run, max_remarks: int | None) -> list[Block]:
    """Lay out the verdict, with up to `max_remarks` causes of lost AP and as many alternatives."""
    decision = decide(run.rows)
    verdict = verdict_on(run.rows, decision)
    causes = RowDiagnosis(decision.nearest, decision.threshold).findings() if decision else []
    remarks = [*verdict.certainty, *causes[:max_remarks], *verdict.alternatives[:max_remarks]]
    return [*verdict.opening(), remarks, *verdict.closing()]


def _table_blocks(run: Run, wide: bool) -> list[Block]:
    """Lay out the results table and its notes. `wide` adds columns, and lists the dropped rows."""
    kept = row_tables.listed(run.rows)
    skipped = [row for row in run.rows if row.status == "skipped"]
    notes = data_notes(run.rows) + row_tables.notes_by_row(kept)
    notes += row_tables.notes_by_row(skipped, noun="Skipped row")
    blocks: list[Block] = [
        row_tables.results_table(kept, wide) if kept else "",
        row_tables.legend(kept),
    ]
    blocks += [notes, *failure_blocks(run.rows, wide)]
    if dropped := [row for row in run.rows if row.status == "dropped"]:
        blocks.append(f"A search dropped {counted(len(dropped), 'other setting')}.")
        blocks.append(row_tables.left_out_table(dropped) if wide else "")
    return blocks
