"""Export a detector's torch networks to ONNX, once, for every runtime that reads ONNX.

All networks go through `export_networks`. The example inputs for tracing come from the detector's
model card or, if no card describes it fully, from a recorded call of `predict`.
"""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.export import Dim
from torch.utils.dlpack import from_dlpack

import detbench
from detbench_plugins.portable.detector import CardDetector
from detbench_plugins.pytorch.checkpoints import first_line
from detbench_plugins.pytorch.detector import Network, TorchDetector, on_device, round_up
from detbench_plugins.runtimes.cache import Cache

# Input sizes that share an export are traced at one image shape, so that the export is the same
# whichever size comes first.
TRACED_IMAGE_SHAPE = (384, 512)  # Set by judgement: the height and width in pixels.
OTHER_IMAGE_SHAPE = (160, 192)  # Set by judgement: comparing the two shapes shows which axes vary.
# Set by judgement: the image that a detector without a card is run on.
PREDICTED_IMAGE_SHAPE = (360, 500)
SKIP_CHECKS_VARIABLE = "TRANSFORMERS_DISABLE_TORCH_CHECK"


class Traceable(NamedTuple):
    """A module, and all that the exporter needs to trace it."""

    module: nn.Module
    inputs: Sequence[Tensor]
    varying_axes: Sequence[Sequence[int]]
    """For each input, the axes whose length may differ from the example's."""
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    length_step: int = 1
    """Every varying length is a multiple of this.

    The exporter needs it to prove that the sizes of YOLOv9's feature pyramid levels fit together.
    """


def export_networks(detector: detbench.StagedDetector, batch: int, store: Cache) -> dict[str, Path]:
    """Return an ONNX file for each network, by name, exporting those that are not cached.

    A network that is a path is a file already.

    If the card describes the whole detector, all of its graphs (`modules`) are exported, so that
    the files run without torch. Otherwise only its `networks` are, which leave out the fp32-only
    graphs, and its own code still runs around them. `cannot_export` selects this second route: it
    rules out a bundle (a standalone folder of the card and its graphs), but not ONNX files.
    """
    if isinstance(detector, TorchDetector) and not detector.cannot_export:
        networks: dict[str, Any] = detector.modules
        find_inputs = _from_card
    else:
        networks = detector.networks
        find_inputs = _from_predict
    if not networks or not all(isinstance(n, nn.Module | Path) for n in networks.values()):
        raise detbench.Unsupported("Its networks are not torch modules")
    traceables = cache(partial(find_inputs, detector, batch))

    def export(name: str, path: Path) -> None:
        _export(traceables()[name], path)

    return {
        name: network
        if isinstance(network, Path)
        else store.get(f"{name}.onnx", partial(export, name))
        for name, network in networks.items()
    }


def _from_card(detector: Any, batch: int) -> dict[str, Traceable]:
    """Run a `TorchDetector`'s graphs on noise of two shapes, to find their inputs and free axes.

    The first graph is exported with the normalisation in front, so that its file takes raw pixels.
    """
    card = replace(detector.card, batch=batch)
    first = card.graphs[0].name
    modules = dict(detector.modules)
    modules[first] = Network(nn.ModuleList([detector.normalise, modules[first]]), _normalise_first)

    def run_graphs(shape: tuple[int, int]) -> dict[str, Tensor]:
        resize = card.resize.at_size(max(shape) if card.resize.size_step else None)
        feed, _ = CardDetector(replace(card, resize=resize), {}).feed([_noise(shape)] * batch)
        tensors = {name: on_device(array, detector.device) for name, array in feed.tensors.items()}
        for graph in card.graphs:
            outputs = modules[graph.name](*(tensors[name] for name in graph.takes))
            for name, output in zip(graph.gives, outputs, strict=True):
                tensors[name] = output.contiguous()
        return tensors

    traced = run_graphs(TRACED_IMAGE_SHAPE)
    other = run_graphs(OTHER_IMAGE_SHAPE)

    def varying_axes(name: str) -> list[int]:
        varies = np.not_equal(traced[name].shape, other[name].shape)
        varies[0] |= name in detector.variable_row_tensors
        return [int(axis) for axis in np.flatnonzero(varies)]

    return {
        graph.name: Traceable(
            module=modules[graph.name],
            inputs=[traced[name] for name in graph.takes],
            varying_axes=[varying_axes(name) for name in graph.takes],
            input_names=graph.takes,
            output_names=graph.gives,
            length_step=card.resize.size_step if graph.name == first else 1,
        )
        for graph in card.graphs
    }


def _normalise_first(parts: Any, canvas: Tensor, *masks: Tensor) -> Any:
    """Normalise raw pixels, zero the padding where a mask is given, and run the network."""
    normalise, network = parts
    planes = normalise(canvas)
    for mask in masks:
        planes = planes * mask.float()[:, None]
    # A mask is uint8, which TensorRT can cast only to a float type, so it goes to int64 in two
    # steps.
    return network(planes, *(mask.float().long() for mask in masks))


