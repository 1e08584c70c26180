"""Rebuild the commands that would repeat a run in a new folder."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from detbench.runs.row import Row
from detbench.runs.store.manifest import Manifest


def commands_to_repeat(rows: Sequence[Row]) -> str:
    """Return shell lines that repeat the run of these rows, and then each row's NMS sweep."""
    folder = rows[0].run_folder
    if folder.is_symlink() or not folder.name:  # Such as `results/latest`, or `.`.
        folder = folder.resolve()
    out = f"{folder}-again"
    commands = measuring_commands(rows[0].manifest, out)
    for row in rows:
        if sweep := row.stored.sweep():
            flags = ["--goal", sweep.goal] if sweep.flags is None else sweep.flags
            if flags or not row.plan.is_searched:  # A search does the default sweep itself.
                commands.append(["detbench", "sweep", f"{out}:{row.number}", *flags])
    return "\n".join(map(shlex.join, commands))


def measuring_commands(manifest: Manifest, out: str) -> list[list[str]]:
    """Return the arguments of each command that built a run, redirected to the folder `out`.

    The first ends with `--out` and its value, and the others with `--add-to` and its value.
    """
    first, *later = (
        split_off_flag(shlex.split(invocation.command), "--out")[0]
        for invocation in manifest.invocations
    )
    commands = [[*first, "--out", out]]
    for arguments in later:
        others, target = split_off_flag(arguments, "--add-to")
        _, colon, selection = Path(target).name.partition(":")  # As in `RUN:3`.
        commands.append([*others, "--add-to", out + colon + selection])
    return commands


def split_off_flag(arguments: list[str], flag: str) -> tuple[list[str], str]:
    """Remove `FLAG VALUE` or `FLAG=VALUE`. Return the other arguments, and the value or ""."""
    for index, argument in enumerate(arguments):
        name, equals, value = argument.partition("=")
        if name == flag:
            if equals:
                return arguments[:index] + arguments[index + 1 :], value
            return arguments[:index] + arguments[index + 2 :], arguments[index + 1]
    return arguments, ""
