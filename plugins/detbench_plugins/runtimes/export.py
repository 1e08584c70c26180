"""ONNX exports of a detector's networks, made once and shared by the runtimes that read them."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.export import Dim
from torch.utils.dlpack import from_dlpack

import detbench
from detbench_plugins.portable.detector import CardDetector
from detbench_plugins.pytorch.checkpoints import first_line
from detbench_plugins.pytorch.detector import Network, on_device
from detbench_plugins.runtimes.cache import Cache

CHANNELS_LAST = "channels_last_"  # inputs so named take (batch, height, width, channels)
# Sizes that share an export trace it at one shape, so that it is the same whichever comes first.
TRACED_SHAPE, OTHER_SHAPE = (384, 512), (160, 192)
Inputs = tuple[Tensor, ...]


def exported_with_card(detector: Any, batch: int, store: Cache) -> CardDetector:
    """A `TorchDetector`'s graphs as files. The first takes the canvas, and normalises it itself."""
    card, modules = replace(detector.card, batch=batch), dict(detector.modules)
    first = card.graphs[0].name
    modules[first] = Network(nn.ModuleList([detector.normalise, modules[first]]), _from_canvas)

    @cache
    def tensors_at(shape: tuple[int, int]) -> dict[str, Tensor]:
        rule = card.resize.at_size(max(shape) if card.resize.size_step else None)
        feed, _ = CardDetector(replace(card, resize=rule), {}).feed([_noise(shape)] * batch)
        tensors = {name: on_device(array, detector.device) for name, array in feed.tensors.items()}
        for graph in card.graphs:
            given = modules[graph.name](*(tensors[name] for name in graph.takes))
            tensors |= {n: t.contiguous() for n, t in zip(graph.gives, given, strict=True)}
        return tensors

    def axes_of(name: str) -> list[int]:
        shapes = (tensors_at(shape)[name].shape for shape in (TRACED_SHAPE, OTHER_SHAPE))
        differs = [one != other for one, other in zip(*shapes, strict=True)]
        differs[0] |= name in detector.any_rows
        return [axis for axis, varies in enumerate(differs) if varies]

    def export(graph: Any, path: Path) -> None:
        example = [tensors_at(TRACED_SHAPE)[name] for name in graph.takes]
        axes = [axes_of(name) for name in graph.takes]
        step = card.resize.size_step if graph.name == first else 1
        _export(modules[graph.name], example, axes, graph.takes, graph.gives, path, step)

    graphs = tuple(replace(graph, file=f"{graph.name}.onnx") for graph in card.graphs)
    files = {graph.file: store.get(graph.file, partial(export, graph)) for graph in graphs}
    return CardDetector(replace(card, graphs=graphs), files)


def _from_canvas(parts: Any, canvas: Tensor, *masks: Tensor) -> Any:
    normalise, network = parts
    planes = normalise(canvas)
    for mask in masks:  # padding is 0 once it is normalised
        planes = planes * mask.float()[:, None]
    return network(planes, *(mask.float().long() for mask in masks))


def _noise(shape: tuple[int, int]) -> detbench.Pixels:
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def onnx_files(detector: detbench.StagedDetector, batch: int, store: Cache) -> dict[str, Path]:
    """A file per network of a detector without a card. One that is a path is a file already."""
    networks = detector.networks
    if not networks or not all(isinstance(n, nn.Module | Path) for n in networks.values()):
        raise detbench.Unsupported("Its networks are not torch modules")
    examples = cache(partial(_first_inputs, detector, [_noise((360, 500))] * batch))

    def export(name: str, path: Path) -> None:
        example = examples()[name]
        axes = [*detector.dynamic_axes.get(name, ()), *[()] * len(example)][: len(example)]
        if detector.networks_ignore_size:
            example = tuple(map(_at_traced_shape, example, axes))
        last = [_is_channels_last(tensor) for tensor in example]
        names = [f"{CHANNELS_LAST if is_last else 'input_'}{i}" for i, is_last in enumerate(last)]
        axes = [
            [(0, 3, 1, 2)[axis] if is_last else axis for axis in varying]
            for is_last, varying in zip(last, axes, strict=True)
        ]
        relaid = Network(networks[name], partial(_from_channels_last, last))
        _export(relaid, _laid_out(names, example), axes, names, None, path)

    return {
        name: network
        if isinstance(network, Path)
        else store.get(f"{name}.onnx", partial(export, name))
        for name, network in networks.items()
    }


