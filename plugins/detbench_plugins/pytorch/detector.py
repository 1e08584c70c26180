"""The base of every PyTorch adapter."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

import detbench
from detbench.models.card import Graph, ModelCard, Resize, Triple
from detbench_plugins.portable import pixels
from detbench_plugins.portable.detector import CardDetector, Feed
from detbench_plugins.pytorch.batch_norm import fold_batch_norms


class Network(nn.Module):
    """A function of a model and tensors, as a module that a runtime can export."""

    def __init__(self, model: nn.Module, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.model, self.function, self.training = model, function, False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(self.model, *inputs))


class Normalise(nn.Module):
    """From a canvas of 0 to 255 to (images, 3, height, width). `mean` and `std` are of 0 to 1."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Triple = (0, 0, 0), std: Triple = (1, 1, 1)) -> None:
        super().__init__()
        self.has_mean, self.training = any(mean), False
        self.register_buffer("mean", 255 * torch.tensor(mean, dtype=torch.float32)[:, None, None])
        self.register_buffer("std", 255 * torch.tensor(std, dtype=torch.float32)[:, None, None])

    def forward(self, canvas: Tensor) -> Tensor:
        planes = canvas.float().permute(0, 3, 1, 2)  # TensorRT can only cast bytes
        return (planes - self.mean if self.has_mean else planes) / self.std


class TorchDetector(CardDetector):
    """A card whose graphs are still modules. A subclass readies its model, then calls `use`."""

    any_rows: Sequence[str] = ()
    """The tensors whose number of rows depends on what an image shows."""

    def __init__(self, model: nn.Module, options: detbench.LoadOptions) -> None:
        self.device = require_device(options.device)
        if options.threads:
            torch.set_num_threads(options.threads)
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        fold_batch_norms(model.eval().requires_grad_(False))
        self.model: Any = model.to(self.device)

    def use(
        self, card: ModelCard, normalise: Normalise, **functions: Callable[..., Sequence[Tensor]]
    ) -> None:
        """Give each graph's function, which takes the model and then that graph's tensors."""
        CardDetector.__init__(self, replace(card, parameters=self.parameters), {})
        self.normalise = normalise.to(self.device)
        self.modules = {name: Network(self.model, work) for name, work in functions.items()}
        exact = {graph.name for graph in card.graphs if graph.exact}
        self.networks = {name: module for name, module in self.modules.items() if name not in exact}

    def feed(self, images: Sequence[detbench.Pixels]) -> tuple[Feed, list[detbench.Transform]]:
        feed, transforms = super().feed(images)
        tensors = {name: on_device(array, self.device) for name, array in feed.tensors.items()}
        tensors["image"] = self.normalise(tensors["image"])
        return Feed(tensors, feed.canvas), transforms

    def run_graph(self, graph: Graph, inputs: Sequence[Any]) -> Sequence[Any]:
        outputs: Sequence[Any] = (self.modules if graph.exact else self.networks)[graph.name](
            *inputs
        )
        return outputs

    def save(self, folder: Path) -> None:
        raise detbench.Unsupported(self.cannot_export or "It runs on torch")

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def count_flops(self, image: detbench.Pixels) -> int:
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils.flop_counter import FlopCounterMode

        in_use, self.networks = self.networks, dict(self.modules)
        try:
            batch = self.preprocess([image])
            # The counter cannot see inside the CPU's fused attention.
            with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
                self.forward(batch)
            return int(counter.get_total_flops())
        finally:
            self.networks = in_use


def require_device(name: str) -> torch.device:
    """The device, or an error; never the CPU in its place."""
    try:
        found = ["cpu", *(cuda_devices() if name != "cpu" else ())]
    except detbench.Unsupported as error:
        raise detbench.DetbenchError(f"No device {name!r}: {error}") from None
    if ("cuda:0" if name == "cuda" else name) not in found:
        raise detbench.DetbenchError(f"No device {name!r}. Found: {', '.join(found)}.")
    return torch.device(name)


def cuda_devices() -> dict[str, str]:
    """The name of each GPU that torch can use. Raises `Unsupported` with why there is none."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        cause = str(error).partition(". ")[0].rstrip(".")
        raise detbench.Unsupported(
            f"torch {torch.__version__}, built {built}, cannot use a GPU: {cause}."
        ) from None
    return {f"cuda:{n}": torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())}


def on_device(array: Any, device: torch.device) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)


def as_planes(image: detbench.Pixels, device: torch.device) -> Tensor:
    """A (3, height, width) uint8 view, on the device before it grows to floats."""
    return on_device(image, device).permute(2, 0, 1)


def letterboxed(
    rule: Resize, images: Sequence[detbench.Pixels], device: torch.device
) -> detbench.Batch:
    """Images as a network learns from them, from 0 to 1."""
    placed = pixels.place(rule, images, clip=True)
    canvas = on_device(pixels.draw(rule, images, placed), device)
    return detbench.Batch((canvas.permute(0, 3, 1, 2) / 255,), placed.transforms)


def round_up(length: float, step: int) -> int:
    return int(-(-length // step) * step)


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """The same random weights every time, leaving the caller's random state alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def best_pairs(
    logits: Tensor, activate: Callable[[Tensor, Tensor | None], Tensor], most: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, labels and scores of each image's best pairs in (images, rows, classes).

    `activate(values, rows)` turns logits into scores, and must keep the order within a row. The
    best pairs lie in the rows with the best maxima, so only those rows are ever activated.
    """
    peaks, classes = activate(logits.amax(2, keepdim=True), None)[..., 0], logits.shape[2]
    rows = peaks.topk(torch.sym_min(most, peaks.shape[1])).indices
    chances = activate(rows_of(logits, rows), rows).flatten(1)
    scores, pairs = chances.topk(torch.sym_min(most, chances.shape[1]))
    places = pairs // classes
    return rows.gather(1, places), pairs - places * classes, scores


def rows_of(table: Tensor, rows: Tensor | None) -> Tensor:
    """From (images, rows, values), each image's chosen rows; all for `None`."""
    if rows is None:
        return table
    return table.gather(1, rows[..., None].expand(-1, -1, table.shape[2]))
