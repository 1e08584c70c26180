"""A `Setting` says what to run. Its fields declare the axes along which a run's rows can vary.

A row is one setting with its measurements. A recipe is an NMS method with its parameters. A request
is a setting whose blanks have not been filled in yet.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, get_args, get_type_hints

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from detbench.core.errors import DetbenchError, suggestion
from detbench.core.files import value_digest
from detbench.suppression.recipe import DEPLOY_FLOOR, Recipe

PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int8-bf16")
PREDICTIONS = "predictions"  # as a detector: a file of predictions, with no model to run
UNTRAINED = "untrained"  # as weights: random ones
NATIVE = "native"  # as NMS: the detector's own recipe
DEPLOY = "deploy"  # as NMS: the same, with a score floor of at least `DEPLOY_FLOOR`

# The limits below are set by judgement, to refuse implausible values. They are not measured.
Count = Annotated[int, Meta(ge=1, le=1024)]
InputSide = Annotated[int, Meta(ge=32, le=8192)]
TileSide = Annotated[int, Meta(ge=0)]


@dataclasses.dataclass(frozen=True)
class Axis:
    """Marks a field of `Setting` as an axis, which takes a list of values and makes a row for each.

    This is the only place where an axis is declared. Its flag, keyword, TOML key and column, and
    its part in row names, fingerprints, cache keys, searches and pairing all follow from it.
    """

    help: str
    values: Any = str
    """The type of one value, with any limits on it."""
    shown: str = "{}"
    """How a value is written in a row's name."""
    changes_model: bool = False
    """Whether other values count as another model, and not as another way to run the same one.

    This is so for the size and the tiling, which are meant to change the boxes of the same weights.
    """
    changes_graph: bool = False
    """Whether each value needs an export of its own."""
    must_match: bool = True
    """Whether `compare` pairs only rows that have the same value."""
    flag: str = ""
    """By default the field's name, which like `default` is filled in from the field."""
    name: str = ""
    default: Any = None

    @property
    def kind(self) -> type:
        """The type of one value, without its limits."""
        kind: type = next(iter(get_args(self.values)), self.values)
        return kind


class Setting(msgspec.Struct, frozen=True, kw_only=True):
    """One detector and one way to run it. Each row of a run has one.

    Example:
        >>> setting = detbench.open_run("results/latest").rows[0].setting
        >>> setting.detector, setting.runtime, setting.size
    """

    detector: str
    weights: str = ""
    """A path, a name such as a Hub id, or `untrained`. Empty for the detector's published ones."""
    weights_path: str = ""
    """Where those weights are on disk."""
    options: dict[str, str] = {}
    """The plugin's options. `env:NAME` stands for that variable, whose value is never stored."""
    card: str = ""
    """For a model that another tool exported: how to feed it and read its outputs, as TOML."""
    device: Annotated[str, Axis("cpu, cuda or cuda:N.")] = "cpu"
    runtime: Annotated[str, Axis("See `detbench list`.", changes_graph=True)] = ""
    """In a request, an empty string stands for the model file's runtime, or else the detector's."""
    precision: Annotated[
        str,
        Axis("fp32, fp16, bf16, int8 or int8-bf16. Default: the file's own.", changes_graph=True),
    ] = "fp32"
    """In a request, an empty string stands for the model file's own precision, or else fp32.

    `int8-bf16` is int8 in which whatever is not quantised runs in bf16 instead of fp32.
    """
    threads: Annotated[
        int | None, Axis("Default: one per physical core.", Count, "{} threads", must_match=False)
    ] = None
    batch: Annotated[int, Axis("Images per call.", Count, "batch {}", changes_graph=True)] = 1
    size: Annotated[
        int | None,
        Axis(
            "The longer side of the network's input, in pixels. Default: the detector's own.",
            InputSide,
            "{} px",
            changes_model=True,
            changes_graph=True,
        ),
    ] = None
    tile: Annotated[
        int | None,
        Axis(
            "Also run on overlapping tiles of this many pixels a side; 0 for none.",
            TileSide,
            "tile {}",
            changes_model=True,
        ),
    ] = None
    corruption: Annotated[
        str,
        Axis(
            "Bad conditions to score each row under too: all, KIND or KIND:LEVEL. The kinds are "
            "low-light, low-contrast, defocus, motion-blur, noise and jpeg.",
            flag="corrupt",
        ),
    ] = ""
    """`KIND:LEVEL`, if the images are corrupted first. Such a row is never picked."""
    nms: Annotated[
        str, Axis("native, deploy, METHOD, METHOD:IOU or a recipe's .toml file.", must_match=False)
    ] = NATIVE
    recipe: Recipe | None = None
    """The values that the recipe file named by `nms` had when this setting was made."""
    calibration: tuple[str, ...] = ()
    """The images that int8 is calibrated on."""
    plugins: tuple[str, ...] = ()
    """The plugin files to load."""

    def __hash__(self) -> int:
        return hash(value_digest(self))

    def values_on(self, axes: Iterable[Axis]) -> dict[str, Any]:
        """Return this setting's value on each of these axes, by name."""
        return {axis.name: getattr(self, axis.name) for axis in axes}

    @property
    def is_file(self) -> bool:
        """Whether this is a file of predictions, with nothing to run."""
        return self.detector == PREDICTIONS

    @property
    def is_untrained(self) -> bool:
        return self.weights == UNTRAINED

    @property
    def is_int8(self) -> bool:
        return self.precision.startswith("int8")

    @property
    def without_nms(self) -> "Setting":
        """This setting with the default NMS, to find settings that can share one network pass.

        A tiled setting is left as it is, because its NMS runs inside each tile, before the tiles
        are merged, so there is no single set of candidates to share.
        """
        return self if self.tile else replace(self, nms=NATIVE, recipe=None)

    def recipe_for(self, native: Recipe) -> Recipe:
        """Return this setting's NMS recipe, given the detector's own `native` recipe."""
        if self.recipe is not None:
            return self.recipe
        if self.nms == NATIVE:
            return native
        if self.nms == DEPLOY:
            return replace(native, score_floor=max(native.score_floor, DEPLOY_FLOOR))
        method, _, iou = self.nms.partition(":")
        try:
            return replace(native, method=method, iou=float(iou) if iou else native.iou)
        except ValueError:
            raise DetbenchError(f"--nms {self.nms}: write METHOD:IOU, such as greedy:0.6") from None