def _first_inputs(detector: Any, images: Sequence[detbench.Pixels]) -> dict[str, Inputs]:
    seen: dict[str, Inputs] = {}

    def record(name: str, *inputs: Tensor) -> Any:
        is_one_row = len(inputs[0]) == 1 and any(
            0 in a for a in detector.dynamic_axes.get(name, ())
        )
        seen.setdefault(name, tuple(torch.cat([t, t]) for t in inputs) if is_one_row else inputs)
        return networks[name](*inputs)

    networks, detector.networks = (
        detector.networks,
        {n: partial(record, n) for n in detector.networks},
    )
    try:
        with torch.no_grad():
            detector.predict(images)
    finally:
        detector.networks = networks
    return seen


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


def _from_channels_last(last: Sequence[bool], network: Any, *inputs: Tensor) -> Any:
    """Take pixels in the order that they lie in memory, which saves a copy on every call."""
    pairs = zip(inputs, last, strict=True)
    return network(
        *(tensor.permute(0, 3, 1, 2) if is_last else tensor for tensor, is_last in pairs)
    )


def _laid_out(names: Sequence[str], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous tensors, with their axes as the export's inputs of these names take them."""
    return [
        (tensor.permute(0, 2, 3, 1) if name.startswith(CHANNELS_LAST) else tensor).contiguous()
        for name, tensor in zip(names, inputs, strict=True)
    ]


def _export(
    module: nn.Module,
    example: Sequence[Tensor],
    axes: Sequence[Sequence[int]],
    takes: Sequence[str],
    gives: Sequence[str] | None,
    path: Path,
    step: int = 1,
) -> None:
    """The lengths that vary are multiples of `step`. Only that shows YOLOv9's levels to fit."""

    def length(axis: int) -> Any:
        return step * Dim(f"steps_{axis}", min=2) if step > 1 else Dim.DYNAMIC

    shapes = tuple({axis: length(axis) for axis in varying} for varying in axes)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"),  # ONNX has no assert
        ):
            program = torch.onnx.export(
                module,
                tuple(example),
                input_names=takes,
                output_names=gives,
                dynamic_shapes=(shapes,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(str(error.__cause__ or error))
        raise detbench.Unsupported(f"torch cannot export it to ONNX: {cause}") from error
    assert program is not None
    # A bundle keeps no annotations. A file that has none can be linked there, not rewritten.
    graph = program.model.graph
    nodes = list(graph.all_nodes())
    values = [value for node in nodes for value in node.outputs]
    parts: list[Any] = [graph, *graph.inputs, *graph.initializers.values(), *nodes, *values]
    for part in parts:
        part.metadata_props.clear()
    program.save(path, external_data=False)


def on_tensors(runner: Any) -> Callable[..., Inputs]:
    """A runner as a function of torch's tensors, for any number of images."""

    def run(*inputs: Tensor) -> Inputs:
        tensors = _laid_out(runner.names, inputs)
        if tensors[0].is_cuda:  # the runtime has a stream of its own
            torch.cuda.current_stream(tensors[0].device).synchronize()
            return tuple(map(from_dlpack, runner(*tensors)))
        outputs = runner(*(tensor.detach().numpy() for tensor in tensors))
        return tuple(torch.from_numpy(output).clone() for output in outputs)

    def in_pieces(*inputs: Tensor) -> Inputs:
        count, fixed = len(inputs[0]), runner.batch
        if fixed is None or count == fixed:
            return run(*inputs)
        rows = torch.arange(-(-count // fixed) * fixed).clamp(max=count - 1).view(-1, fixed)
        pieces = [run(*(tensor[piece] for tensor in inputs)) for piece in rows]
        joined = (torch.cat(parts) for parts in zip(*pieces, strict=True))
        return tuple(whole[: len(whole) * count // rows.numel()] for whole in joined)

    return in_pieces
