"""catalogue.toml, with each detector's entry filled in from its family and its library."""

import tomllib
from functools import cache
from pathlib import Path

import msgspec


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    name: str
    family: str
    library: str
    requires: tuple[str, ...]
    extra: str = ""
    adapter: str
    """The module under `detectors` whose `load` takes `key`."""
    trainer: str = ""
    """The module whose `train` does."""
    model: str = ""
    """torchvision's builder, transformers' model type, or our own architecture."""
    stem: str = ""
    """If it can be trained on another backbone: its name without one."""
    backbone: str | None = None
    """For one without published weights: the timm model that training starts from."""
    layout: str = ""
    """For transformers: its table in untrained.toml."""
    licence: str
    weights_licence: str = ""
    host: str = ""
    weights: str = ""
    ap: float | None = None
    source: str = ""
    options: tuple[str, ...] = ()
    alternatives: tuple[dict[str, str], ...] = ()
    default: bool = False
    is_generic: bool = False

    @property
    def key(self) -> str:
        return self.name if self.library == "transformers" else self.model or self.name


@cache
def catalogue() -> dict[str, Entry]:
    written = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    entries = {}
    for family, shared in written["families"].items():
        for name, own in shared.pop("detectors").items():
            fields = written["libraries"][shared["library"]] | shared | own
            entries[name] = msgspec.convert({"name": name, "family": family, **fields}, Entry)
    return entries


def name_on(entry: Entry, backbone: str) -> str:
    """The name of a detector that stands on this timm model."""
    plain = backbone.partition(".")[0]
    for other in catalogue().values():
        is_on_it = (other.backbone or "").partition(".")[0] == plain
        if other.stem == entry.stem and (
            is_on_it or (plain, other.name) == ("resnet50", f"{entry.stem}-r50")
        ):
            return other.name
    return f"{entry.stem}@{plain}"
