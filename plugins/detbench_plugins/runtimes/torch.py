"""The `torch` and `torch-compile` runtimes: a detector's own modules, eager or compiled."""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import detbench
from detbench_plugins.cpu import cpu_flags, has_bf16

FP16_CPU_FLAGS = ("avx512_fp16", "amx_fp16", "asimdhp")  # as /proc/cpuinfo names them
HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# Set by judgement: torch.compile may recompile this often before it raises an error.
MAX_RECOMPILATIONS = 64


def prepare(
    compiled: bool, detector: detbench.StagedDetector, options: detbench.RuntimeOptions
) -> detbench.Prepared:
    """Wrap each network to run without gradients in the chosen precision, compiled if asked."""
    device = torch.device(options.device)
    torch.set_num_threads(options.threads)
    originals = list(detector.networks.values())
    if not originals or not all(isinstance(network, nn.Module) for network in originals):
        if compiled or options.precision != "fp32" or not all(map(callable, originals)):
            raise detbench.Unsupported("Its networks are not torch modules")
        # Plain functions can still run just as the plugin made them.
        return detbench.Prepared(networks=detector.networks, provider="", threads=options.threads)
    _require_precision(device, options.precision)
    if device.type == "cuda":  # TF32 would quietly lower the precision of fp32
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
    elif compiled and not shutil.which(os.environ.get("CXX", "c++")):
        raise detbench.Unsupported("torch.compile needs a C++ compiler on a CPU")
    networks = {}
    shapes_seen: set[object] = set()
    for name, module in detector.networks.items():
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        if compiled:
            module = _compile(module, detector.dynamic_axes.get(name, ()), device)
        if compiled or device.type == "cuda":  # then the first call with a new shape is slow
            module = partial(_record_shapes, shapes_seen, module)
        networks[name] = _in_precision(module, device, HALF_TYPES.get(options.precision))
    return detbench.Prepared(
        networks=networks,
        provider=f"{'inductor' if compiled else 'eager'} {device.type}",
        threads=torch.get_num_threads(),
        plans=lambda: len(shapes_seen),
        compiles=compiled,
    )


def _require_precision(device: torch.device, precision: str) -> None:
    """Refuse a precision that the device lacks or would only emulate."""
    if precision.startswith("int8"):
        raise detbench.Unsupported("torch has no int8 here; use openvino or onnxruntime")
    if precision == "fp32":
        return
    if device.type == "cuda":
        is_native = precision == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    elif precision == "bf16":
        is_native = has_bf16()
    else:
        is_native = not cpu_flags().isdisjoint(FP16_CPU_FLAGS)
    if not is_native:
        raise detbench.Unsupported(f"This {device.type.upper()} has no {precision} arithmetic")


def _record_shapes(shapes_seen: set[object], network: Any, *inputs: Tensor) -> Any:
    shapes_seen.add((id(network), *(tensor.shape for tensor in inputs)))
    return network(*inputs)


def _compile(module: nn.Module, dynamic_axes: Sequence[Sequence[int]], device: torch.device) -> Any:
    """Wrap a module in `torch.compile`, with CUDA graphs on a GPU. Each input has its own axes."""
    uses_cuda_graphs = device.type == "cuda"
    compiled = torch.compile(module, mode="reduce-overhead" if uses_cuda_graphs else None)
    shapes_seen: set[object] = set()

    def run(*inputs: Tensor) -> Any:
        # A module may store tensors for a shape, as RT-DETR does. They are made in an eager call,
        # because those made inside a CUDA graph do not last.
        if (shapes := tuple(tensor.shape for tensor in inputs)) not in shapes_seen:
            shapes_seen.add(shapes)
            module(*inputs)
        for tensor, axes in zip(inputs, dynamic_axes, strict=False):
            torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
        # Past its limit of recompilations, torch would quietly go back to eager.
        with torch._dynamo.config.patch(
            recompile_limit=MAX_RECOMPILATIONS, fail_on_recompile_limit_hit=True
        ):
            outputs = compiled(*inputs)
        # The next replay of a CUDA graph overwrites its outputs.
        return [output.clone() for output in outputs] if uses_cuda_graphs else outputs

    return run


def _in_precision(
    network: Any, device: torch.device, half_type: torch.dtype | None
) -> Callable[..., Any]:
    """Run a network under autocast to `half_type` (`None` for fp32), with outputs in fp32."""

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        with torch.no_grad(), torch.autocast(device.type, half_type, enabled=half_type is not None):
            outputs = network(*inputs)
        return tuple(output.float() if output.is_floating_point() else output for output in outputs)

    return run
