"""The base class of every PyTorch detector, and small tensor helpers.

A detector is described by a `ModelCard`, which lists its graphs. A graph is one function from named
tensors to named tensors. Here each graph is a torch module; a runtime may export it to a file. The
canvas is the resized and padded batch of images, of shape (images, height, width, 3).
"""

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
    """Wraps `function(model, *tensors)` as a module, which a runtime can compile or export."""

    def __init__(self, model: nn.Module, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.model = model
        self.function = function
        self.training = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(self.model, *inputs))


class Normalise(nn.Module):
    """Turns a canvas of 0 to 255 into (images, 3, height, width) of (pixel / 255 - mean) / std."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Triple = (0, 0, 0), std: Triple = (1, 1, 1)) -> None:
        super().__init__()
        self.has_mean = any(mean)
        self.training = False
        self.register_buffer("mean", 255 * torch.tensor(mean, dtype=torch.float32)[:, None, None])
        self.register_buffer("std", 255 * torch.tensor(std, dtype=torch.float32)[:, None, None])

    def forward(self, canvas: Tensor) -> Tensor:
        # The cast comes first, because it is the only operation that TensorRT has for bytes.
        planes = canvas.float().permute(0, 3, 1, 2)
        return (planes - self.mean if self.has_mean else planes) / self.std


class TorchDetector(CardDetector):
    """A detector that a model card describes, and whose graphs are torch modules.

    It is made in two steps. The constructor readies the model for inference, in place: it freezes
    it, folds its batch norms and moves it to the device. `use` then attaches the card.
    """

    variable_row_tensors: Sequence[str] = ()
    """The names of the tensors whose first axis depends on what an image shows, as regions do."""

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
        """Attach the card, the input normalisation, and a function for each graph by its name.

        A function takes the model and then the tensors in its graph's `takes`. It returns a
        sequence of the tensors in `gives`. The tensor named `image` is the normalised canvas.
        """
        CardDetector.__init__(self, replace(card, parameters=self.parameters), {})
        self.normalise = normalise.to(self.device)
        self.modules = {name: Network(self.model, function) for name, function in functions.items()}
        # A runtime may lower the precision of `networks`, so the fp32-only graphs are left out.
        exact = {graph.name for graph in card.graphs if graph.exact}
        self.networks = {name: module for name, module in self.modules.items() if name not in exact}

    def feed(self, images: Sequence[detbench.Pixels]) -> tuple[Feed, list[detbench.Transform]]:
        """Return the graphs' inputs as normalised tensors on the device, and the transforms."""
        feed, transforms = super().feed(images)
        tensors = {name: on_device(array, self.device) for name, array in feed.tensors.items()}
        tensors["image"] = self.normalise(tensors["image"])
        return Feed(tensors, feed.canvas), transforms

    def run_graph(self, graph: Graph, inputs: Sequence[Any]) -> Sequence[Any]:
        networks = self.modules if graph.exact else self.networks
        outputs: Sequence[Any] = networks[graph.name](*inputs)
        return outputs

    def save(self, folder: Path) -> None:
        """Refuse to save: only the detector that a runtime has exported from this one has files."""
        raise detbench.Unsupported(self.cannot_export or "It runs on torch")

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def count_flops(self, image: detbench.Pixels) -> int:
        """Count the operations for one image in the torch modules, whichever runtime is in use."""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils.flop_counter import FlopCounterMode

        runtime_networks = self.networks
        self.networks = dict(self.modules)
        try:
            batch = self.preprocess([image])
            # The counter cannot see inside the CPU's fused attention.
            with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
                self.forward(batch)
            return int(counter.get_total_flops())
        finally:
            self.networks = runtime_networks


def require_device(name: str) -> torch.device:
    """Return the device of this name, or raise an error. It never falls back to the CPU."""
    try:
        available = ["cpu", *(cuda_devices() if name != "cpu" else ())]
    except detbench.Unsupported as error:
        raise detbench.DetbenchError(f"No device {name!r}: {error}") from None
    if ("cuda:0" if name == "cuda" else name) not in available:
        raise detbench.DetbenchError(f"No device {name!r}. Found: {', '.join(available)}.")
    return torch.device(name)


def cuda_devices() -> dict[str, str]:
    """Return the product name of each GPU that torch can use, or raise `Unsupported` with why."""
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
    """Return a NumPy array as a tensor on `device`, copying it if it is strided or read-only."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)


def as_planes(image: detbench.Pixels, device: torch.device) -> Tensor:
    """Return an image as (3, height, width) uint8 on `device`. Bytes move faster than floats."""
    return on_device(image, device).permute(2, 0, 1)


def letterboxed(
    rule: Resize, images: Sequence[detbench.Pixels], device: torch.device
) -> detbench.Batch:
    """Resize and pad images by `rule`, into one (images, 3, height, width) tensor from 0 to 1."""
    placed = pixels.place(rule, images, clip=True)
    canvas = on_device(pixels.draw(rule, images, placed), device)
    return detbench.Batch((canvas.permute(0, 3, 1, 2) / 255,), placed.transforms)


def round_up(length: float, step: int) -> int:
    """Round a length up to a multiple of `step`."""
    return int(-(-length // step) * step)


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Seed torch's CPU generator inside the block, and restore the caller's random state after."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def best_pairs(
    logits: Tensor, activate: Callable[[Tensor, Tensor | None], Tensor], most: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each image's top `most` (row, class) pairs in logits of shape (images, rows, classes).

    A row is one candidate box. The result is the rows, labels and scores, each (images, pairs),
    best first. `activate(logits, rows)` turns the logits of those rows (`None` for all) into
    scores, and must keep the order within a row. The top pairs lie in the rows with the highest
    maxima, so only those rows are activated in full.
    """
    row_scores = activate(logits.amax(2, keepdim=True), None)[..., 0]
    top_rows = row_scores.topk(torch.sym_min(most, row_scores.shape[1])).indices
    pair_scores = activate(rows_of(logits, top_rows), top_rows).flatten(1)
    scores, pairs = pair_scores.topk(torch.sym_min(most, pair_scores.shape[1]))
    class_count = logits.shape[2]
    row_ranks = pairs // class_count
    return top_rows.gather(1, row_ranks), pairs - row_ranks * class_count, scores


def rows_of(table: Tensor, rows: Tensor | None) -> Tensor:
    """Gather `rows` (images, chosen) from `table` (images, rows, values). `None` takes them all."""
    if rows is None:
        return table
    return table.gather(1, rows[..., None].expand(-1, -1, table.shape[2]))
