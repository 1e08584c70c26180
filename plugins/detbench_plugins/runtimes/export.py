"""ONNX exports of a detector's networks, made once and shared by the runtimes that read them."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import detbench
from detbench_plugins.pytorch.checkpoints import first_line
from detbench_plugins.runtimes.cache import Cache

CHANNELS_LAST = "channels_last_"  # inputs so named take (batch, height, width, channels)
CALIBRATION_ROWS = 64  # of a network that takes a varying number, such as a box head
# Sizes that share an export trace it at one shape, so that it is the same whichever comes first.
TRACED_SHAPE = (384, 512)
Inputs = tuple[Tensor, ...]


def onnx_files(detector: detbench.StagedDetector, batch: int, cache: Cache) -> dict[str, Path]:
    """A file per network. A network that is a path is an ONNX file already."""
    networks = list(detector.networks.values())
    if not networks or not all(isinstance(network, nn.Module | Path) for network in networks):
        raise detbench.Unsupported("Its networks are not torch modules")
    examples: dict[str, list[Inputs]] = {}

    def export(name: str, path: Path) -> None:
        if not examples:
            image = np.random.default_rng(0).integers(0, 256, (360, 500, 3), np.uint8)
            examples.update(record_inputs(detector, detector.networks, [[image] * batch]))
        example, axes = examples[name][0], detector.dynamic_axes.get(name, ())
        if detector.networks_ignore_size:
            example = tuple(map(_at_traced_shape, example, [*axes, *[()] * len(example)]))
        _export(detector.networks[name], example, axes, path)

    return {
        name: network
        if isinstance(network, Path)
        else cache.get(f"{name}.onnx", lambda path, name=name: export(name, path))  # type: ignore[misc]
        for name, network in detector.networks.items()
    }


def _at_traced_shape(tensor: Tensor, varying: Sequence[int]) -> Tensor:
    """Stretch an input whose height and width vary, keeping the order of its memory."""
    if len(varying) != len(TRACED_SHAPE):
        return tensor
    stretched = tensor
    for axis, length in zip(varying, TRACED_SHAPE, strict=True):
        places = torch.arange(length, device=tensor.device) * tensor.shape[axis] // length
        stretched = stretched.index_select(axis, places)
    if _is_channels_last(tensor):
        return stretched.contiguous(memory_format=torch.channels_last)
    return stretched.contiguous()


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.stride(1) == 1


def record_inputs(
    detector: detbench.StagedDetector,
    networks: dict[str, Any],
    batches: Iterable[Sequence[detbench.Pixels]],
) -> dict[str, list[Inputs]]:
    """What each network is given while the detector predicts on these images."""
    seen: dict[str, list[Inputs]] = {name: [] for name in networks}

    def recording(name: str) -> Callable[..., Any]:
        def run(*inputs: Tensor) -> Any:
            kept = inputs
            if _takes_any_rows(detector, name):
                rows = torch.linspace(0, len(inputs[0]) - 1, CALIBRATION_ROWS).long()
                kept = tuple(tensor[rows] for tensor in inputs)
            seen[name].append(kept)
            return networks[name](*inputs)

        return run

    in_use, detector.networks = detector.networks, {name: recording(name) for name in networks}
    try:
        with torch.no_grad():
            for images in batches:
                detector.predict(images)
    finally:
        detector.networks = in_use
    return seen


def int8_overflows() -> bool:
    """Full-range weights overflow the multiply-add of x86 processors without VNNI."""
    has = torch.cpu.get_capabilities().get
    return bool(has("avx2")) and not (has("avx512_vnni") or has("avx_vnni"))


def variant(options: detbench.RuntimeOptions, version: str) -> str:
    """Names what a reduced model depends on, besides its export."""
    if options.precision != "int8":
        return f"{version}-{options.precision}"
    return f"{version}-{'int7' if int8_overflows() else 'int8'}-{options.calibration_key}"


def require_calibration(options: detbench.RuntimeOptions) -> None:
    if options.calibration is None:
        raise detbench.Unsupported("int8 needs images that are not scored: give --calibration")


def calibration_inputs(
    detector: detbench.StagedDetector, networks: dict[str, Any], options: detbench.RuntimeOptions
) -> dict[str, list[Inputs]]:
    assert options.calibration is not None
    return record_inputs(
        detector, networks, ([image] * options.batch for image in options.calibration())
    )


def _takes_any_rows(detector: detbench.StagedDetector, name: str) -> bool:
    return any(0 in axes for axes in detector.dynamic_axes.get(name, ()))


class _Relaid(nn.Module):
    """Takes pixels in the order that they lie in memory, which saves a copy on every call."""

    def __init__(self, module: nn.Module, channels_last: Sequence[bool]) -> None:
        super().__init__()
        self.module, self.channels_last, self.training = module, channels_last, False

    def forward(self, *inputs: Tensor) -> Any:
        pairs = zip(inputs, self.channels_last, strict=True)
        return self.module(
            *(tensor.permute(0, 3, 1, 2) if last else tensor for tensor, last in pairs)
        )


def _export(module: nn.Module, example: Inputs, axes: Sequence[Sequence[int]], path: Path) -> None:
    last = [_is_channels_last(tensor) for tensor in example]
    names = [f"{CHANNELS_LAST if is_last else 'input_'}{i}" for i, is_last in enumerate(last)]
    shapes = tuple(
        {(0, 3, 1, 2)[axis] if is_last else axis: torch.export.Dim.DYNAMIC for axis in varying}
        for is_last, varying in zip(last, [*axes, *[()] * len(last)], strict=False)
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            torch.onnx.export(
                _Relaid(module, last),
                tuple(laid_out(names, example)),
                path,
                input_names=names,
                dynamic_shapes=(shapes,),
                external_data=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(str(error.__cause__ or error))
        raise detbench.Unsupported(f"torch cannot export it to ONNX: {cause}") from error


def laid_out(names: Sequence[str], inputs: Inputs) -> list[Tensor]:
    """Contiguous tensors, with their axes as the export's inputs of these names take them."""
    return [
        (tensor.permute(0, 2, 3, 1) if name.startswith(CHANNELS_LAST) else tensor).contiguous()
        for name, tensor in zip(names, inputs, strict=True)
    ]


def as_arrays(names: Sequence[str], inputs: Inputs) -> dict[str, Any]:
    return {
        name: tensor.cpu().numpy()
        for name, tensor in zip(names, laid_out(names, inputs), strict=True)
    }


def for_any_batch(run: Callable[..., Inputs], fixed: int | None) -> Callable[..., Inputs]:
    """Let a network whose first axis is fixed take any number of images."""

    def in_pieces(*inputs: Tensor) -> Inputs:
        count = len(inputs[0])
        if fixed is None or count == fixed:
            return run(*inputs)
        rows = torch.arange(-(-count // fixed) * fixed).clamp(max=count - 1).view(-1, fixed)
        pieces = [[tensor.clone() for tensor in run(*(i[piece] for i in inputs))] for piece in rows]
        return tuple(torch.cat(parts)[:count] for parts in zip(*pieces, strict=True))

    return in_pieces