def _from_predict(detector: Any, batch: int) -> dict[str, Traceable]:
    """Predict on noise with a detector that has no card, and record each network's first inputs."""
    networks = detector.networks
    traceables: dict[str, Traceable] = {}

    def record(name: str, *inputs: Tensor) -> Any:
        # Each input gets one list of varying axes, which is empty if the detector declares none.
        axes = [*detector.dynamic_axes.get(name, ()), *[()] * len(inputs)][: len(inputs)]
        # The exporter takes a length of 1 for a constant, so a single row is traced as two.
        has_one_row = len(inputs[0]) == 1 and any(0 in varying for varying in axes)
        examples = [torch.cat([t, t]) if has_one_row else t.contiguous() for t in inputs]
        if detector.networks_ignore_size:
            examples = list(map(_at_traced_shape, examples, axes))
        # The wrapper gives every module the signature `forward(*inputs)`, which `_export` needs.
        module = Network(networks[name], nn.Module.__call__)
        traceables.setdefault(name, Traceable(module, examples, axes))
        return networks[name](*inputs)

    detector.networks = {name: partial(record, name) for name in networks}
    try:
        with torch.no_grad():
            detector.predict([_noise(PREDICTED_IMAGE_SHAPE)] * batch)
    finally:
        detector.networks = networks
    return traceables


def _at_traced_shape(tensor: Tensor, varying_axes: Sequence[int]) -> Tensor:
    """Stretch an input with a varying height and width to the traced shape, by repeating pixels."""
    if len(varying_axes) == len(TRACED_IMAGE_SHAPE):
        for axis, length in zip(varying_axes, TRACED_IMAGE_SHAPE, strict=True):
            sources = torch.arange(length, device=tensor.device) * tensor.shape[axis] // length
            tensor = tensor.index_select(axis, sources)
    return tensor


def _noise(shape: tuple[int, int]) -> detbench.Pixels:
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def _export(traceable: Traceable, path: Path) -> None:
    """Trace one module into an ONNX file. Raise `Unsupported` if torch cannot."""

    def free_length(axis: int) -> Any:
        step = traceable.length_step
        return step * Dim(f"steps_{axis}", min=2) if step > 1 else Dim.DYNAMIC

    # The module is a `Network`, whose `forward` has the single parameter `*inputs`.
    # `dynamic_shapes` takes an entry per parameter, so it gets these shapes nested in another
    # tuple.
    shapes = tuple({axis: free_length(axis) for axis in axes} for axes in traceable.varying_axes)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    users_value = os.environ.get(SKIP_CHECKS_VARIABLE, "0")
    os.environ[SKIP_CHECKS_VARIABLE] = "1"  # ONNX has no operator for transformers' assertions
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                traceable.module,
                tuple(traceable.inputs),
                input_names=traceable.input_names,
                output_names=traceable.output_names,
                dynamic_shapes=(shapes,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(str(error.__cause__ or error))
        raise detbench.Unsupported(f"torch cannot export it to ONNX: {cause}") from error
    finally:
        os.environ[SKIP_CHECKS_VARIABLE] = users_value
    assert program is not None
    # The exporter's metadata may hold local paths, so `CardDetector.save` rewrites any file that
    # has some. Clearing it here lets `save` hard-link or copy the file instead.
    graph = program.model.graph
    nodes = list(graph.all_nodes())
    values = [value for node in nodes for value in node.outputs]
    parts: list[Any] = [graph, *graph.inputs, *graph.initializers.values(), *nodes, *values]
    for part in parts:
        part.metadata_props.clear()
    program.save(path, external_data=False)


def on_tensors(runner: Any) -> Callable[..., tuple[Tensor, ...]]:
    """Wrap a runner so that it takes and returns torch tensors, as a detector without a card needs.

    If the file has a fixed batch size, other batches are split, and padded with their last row.
    """

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = [tensor.contiguous() for tensor in inputs]
        if tensors[0].is_cuda:  # the runtime has a stream of its own
            torch.cuda.current_stream(tensors[0].device).synchronize()
            return tuple(map(from_dlpack, runner(*tensors)))
        outputs = runner(*(tensor.detach().numpy() for tensor in tensors))
        return tuple(torch.from_numpy(output).clone() for output in outputs)

    def run_any_batch(*inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(inputs[0])
        if runner.batch in (None, count):
            return run(*inputs)
        padded_count = round_up(count, runner.batch)
        rows_per_call = torch.arange(padded_count).clamp(max=count - 1).view(-1, runner.batch)
        calls = [run(*(tensor[rows] for tensor in inputs)) for rows in rows_per_call]
        outputs = (torch.cat(parts) for parts in zip(*calls, strict=True))
        return tuple(output[: len(output) * count // padded_count] for output in outputs)

    return run_any_batch
