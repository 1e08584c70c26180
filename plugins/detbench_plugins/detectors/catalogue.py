"""Read catalogue.toml, which lists the built-in detectors."""

import tomllib
from functools import cache
from pathlib import Path

import msgspec


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """One built-in detector. Fields without a comment are copied into its `DetectorSpec`."""

    name: str
    family: str
    library: str
    """The library that implements the network, or `detbench` for our own."""
    requires: tuple[str, ...]
    extra: str = ""
    """The pip extra that installs it, if that is not named after the library."""
    adapter: str
    """The module in this package whose `load(key, options)` loads it."""
    trainer: str = ""
    """The module in this package whose `train(key, job)` trains it, if it can be trained."""
    model: str = ""
    """The name of torchvision's builder, of transformers' model type, or of our architecture."""
    stem: str = ""
    """Its name without a backbone, such as `fcos`, if it can be trained on another backbone."""
    backbone: str | None = None
    """The timm model that training starts from, if it has no published weights."""
    layout: str = ""
    """The name of its table in untrained.toml, if it is a transformers model."""
    licence: str
    weights_licence: str = ""
    host: str = ""
    weights: str = ""
    """Its published weights: the name of a file under the URL `host`, or else a Hub id."""
    ap: float | None = None
    """Its published AP on COCO val2017, according to `source`."""
    source: str = ""
    options: tuple[str, ...] = ()
    alternatives: tuple[dict[str, str], ...] = ()
    default: bool = False
    is_generic: bool = False
    """Whether it stands for any model of its library, and so takes its name from the weights."""

    @property
    def key(self) -> str:
        """Return the name by which the adapter and the trainer know this detector."""
        return self.name if self.library == "transformers" else self.model or self.name


@cache
def catalogue() -> dict[str, Entry]:
    """Return every entry by name. A detector inherits from its family, and that from a library."""
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    entries = {}
    for family, family_fields in tables["families"].items():
        for name, own_fields in family_fields.pop("detectors").items():
            fields = tables["libraries"][family_fields["library"]] | family_fields | own_fields
            entries[name] = msgspec.convert({"name": name, "family": family, **fields}, Entry)
    return entries


def name_with_backbone(entry: Entry, backbone: str) -> str:
    """Return the name of `entry`'s architecture on a timm backbone.

    That is a catalogue name such as `fcos-r18` if there is one, and otherwise `fcos@resnet10t`.
    """
    backbone = _without_tag(backbone)
    for other in catalogue().values():
        has_backbone = _without_tag(other.backbone or "") == backbone
        # The published ResNet-50 models name no timm backbone.
        is_resnet50 = backbone == "resnet50" and other.name == f"{entry.stem}-r50"
        if other.stem == entry.stem and (has_backbone or is_resnet50):
            return other.name
    return f"{entry.stem}@{backbone}"


def _without_tag(timm_name: str) -> str:
    """Drop the tag that names the pretrained weights, as in `resnet18.a1_in1k`."""
    return timm_name.partition(".")[0]
