"""Fold, freeze and settle batch norms."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import nn


def fold_batch_norms(model: nn.Module) -> None:
    """Merge each batch norm into the convolution that is sure to feed it and nothing else."""
    for parent in list(model.modules()):
        for (first, conv), (second, norm) in pairwise(list(parent.named_children())):
            kind = type(norm).__name__
            is_norm = kind == "BatchNorm2d" or kind.endswith("FrozenBatchNorm2d")
            follows = isinstance(parent, nn.Sequential) or second in (
                first.replace("conv", "bn"),
                first.replace("convolution", "normalization"),
            )
            if type(conv) is nn.Conv2d and is_norm and follows and norm.weight is not None:
                _fold(conv, norm)
                setattr(parent, second, nn.Identity())


def _fold(conv: nn.Conv2d, norm: Any) -> None:
    scale = norm.weight.double() * (norm.running_var.double() + getattr(norm, "eps", 1e-5)).rsqrt()
    bias = (
        (0 if conv.bias is None else conv.bias) - norm.running_mean.double()
    ) * scale + norm.bias
    conv.weight = nn.Parameter((conv.weight * scale[:, None, None, None]).float(), False)
    conv.bias = nn.Parameter(bias.float(), False)


def freeze_batch_norms(model: nn.Module, eps: float) -> None:
    """Put empty frozen batch norms in the place of plain ones, ready for a checkpoint."""
    from torchvision.ops import FrozenBatchNorm2d

    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, FrozenBatchNorm2d(child.num_features, eps))


def settle_batch_norms(model: nn.Module, run: Callable[[torch.Tensor], object]) -> None:
    """Give random weights real statistics. Without them activations blow up or die out."""
    norms = [module for module in model.eval().modules() if isinstance(module, nn.BatchNorm2d)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.train().momentum = 1.0
    blotches = nn.functional.interpolate(torch.rand(2, 3, 24, 24), size=192, mode="bilinear")
    with torch.no_grad():
        run(blotches + 0.2 * torch.rand_like(blotches))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum
