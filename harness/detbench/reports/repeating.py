"""The commands that make a run again, in a new folder."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from detbench.runs.row import Row
from detbench.runs.store.manifest import Manifest


def commands_to_repeat(rows: Sequence[Row]) -> str:
    """A line for each command that made these rows' run, and for each of their sweeps."""
    folder = rows[0].run_folder
    again = f"{folder.resolve() if folder.is_symlink() or not folder.name else folder}-again"
    lines = measuring_commands(rows[0].manifest, again)
    for row in rows:
        if sweep := row.stored.sweep():
            flags = ["--goal", sweep.goal] if sweep.flags is None else sweep.flags
            if flags or not row.plan.is_searched:  # a search does the plain sweep itself
                lines.append(["detbench", "sweep", f"{again}:{row.number}", *flags])
    return "\n".join(map(shlex.join, lines))


def measuring_commands(manifest: Manifest, out: str) -> list[list[str]]:
    first, *later = (
        without(shlex.split(made.command), "--out")[0] for made in manifest.invocations
    )
    lines = [[*first, "--out", out]]
    for words in later:
        rest, place = without(words, "--add-to")
        lines.append([*rest, "--add-to", out + "".join(Path(place).name.partition(":")[1:])])
    return lines


def without(words: list[str], flag: str) -> tuple[list[str], str]:
    """The other words, and the flag's value."""
    for at, word in enumerate(words):
        name, joined, value = word.partition("=")
        if name == flag:
            after = at + (1 if joined else 2)
            return [*words[:at], *words[after:]], value if joined else words[at + 1]
    return words, ""