def _declared_axes() -> list[Axis]:
    """Collect the `Axis` marks on `Setting`, and fill in each one's name, flag and default."""
    hints = get_type_hints(Setting, include_extras=True)
    return [
        dataclasses.replace(
            mark, name=field.name, flag=mark.flag or field.name, default=field.default
        )
        for field in msgspec.structs.fields(Setting)
        for mark in get_args(hints[field.name])
        if isinstance(mark, Axis)
    ]


AXES = _declared_axes()
MODEL_AXES = [axis for axis in AXES if axis.changes_model]
GRAPH_AXES = [axis for axis in AXES if axis.changes_graph]
# The axes that are fixed by loading a detector. The other two act on its input and on its output.
# Tiling is among them because `Loader` wraps the detector in a `TiledDetector`.
LOADING_AXES = [axis for axis in AXES if axis.name not in ("corruption", "nms")]
# The axes that change how one model is run, such as the device or the threads.
EXECUTION_AXES = [axis for axis in LOADING_AXES if not axis.changes_model]


def require_axes(keywords: Iterable[str], axes: Iterable[Axis]) -> None:
    """Refuse a keyword argument that names none of these axes."""
    flags = [axis.flag for axis in axes]
    for keyword in keywords:
        if keyword not in flags:
            raise TypeError(f"Unexpected keyword argument {keyword!r}.{suggestion(keyword, flags)}")


class Task(msgspec.Struct, frozen=True):
    """What a detector is told about the dataset. All the rows of a run share it."""

    class_names: tuple[str, ...] = ()
    class_map: dict[str, list[str]] = {}
    """Maps the name of a merged class to the names of all the classes that count as it."""
    max_detections: int | None = None
    """How many boxes an image may need, if that is more than detectors usually allow."""


def parse_options(written: Mapping[str, Any] | Iterable[str] | str) -> dict[str, list[str]]:
    """Read `KEY=VALUE` texts, or a mapping. A key with several values makes a row for each."""
    if isinstance(written, Mapping):
        return {key: [_as_text(item) for item in _as_list(value)] for key, value in written.items()}
    options: dict[str, list[str]] = {}
    for entry in [written] if isinstance(written, str) else written:
        key, equals, value = str(entry).partition("=")
        if not equals or not key.strip():
            raise DetbenchError(f"--option {entry!r}: write KEY=VALUE, or KEY=env:NAME")
        options.setdefault(key.strip(), []).append(value)
    return options


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_text(value: object) -> str:
    """Return a value as a string, with booleans in lower case as in TOML."""
    return str(value).lower() if isinstance(value, bool) else str(value)
