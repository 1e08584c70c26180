"""PyTorch itself: eager, or through torch.compile."""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import detbench
from detbench_plugins.cpu import cpu_flags, has_bf16

FP16_FLAGS = ("avx512_fp16", "amx_fp16", "asimdhp")
HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def prepare(
    compiled: bool, detector: detbench.StagedDetector, options: detbench.RuntimeOptions
) -> detbench.Prepared:
    device = torch.device(options.device)
    torch.set_num_threads(options.threads)
    given = list(detector.networks.values())
    if not given or not all(isinstance(network, nn.Module) for network in given):
        if compiled or options.precision != "fp32" or not all(map(callable, given)):
            raise detbench.Unsupported("Its networks are not torch modules")
        return detbench.Prepared(networks=detector.networks, provider="", threads=options.threads)
    _require_support(device, options.precision)
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    elif compiled and not shutil.which(os.environ.get("CXX", "c++")):
        raise detbench.Unsupported("torch.compile needs a C++ compiler on a CPU")
    networks, shapes = {}, set[object]()
    for name, module in detector.networks.items():
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        if compiled:
            module = _compiled(module, detector.dynamic_axes.get(name, ()), device)
        if compiled or device.type == "cuda":
            module = partial(_noting_shapes, shapes, module)
        networks[name] = _in_precision(module, device, HALF_TYPES.get(options.precision))
    return detbench.Prepared(
        networks=networks,
        provider=f"{'inductor' if compiled else 'eager'} {device.type}",
        threads=torch.get_num_threads(),
        plans=shapes.__len__,
        compiles=compiled,
    )


def _require_support(device: torch.device, precision: str) -> None:
    if precision.startswith("int8"):
        raise detbench.Unsupported("torch has no int8 here; use openvino or onnxruntime")
    if precision == "fp32":
        return
    if device.type == "cuda":
        native = precision == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = has_bf16() if precision == "bf16" else not cpu_flags().isdisjoint(FP16_FLAGS)
    if not native:
        raise detbench.Unsupported(f"This {device.type.upper()} has no {precision} arithmetic")


def _noting_shapes(seen: set[object], network: Any, *inputs: Tensor) -> Any:
    seen.add((id(network), *(tensor.shape for tensor in inputs)))
    return network(*inputs)


def _compiled(module: nn.Module, axes: Sequence[Sequence[int]], device: torch.device) -> Any:
    graphs = device.type == "cuda"
    fast = torch.compile(module, mode="reduce-overhead" if graphs else None)
    seen: set[object] = set()

    def run(*inputs: Tensor) -> Any:
        # A module may store tensors for a shape, as RT-DETR does, and a CUDA graph's do not last.
        if (shapes := tuple(tensor.shape for tensor in inputs)) not in seen:
            seen.add(shapes)
            module(*inputs)
        for tensor, varying in zip(inputs, axes, strict=False):
            torch._dynamo.maybe_mark_dynamic(tensor, list(varying))
        # Past its limit of variants, torch would quietly go back to eager.
        with torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
            outputs = fast(*inputs)
        # The next replay of a CUDA graph overwrites its outputs.
        return [output.clone() for output in outputs] if graphs else outputs

    return run


def _in_precision(
    network: Any, device: torch.device, half: torch.dtype | None
) -> Callable[..., Any]:
    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        with torch.no_grad(), torch.autocast(device.type, half, enabled=half is not None):
            outputs = network(*inputs)
        return tuple(output.float() if output.is_floating_point() else output for output in outputs)

    return run
