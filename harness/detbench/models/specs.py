"""The specs that a plugin registers, and the options that detbench passes to their functions.

A spec holds cheap facts about a detector or runtime, so that listing them imports no framework. A
setting is one choice of detector, size, runtime and so on, and a row is its line in the results.
"""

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
    """Weights that may have to be downloaded. `detbench.Download` implements this protocol."""

    @property
    def address(self) -> str: ...

    def cached(self) -> Path | None:
        """Return the local copy, if there is one, without contacting any host."""

    def fetch(self) -> Path:
        """Return the local copy, downloading it if need be. Raise `Unavailable` on failure."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The argument of a detector's `load` function."""

    weights: Path | None = None
    """A local file or folder. `None` asks a model that has weights to use random ones."""
    published: bool = False
    """Whether `weights` came from the spec's own source."""
    device: str = "cpu"
    threads: int | None = None
    size: int | None = None
    """The longer side of the network's input in pixels, or `None` for the detector's default."""
    class_names: Sequence[str] = ()
    """The dataset's classes, for detectors that take prompts."""
    max_detections: int | None = None
    """Set for dense scenes: raise any lower cap of your own on the boxes per image to this."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The pairs from `--option KEY=VALUE`. A value `env:NAME` arrives as the variable's content."""
    card: str = ""
    """The description of the weights, as text, that the spec's `examine` returned."""
    backbone: str | None = None
    """The spec's `backbone`, for building a model without weights."""


@dataclass(frozen=True, kw_only=True)
class ModelFile:
    """What a spec's `examine` found out about a file of weights. An empty field means unknown."""

    card: str = ""
    """How to run the file, as text for `LoadOptions.card`. It is part of the setting."""
    is_inferred: bool = False
    """Whether `card` was worked out by trying the model on images, and is thus a guess."""
    runtime: str = ""
    precision: str = ""
    tile: int | None = None
    """The tile size in pixels. Like `runtime` and `precision`, it is the file's own default."""
    licence: str = ""


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """The argument of a detector's `train` function: what to learn, and within what budget."""

    start: LoadOptions
    """The starting weights (`None` for scratch), the classes to learn, the size and the device."""
    backbone: str | None
    """A timm model whose ImageNet weights replace the family's own backbone."""
    train: Dataset
    """The training split. Its labels are positions in `start.class_names`."""
    validate: Callable[[Detector], float]
    """Returns a detector's AP on the validation split, from 0 to 1, to choose a checkpoint by."""
    epochs: int | None
    minutes: float | None
    """Training ends when `epochs` or `minutes` runs out. `None` sets no limit."""
    batch: int
    """The number of images per step."""
    seed: int
    folder: Path
    """Where to write the checkpoint, and whatever a stopped job needs in order to resume."""
    report: Callable[[float, str], None]
    """Shows progress. It takes the share of the budget spent, from 0 to 1, and a status line."""


@dataclass(frozen=True, kw_only=True)
class _Spec:
    """The name and the requirements, which detector specs and runtime specs both have."""

    name: str
    requires: tuple[str, ...] = ()
    """Top-level modules that must be importable."""
    extra: str = ""
    """The detbench extra that installs them."""

    def missing(self, more: Sequence[str] = ()) -> str | None:
        """Return an install hint if a module of `requires` or `more` is absent, or else `None`."""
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
    """The kind of architecture, as `detbench list` shows it."""
    licence: str = ""
    published_ap: float | None = None
    """The AP that its authors report on COCO val2017, from 0 to 100."""
    published_by: str = ""
    """The source of `published_ap`."""
    weights_licence: str = ""
    """The licence of the published weights. It is empty if they state none."""
    aliases: tuple[str, ...] = ()
    weights: WeightSource | None = None
    """The published weights, which are used unless the user gives `NAME=WEIGHTS`."""
    find_weights: Callable[[str], WeightSource | None] | None = None
    """Resolves a `=WEIGHTS` that is not a local path, such as a Hugging Face Hub id."""
    needs_weights: bool = False
    """Whether it cannot load unless the user gives `=WEIGHTS`."""
    opens: Callable[[Path], bool] | None = None
    """Tests whether a path is for this detector, so that `--detector PATH` needs no name."""
    identify: Callable[[Path], str] | None = None
    """Quickly returns the name of the detector that weights are for, or raises `DetbenchError`."""
    examine: Callable[[Path, str, Callable[[], Dataset | None]], ModelFile] | None = None
    """Works out how to run a file of weights.

    It takes the path, the text of its card if that is known already, and a function that returns
    labelled images to try the model on.
    """
    weight_files: Callable[[Path], Iterable[Path]] | None = None
    """Takes a file of weights, and returns the other files that loading it reads."""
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
    """The timm model that is its default backbone, if it has no published weights."""
    on_backbone: Callable[[str], str] | None = None
    """Returns its name with another timm backbone: a listed detector's, or `STEM@BACKBONE`."""

    def takes(self, option: str) -> bool:
        """Return whether the detector accepts this key of `--option`."""
        return self.options is None or option in self.options


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """How a runtime should run a detector's networks."""

    device: str
    precision: str
    threads: int
    batch: int
    cache: Path
    """A folder for exports, unique to the detector's code, weights, options and batch."""
    calibration: Callable[[], Iterable[Pixels]] | None = None
    """Returns the images for calibrating int8. None of them is among those that are scored."""
    calibration_key: str = ""
    """A cache key for the calibration, which changes with the images and the input size."""


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """What a runtime's `prepare` returns: replacement networks, and how they really run."""

    networks: Mapping[str, Callable[..., Any]]
    provider: str
    """What executes the networks. It is empty if they run just as the plugin made them."""
    threads: int
    exported: bool = False
    """Whether the runtime had to write to the cache. Timing then restarts in a fresh process."""
    plans: Callable[[], int] | None = None
    """Returns how many times the runtime has compiled for a new input shape.

    A call that raises the count is slow, so it is repeated, up to three times.
    """
    compiles: bool = False
    """Whether those compilations are cached on disk. A separate process then does them first."""
    notes: Callable[[], Iterable[str]] = tuple
    """Returns remarks for the row on how the networks have run, such as a fallback."""


@dataclass(frozen=True, kw_only=True)
class RuntimeSpec(_Spec):
    """A way to run networks. `prepare` raises `Unsupported` for a pair that cannot work."""

    prepare: Callable[[StagedDetector, RuntimeOptions], Prepared]
    export: Callable[[StagedDetector, RuntimeOptions], StagedDetector | None] | None = None
    """Returns the detector as files that need no framework, for `save`, or `None` if it cannot."""
    requires_to_export: tuple[str, ...] = ()
    """Further modules, which exporting needs but running a bundle does not."""
    precisions: Callable[[str], Iterable[str]] | None = None
    """Takes `cpu` or `cuda`, and returns the precisions that a search should try here."""
    preferred_on: tuple[str, ...] = ()
    """The kinds of device, `cpu` or `cuda`, on which it is the first to try for an export."""
    devices: Callable[[], Mapping[str, str]] | None = None
    """Returns its accelerators, as `{"cuda:0": "NVIDIA L4"}`, or raises `Unsupported` with why."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables to set before the detector's framework is imported, unless the user has."""
    default: bool = False
    """Whether it is used when no runtime is named. AP changes are measured against its fp32."""
    survey: Callable[[], Iterable[tuple[str, str]]] | None = None
    """Returns the (device, precision) pairs that `--survey` adds, if the device is present."""
