"""What a plugin registers, and what it is handed when it is used."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from detbench.core.arrays import Pixels
    from detbench.core.dataset import Dataset
    from detbench.models.detector import Detector, StagedDetector


class WeightSource(Protocol):
    """Weights that live elsewhere. `detbench.Download` is one."""

    @property
    def address(self) -> str: ...

    def cached(self) -> Path | None:
        """The local copy, if there is one. Contacts no host."""

    def fetch(self) -> Path:
        """The local copy, downloaded if need be. Raises `Unavailable`."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """How to load a detector."""

    weights: Path | None = None
    """Already on disk. `None` asks for random weights if the spec has published ones."""
    published: bool = False
    """Whether `weights` came from the spec's own source."""
    device: str = "cpu"
    threads: int | None = None
    size: int | None = None
    """The longer side of the network's input; `None` for the detector's own."""
    class_names: Sequence[str] = ()
    """The dataset's classes, for detectors that take prompts."""
    max_detections: int | None = None
    """Set for dense scenes: raise any lower cap of your own on the boxes per image to this."""
    options: Mapping[str, str] = field(default_factory=dict)
    """From `--option KEY=VALUE`. A value `env:NAME` arrives as that variable's content."""
    card: str = ""
    """What the spec's `examine` settled."""
    backbone: str | None = None
    """The spec's own, for a model that is built without weights."""


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    """What a file of weights turns out to be. An empty field says nothing."""

    card: str = ""
    """How to run it, as text for `LoadOptions.card`. It is part of the setting."""
    is_inferred: bool = False
    runtime: str = ""
    precision: str = ""
    tile: int | None = None
    licence: str = ""


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """One detector to fine-tune under one budget."""

    start: LoadOptions
    """The starting weights (`None` for scratch), and the classes to learn."""
    backbone: str | None
    """A timm model whose ImageNet weights replace the family's own backbone."""
    train: Dataset
    validate: Callable[[Detector], float]
    """AP on the validation split, by which the checkpoint is chosen."""
    epochs: int | None
    minutes: float | None
    batch: int
    seed: int
    folder: Path
    """For the checkpoint, and for whatever a killed job needs to resume."""
    report: Callable[[float, str], None]
    """Takes the share of the budget that is spent, and a line of status."""


@dataclass(frozen=True, kw_only=True)
class _Spec:
    name: str
    requires: tuple[str, ...] = ()
    """Top-level modules that must be importable."""
    extra: str = ""
    """The detbench extra that installs them."""

    def missing(self, more: Sequence[str] = ()) -> str | None:
        """What to install first, if anything."""
        absent = [
            module for module in (*self.requires, *more) if importlib.util.find_spec(module) is None
        ]
        if not absent:
            return None
        how = f"'.[{self.extra}]' in a detbench checkout" if self.extra else " ".join(absent)
        return f"{self.name} needs {', '.join(absent)}: pip install {how}"


@dataclass(frozen=True, kw_only=True)
class DetectorSpec(_Spec):
    """Cheap facts about a detector, and the function that loads it."""

    load: Callable[[LoadOptions], Detector]
    family: str = ""
    licence: str = ""
    published_ap: float | None = None
    """On COCO val2017, in points."""
    published_by: str = ""
    """Where that figure stands."""
    weights_licence: str = ""
    """Of the published weights. Empty if they state none."""
    aliases: tuple[str, ...] = ()
    weights: WeightSource | None = None
    find_weights: Callable[[str], WeightSource | None] | None = None
    """Reads a `=WEIGHTS` that is no local path, such as a Hub id."""
    needs_weights: bool = False
    """Whether it cannot load unless the user gives `=WEIGHTS`."""
    opens: Callable[[Path], bool] | None = None
    """Whether a file or folder is for this detector, so that `--detector PATH` needs no name."""
    identify: Callable[[Path], str] | None = None
    """Names the detector that some weights really are, or raises `DetbenchError`. It is quick."""
    examine: Callable[[Path, str, Callable[[], Dataset | None]], ModelFile] | None = None
    """Takes weights, their card if it is settled, and a function that gives labelled images."""
    weight_files: Callable[[Path], Iterable[Path]] | None = None
    """Given a file of weights, the other files that loading it reads."""
    named_by_weights: bool = False
    """Whether it opens models of any kind, so that tables should name a row by its file."""
    options: tuple[str, ...] | None = None
    """The keys that it takes from `--option`. `None` takes any."""
    alternatives: tuple[Mapping[str, str], ...] = ()
    """Options that change its boxes or its speed, each of which a search also tries."""
    default: bool = False
    """Whether a run that names no detector includes it."""
    runtime: str = ""
    """The runtime of a staged detector when none is asked for. Empty for the usual one."""
    train: Callable[[TrainingJob], Path] | None = None
    """Fine-tunes, and returns weights that `load` takes."""
    backbone: str | None = None
    """The timm model that it stands on, if it has no published weights."""
    on_backbone: Callable[[str], str] | None = None
    """Its name on another timm model: a detector's, or `STEM@BACKBONE`."""

    def takes(self, option: str) -> bool:
        return self.options is None or option in self.options


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """How to run a detector's networks."""

    device: str
    precision: str
    threads: int
    batch: int
    cache: Path
    """A folder for exports, unique to the detector's code, weights, options and batch."""
    calibration: Callable[[], Iterable[Pixels]] | None = None
    """Images for int8, none of which is scored."""
    calibration_key: str = ""
    """Differs when the networks' inputs do, with other images or another size."""


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """Replacement networks, and what the runtime says it is really using."""

    networks: Mapping[str, Callable[..., Any]]
    provider: str
    """Empty if the networks run just as the plugin made them."""
    threads: int
    exported: bool = False
    """Whether it had to fill the cache; timing then starts over in a fresh process."""
    plans: Callable[[], int] | None = None
    """How often it has planned for a shape. A call that adds one is made again, three times."""
    compiles: bool = False
    """Whether such a plan is compiled into a cache, which a process of its own then fills first."""
    notes: Callable[[], Iterable[str]] = tuple
    """What a row should say of how it has run."""


@dataclass(frozen=True, kw_only=True)
class RuntimeSpec(_Spec):
    """A way to run networks. `prepare` raises `Unsupported` for a pair that cannot work."""

    prepare: Callable[[StagedDetector, RuntimeOptions], Prepared]
    export: Callable[[StagedDetector, RuntimeOptions], StagedDetector | None] | None = None
    """Gives the detector as files that need no framework, for `save`; `None` if it cannot."""
    requires_to_export: tuple[str, ...] = ()
    precisions: Callable[[str], Iterable[str]] | None = None
    """Given a kind of device, those that are worth a search's while on this machine."""
    preferred_on: tuple[str, ...] = ()
    """The kinds of device, `cpu` or `cuda`, on which it is the first to try for an export."""
    devices: Callable[[], Mapping[str, str]] | None = None
    """Its accelerators, such as `{"cuda:0": "NVIDIA L4"}`. `Unsupported` says why one is not."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables to set before the detector's framework is imported, unless the user has."""
    default: bool = False
    """Whether it runs the staged detectors that ask for no other. AP changes are from its fp32."""
    survey: Callable[[], Iterable[tuple[str, str]]] | None = None
    """The pairs of device and precision that `--survey` adds, where the device is present."""
