"""ONNX exports of a detector's networks, made once and shared by the runtimes that read them."""

import contextlib
import io
import logging
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

import detbench

CHANNELS_LAST = "channels_last_"  # inputs so named take (batch, height, width, channels)
CALIBRATION_ROWS = 64  # of a network that takes a varying number, such as a box head
Inputs = tuple[Tensor, ...]


class Cache:
    """Files that are slow to make. Two runs may ask for the same one at once."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.filled = folder, False

    def get(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.folder / name
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    with detbench.replacing(path) as scratch:
                        make(scratch)
                    self.filled = True
        return path


def onnx_files(detector: detbench.StagedDetector, batch: int, cache: Cache) -> dict[str, Path]:
    """A file per network. A network that is a path is an ONNX file already."""
    own = list(detector.networks.values())
    if not own or not all(isinstance(network, nn.Module | Path) for network in own):
        raise detbench.Unsupported("Its networks are not torch modules")
    examples: dict[str, list[Inputs]] = {}

    def export(name: str, path: Path) -> None:
        if not examples:
            photo = np.random.default_rng(0).integers(0, 256, (360, 500, 3), np.uint8)
            examples.update(record_inputs(detector, detector.networks, [[photo] * batch]))
        _export(
            detector.networks[name], examples[name][0], detector.dynamic_axes.get(name, ()), path
        )

    return {
        name: network
        if isinstance(network, Path)
        else cache.get(f"{name}.onnx", lambda path, name=name: export(name, path))  # type: ignore[misc]
        for name, network in detector.networks.items()
    }


def record_inputs(
    detector: detbench.StagedDetector,
    networks: dict[str, Any],
    batches: Iterable[Sequence[detbench.Pixels]],
) -> dict[str, list[Inputs]]:
    """What each network is given while the detector predicts on these photos."""
    seen: dict[str, list[Inputs]] = {name: [] for name in networks}

    def recording(name: str) -> Callable[..., Any]:
        def run(*inputs: Tensor) -> Any:
            kept = inputs
            if _takes_any_rows(detector, name):
                rows = torch.linspace(0, len(inputs[0]) - 1, CALIBRATION_ROWS).long()
                kept = tuple(each[rows] for each in inputs)
            seen[name].append(kept)
            return networks[name](*inputs)

        return run

    own, detector.networks = detector.networks, {name: recording(name) for name in networks}
    try:
        with torch.no_grad():
            for images in batches:
                detector.predict(images)
    finally:
        detector.networks = own
    return seen


def int8_overflows() -> bool:
    """Full-range weights overflow the multiply-add of x86 processors without VNNI."""
    has = torch.cpu.get_capabilities().get
    return bool(has("avx2")) and not (has("avx512_vnni") or has("avx_vnni"))


def variant(options: detbench.RuntimeOptions, version: str) -> str:
    """Names what a reduced model depends on, besides its export."""
    narrow = "-7bit" * (options.precision == "int8" and int8_overflows())
    code = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
    return f"{version}-{code:08x}-{options.precision}{narrow}-{options.calibration_key}"


def require_calibration(options: detbench.RuntimeOptions) -> None:
    if options.calibration is None:
        raise detbench.Unsupported("int8 needs photos that are not scored: give --calibration")


def calibration_inputs(
    detector: detbench.StagedDetector, networks: dict[str, Any], options: detbench.RuntimeOptions
) -> dict[str, list[Inputs]]:
    assert options.calibration is not None
    return record_inputs(
        detector, networks, ([each] * options.batch for each in options.calibration())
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
        return self.module(*(each.permute(0, 3, 1, 2) if last else each for each, last in pairs))


def _export(module: nn.Module, example: Inputs, axes: Sequence[Sequence[int]], path: Path) -> None:
    last = [each.ndim == 4 and each.stride(1) == 1 for each in example]
    names = [f"{CHANNELS_LAST if own else 'input_'}{at}" for at, own in enumerate(last)]
    shapes = tuple(
        {(0, 3, 1, 2)[axis] if own else axis: torch.export.Dim.DYNAMIC for axis in varying}
        for own, varying in zip(last, [*axes, *[()] * len(last)], strict=False)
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
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise detbench.Unsupported(f"torch cannot export it to ONNX: {cause}") from error


def laid_out(names: Sequence[str], inputs: Inputs) -> list[Tensor]:
    """Contiguous tensors, with their axes as the export's inputs of these names take them."""
    return [
        (each.permute(0, 2, 3, 1) if name.startswith(CHANNELS_LAST) else each).contiguous()
        for name, each in zip(names, inputs, strict=True)
    ]


def as_arrays(names: Sequence[str], inputs: Inputs) -> dict[str, Any]:
    return {
        name: each.cpu().numpy() for name, each in zip(names, laid_out(names, inputs), strict=True)
    }


def for_any_batch(run: Callable[..., Inputs], fixed: int | None) -> Callable[..., Inputs]:
    """Let a network whose first axis is fixed take any number of photos."""

    def in_pieces(*inputs: Tensor) -> Inputs:
        count = len(inputs[0])
        if fixed is None or count == fixed:
            return run(*inputs)
        rows = torch.arange(-(-count // fixed) * fixed).clamp(max=count - 1).view(-1, fixed)
        pieces = [[each.clone() for each in run(*(i[own] for i in inputs))] for own in rows]
        return tuple(torch.cat(parts)[:count] for parts in zip(*pieces, strict=True))

    return in_pieces
