"""What to run: the same settings from flags or from a TOML file."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from detbench.core.errors import DetbenchError
from detbench.core.files import read_record
from detbench.datasets.loading import BUILT_IN

Count = Annotated[int, msgspec.Meta(ge=1)]
Side = Annotated[int, msgspec.Meta(ge=32, le=8192)]
_LISTS = "detector device runtime precision threads batch size nms classes plugin".split()


class RunConfig(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Each field is named as its flag is. An empty axis has its one default value."""

    detector: list[str] = []
    data: str | None = None
    split: str | None = None
    images: str | None = None
    limit: Count | None = None
    classes: list[str] = []
    map: dict[str, list[str]] = {}
    device: list[str] = []
    runtime: list[str] = []
    precision: list[str] = []
    threads: list[Annotated[int, msgspec.Meta(ge=1, le=1024)]] = []
    batch: list[Annotated[int, msgspec.Meta(ge=1, le=1024)]] = []
    size: list[Side] = []
    nms: list[str] = []
    repeats: Annotated[int, msgspec.Meta(ge=1, le=100)] = 1
    calibration: str | None = None
    plugin: list[str] = []
    survey: bool = False
    timing: bool = True
    candidates: bool = True
    photos: bool = True
    cross_check_all: bool = False
    timeout: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 600


def make_config(
    file: Path | None, flags: dict[str, Any], base: RunConfig | None = None
) -> RunConfig:
    """A file's settings, overridden by flags. Paths are relative to where they were written."""
    settings = msgspec.to_builtins(base or RunConfig())
    if file:
        if file.suffix != ".toml":
            raise DetbenchError(
                f"{file}: a run's config is a .toml file. For a dataset, use --data."
            )
        written = read_record(file, dict[str, Any])
        for name in set(_LISTS) & set(written):
            written[name] = written[name] if isinstance(written[name], list) else [written[name]]
        settings |= _resolved(written, file.absolute().parent, f"{file}: ")
    return msgspec.convert(settings | _resolved(flags, Path.cwd(), "--"), RunConfig)


def _resolved(written: dict[str, Any], folder: Path, source: str) -> dict[str, Any]:
    try:
        config = msgspec.convert(written, RunConfig)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$.")
        setting = place.rstrip("`").partition("[")[0]
        raise DetbenchError(f"{source}{setting}{': ' * bool(setting)}{cause}") from None

    def path(name: str) -> str:
        return str((folder / Path(name).expanduser()).resolve())

    def weights(entry: str) -> str:
        name, _, own = (part.strip() for part in entry.partition("="))
        if own and own != "untrained" and (folder / Path(own).expanduser()).exists():
            own = str(folder / Path(own).expanduser())  # a link keeps its name and its neighbours
        return f"{name}={own}" if own else name

    config.data = config.data if config.data in (None, *BUILT_IN) else path(config.data or "")
    config.images = config.images and path(config.images)
    config.calibration = config.calibration and path(config.calibration)
    config.plugin = [path(each) for each in config.plugin]
    config.nms = [path(each) if each.endswith(".toml") else each for each in config.nms]
    config.detector = [weights(each) for each in config.detector]
    for name in ("device", "runtime", "precision"):
        setattr(config, name, [each.lower() for each in getattr(config, name)])
    return {name: getattr(config, name) for name in written}
