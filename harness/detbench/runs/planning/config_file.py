"""Read a run's settings from flags and from a TOML file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from detbench.core.errors import DetbenchError
from detbench.core.files import read_record
from detbench.data.loading import BUILT_IN
from detbench.models.setting import UNTRAINED, parse_options
from detbench.runs.store.config import LISTS, RunConfig


def read_settings(file: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated fields of `RunConfig` that the user gave. Flags override the file.

    Relative paths become absolute: a file's from its own folder, and flags' from the working
    folder.
    """
    given: dict[str, Any] = {}
    if file:
        if file.suffix != ".toml":
            raise DetbenchError(
                f"{file}: a run's config is a .toml file. For a dataset, use --data."
            )
        given = _validated(read_record(file, dict[str, Any]), file.absolute().parent, f"{file}: ")
    from_flags = _validated(dict(flags), Path.cwd(), "--")
    if "option" in given and "option" in from_flags:
        from_flags["option"] = given["option"] | from_flags["option"]
    return given | from_flags


def _validated(values: dict[str, Any], folder: Path, error_prefix: str) -> dict[str, Any]:
    """Check values against `RunConfig` and normalise them. Paths are relative to `folder`."""
    for name in values.keys() & LISTS:
        values[name] = values[name] if isinstance(values[name], list) else [values[name]]
    if isinstance(values.get("option"), dict | list | str):
        values["option"] = parse_options(values["option"])
    try:
        config = msgspec.convert(values, RunConfig)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$.")
        field = place.rstrip("`").partition("[")[0]
        raise DetbenchError(
            f"{error_prefix}{field}: {cause}" if field else f"{error_prefix}{cause}"
        ) from None

    def absolute(path: str) -> str:
        return str((folder / Path(path).expanduser()).resolve())

    if config.data and config.data not in BUILT_IN:
        config.data = absolute(config.data)
    config.images = config.images and absolute(config.images)
    config.metadata = config.metadata and absolute(config.metadata)
    config.calibration = config.calibration and absolute(config.calibration)
    config.plugin = [absolute(file) for file in config.plugin]
    config.detector = [_with_absolute_weights(entry, folder) for entry in config.detector]
    nms = [absolute(value) if value.endswith(".toml") else value for value in config.axis("nms")]
    names = ("device", "runtime", "precision")
    lower_case = {name: [value.lower() for value in config.axis(name)] for name in names}
    config = msgspec.structs.replace(config, nms=nms, **lower_case)
    return {name: getattr(config, name) for name in values}


def _with_absolute_weights(entry: str, folder: Path) -> str:
    """Make the path in a `--detector` entry (NAME, NAME=WEIGHTS or PATH) absolute, if it exists."""
    as_path = os.path.join(folder, os.path.expanduser(entry))
    is_name = re.fullmatch(r"[\w-]+", entry)  # a detector's name wins over a folder of that name
    if os.path.exists(as_path) and not is_name:
        return as_path
    name, _, weights = (part.strip() for part in entry.partition("="))
    # Links are not resolved, so that a link keeps its own name and the files beside it.
    local = folder / os.path.expanduser(weights)
    if weights and weights != UNTRAINED and os.path.exists(local):
        weights = str(local)
    return f"{name}={weights}" if weights else name
