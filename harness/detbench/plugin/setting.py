"""What to run, as plain frozen data."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from detbench.core.digests import value_digest
from detbench.core.errors import DetbenchError
from detbench.suppression.recipe import DEPLOY_FLOOR, Recipe

PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int8-bf16")
PREDICTIONS = "predictions"  # the detector that is only a file
UNTRAINED = "untrained"
NATIVE, DEPLOY = "native", "deploy"


class Setting(msgspec.Struct, frozen=True, kw_only=True):
    """One detector and one way to run it. Each row of a run has one.

    Example:
        >>> setting = detbench.open_run("results/latest").rows[0].setting
        >>> setting.detector, setting.runtime, setting.size
        ('detr-r50', 'openvino', 640)
    """

    detector: str
    weights: str = ""
    """A path, a name such as a Hub id, or `untrained`. Empty for the detector's published ones."""
    weights_path: str = ""
    """Where those weights are on disk."""
    options: dict[str, str] = {}
    """For the plugin. A value `env:NAME` stands for that variable, which is never stored."""
    card: str = ""
    """For another tool's export: how it is fed and read, as TOML."""
    device: str = "cpu"
    runtime: str = ""
    precision: str = "fp32"
    """In a request, empty for the file's own."""
    threads: int | None = None
    batch: int = 1
    size: int | None = None
    """The longer side of the network's input, in pixels. `None` for the detector's own."""
    tile: int | None = None
    """The side of the tiles that it also runs on, in the image's pixels. 0 asks for none."""
    corruption: str = ""
    """`KIND:LEVEL`, if the images are spoilt first. Such a row is never picked."""
    nms: str = NATIVE
    """`native`, `deploy`, `METHOD`, `METHOD:IOU`, or the file that `recipe` was read from."""
    recipe: Recipe | None = None
    """The values that the file had when this setting was made."""
    calibration: tuple[str, ...] = ()
    """The images that int8 is calibrated on."""
    plugins: tuple[str, ...] = ()
    """The plugin files to load."""

    def __hash__(self) -> int:
        return hash(value_digest(self))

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
        """Equal for settings that can share one pass of the network, as tiled ones cannot."""
        return self if self.tile else replace(self, nms=NATIVE, recipe=None)

    def recipe_for(self, native: Recipe) -> Recipe:
        """This setting's recipe, given the detector's own."""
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


class Task(msgspec.Struct, frozen=True):
    """What a detector is told about the dataset. All the rows of a run share it."""

    class_names: tuple[str, ...] = ()
    class_map: dict[str, list[str]] = {}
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
    return str(value).lower() if isinstance(value, bool) else str(value)
