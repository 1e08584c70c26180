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
    """The fields of `RunConfig` that were given, checked. Flags override the file.

    Paths become absolute, from where they were written.
    """
    given: dict[str, Any] = {}
    if file:
        if file.suffix != ".toml":
            raise DetbenchError(
                f"{file}: a run's config is a .toml file. For a dataset, use --data."
            )
        given = _checked(read_record(file, dict[str, Any]), file.absolute().parent, f"{file}: ")
    from_flags = _checked(dict(flags), Path.cwd(), "--")
    if "option" in given and "option" in from_flags:
        from_flags["option"] = given["option"] | from_flags["option"]
    return given | from_flags


def _checked(written: dict[str, Any], folder: Path, source: str) -> dict[str, Any]:
    for name in written.keys() & LISTS:
        written[name] = written[name] if isinstance(written[name], list) else [written[name]]
    if isinstance(written.get("option"), dict | list | str):
        written["option"] = parse_options(written["option"])
    try:
        config = msgspec.convert(written, RunConfig)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$.")
        field = place.rstrip("`").partition("[")[0]
        raise DetbenchError(f"{source}{field}: {cause}" if field else f"{source}{cause}") from None

    def path(name: str) -> str:
        return str((folder / Path(name).expanduser()).resolve())

    def detector(entry: str) -> str:
        bare = os.path.join(folder, os.path.expanduser(entry))
        is_name = re.fullmatch(r"[\w-]+", entry)  # which wins over a folder of that name
        if os.path.exists(bare) and not is_name:
            return bare
        name, _, weights = (part.strip() for part in entry.partition("="))
        # Not resolved: a link keeps its name and its neighbours.
        local = folder / os.path.expanduser(weights)
        if weights and weights != UNTRAINED and os.path.exists(local):
            weights = str(local)
        return f"{name}={weights}" if weights else name

    if config.data and config.data not in BUILT_IN:
        config.data = path(config.data)
    config.images = config.images and path(config.images)
    config.metadata = config.metadata and path(config.metadata)
    config.calibration = config.calibration and path(config.calibration)
    config.plugin = [path(file) for file in config.plugin]
    config.detector = [detector(entry) for entry in config.detector]
    nms = [path(value) if value.endswith(".toml") else value for value in config.axis("nms")]
    names = ("device", "runtime", "precision")
    lower_case = {name: [value.lower() for value in config.axis(name)] for name in names}
    config = msgspec.structs.replace(config, nms=nms, **lower_case)
    return {name: getattr(config, name) for name in written}
