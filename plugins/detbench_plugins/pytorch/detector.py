"""The base of every PyTorch adapter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import detbench
from detbench_plugins.pytorch.batch_norm import fold_batch_norms


class TorchDetector(detbench.StagedDetector):
    """Readies a model for inference. A subclass then calls `use_networks`."""

    def __init__(self, model: nn.Module, options: detbench.LoadOptions) -> None:
        self.device = require_device(options.device)
        if options.threads:
            torch.set_num_threads(options.threads)
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        fold_batch_norms(model.eval().requires_grad_(False))
        self.model: Any = model.to(self.device)

    def use_networks(self, **networks: nn.Module) -> None:
        self.networks, self._eager = dict(networks), dict(networks)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def peak_device_bytes(self) -> int | None:
        return torch.cuda.max_memory_reserved(self.device) if self.device.type == "cuda" else None

    def count_flops(self, image: detbench.Pixels) -> int:
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils.flop_counter import FlopCounterMode

        in_use, self.networks = self.networks, self._eager
        try:
            batch = self.preprocess([image])
            # The counter cannot see inside the CPU's fused attention.
            with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
                self.forward(batch)
            return int(counter.get_total_flops())
        finally:
            self.networks = in_use


class Network(nn.Module):
    """A function of a model and tensors, as a module that a runtime can export."""

    def __init__(self, model: nn.Module, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.model, self.function, self.training = model, function, False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.function(self.model, *inputs)


def require_device(name: str) -> torch.device:
    """The device, or an error; never the CPU in its place."""
    if name != "cpu" and ("cuda:0" if name == "cuda" else name) not in cuda_devices():
        found = ", ".join(["cpu", *cuda_devices()])
        raise detbench.DetbenchError(f"No device {name!r}. Found: {found}.")
    return torch.device(name)


def cuda_devices() -> dict[str, str]:
    """The name of each GPU that torch can use."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(count)}


def as_planes(image: detbench.Pixels, device: torch.device) -> Tensor:
    """A (3, height, width) uint8 view, on the device before it grows to floats."""
    return torch.from_numpy(np.require(image, requirements=["C", "W"])).to(device).permute(2, 0, 1)


def round_up(length: float, step: int) -> int:
    return int(-(-length // step) * step)


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """The same random weights every time, leaving the caller's random state alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def best_pairs(
    logits: Tensor, activate: Callable[[Tensor, Any], Tensor], floor: float, most: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, labels and scores of the best pairs in (rows, classes) that reach the floor.

    `activate(values, rows)` turns logits into scores, and must keep the order within a row. The
    best pairs lie in the rows with the best maxima, so only those rows are ever activated.
    """
    peaks = activate(logits.amax(1, keepdim=True), slice(None))[:, 0]
    rows = _best_positions(peaks, floor, most)
    scores = activate(logits[rows], rows).flatten()
    pairs = _best_positions(scores, floor, most)
    return rows[pairs // logits.shape[1]], pairs % logits.shape[1], scores[pairs]


def _best_positions(scores: Tensor, floor: float, most: int) -> Tensor:
    if scores.isnan().any():  # it would fail every floor and pass for an empty scene
        raise detbench.DetbenchError("The network gave NaN scores")
    passed = (scores >= floor).nonzero()[:, 0]
    if len(passed) <= most:
        return passed
    return passed[scores[passed].topk(most, sorted=False).indices].sort().values


def sigmoid(values: Tensor, rows: Any) -> Tensor:
    """The usual `activate` of `best_pairs`."""
    return values.sigmoid()
