"""Fold batch norms into convolutions, freeze them, or estimate their statistics."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.optim.swa_utils import update_bn


def fold_batch_norms(model: nn.Module) -> None:
    """Merge each batch norm into the convolution before it, in place.

    A pair is merged only where the convolution is sure to feed that norm and nothing else: they are
    neighbours in an `nn.Sequential`, or neighbours with matching names, such as `conv1` and `bn1`.
    torch.fx could find the pairs exactly, but it cannot trace most detectors.
    """
    for parent in list(model.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            kind = type(norm).__name__
            is_norm = kind == "BatchNorm2d" or kind.endswith("FrozenBatchNorm2d")
            follows = isinstance(parent, nn.Sequential) or norm_name in (
                conv_name.replace("conv", "bn"),
                conv_name.replace("convolution", "normalization"),
            )
            if type(conv) is nn.Conv2d and is_norm and follows and norm.weight is not None:
                _fold(conv, norm)
                setattr(parent, norm_name, nn.Identity())


def _fold(conv: nn.Conv2d, norm: Any) -> None:
    # Statistics in float64 make the folded weights round only once.
    statistics = norm.running_mean.double(), norm.running_var.double()
    eps = getattr(norm, "eps", 1e-5)  # transformers' frozen norms hard-code this value
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, *statistics, eps, norm.weight, norm.bias
    )


def freeze_batch_norms(model: nn.Module, eps: float) -> None:
    """Replace each batch norm with a new `FrozenBatchNorm2d`, for a checkpoint to fill."""
    from torchvision.ops import FrozenBatchNorm2d

    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, FrozenBatchNorm2d(child.num_features, eps))


def settle_batch_norms(model: nn.Module, run: Callable[[torch.Tensor], object]) -> None:
    """Estimate an untrained model's batch-norm statistics from a batch of smooth random images.

    Without real statistics, the activations of random weights explode or vanish. `run` passes
    (images, 3, height, width) through the model.
    """
    # `update_bn` puts what it is given in training mode, in which detectors ask for targets. It is
    # therefore given only the norms.
    norms = nn.ModuleList(m for m in model.eval().modules() if isinstance(m, nn.BatchNorm2d))
    norms.forward = partial(run)  # a bare module would be registered as a child instead
    images = nn.functional.interpolate(torch.rand(2, 3, 24, 24), size=192, mode="bilinear")
    update_bn([images + 0.2 * torch.rand_like(images)], norms.eval())
