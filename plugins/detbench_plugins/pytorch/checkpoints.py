"""Checkpoints: tensors, and the card that says how to rebuild their model. No pickle runs code."""

import argparse
import pickle
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

import detbench

State = dict[str, Tensor]
_WRAPPERS = ("model", "state_dict", "model_state_dict")


class Card(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Stored in the safetensors that `detbench train` writes, or in TOML beside a checkpoint."""

    class_names: list[str] = []
    architecture: str = ""
    size: int | None = None
    backbone: str | None = None
    batch_norm_eps: float | None = None
    layout: dict[str, Any] = {}
    """Whatever else the family needs, such as anchors."""


def save_checkpoint(model: nn.Module, card: Card, path: Path) -> None:
    state = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
    metadata = {"detbench": msgspec.json.encode(card).decode()}
    detbench.write_file(path, safetensors.torch.save(state, metadata))


def read_checkpoint(path: Path) -> tuple[State, Card]:
    """A safetensors file, or a state dict saved by torch, bare or under the usual keys."""
    if path.is_dir():
        raise detbench.DetbenchError(f"{path}: is a folder; give the checkpoint file in it")
    try:
        state, card = (
            _read_safetensors(path) if path.suffix == ".safetensors" else _read_torch(path)
        )
    except pickle.UnpicklingError:
        raise detbench.DetbenchError(
            f"{path}: holds more than tensors, so opening it could run code. "
            "Save model.state_dict() instead."
        ) from None
    except (safetensors.SafetensorError, RuntimeError, EOFError, ValueError, LookupError):
        raise detbench.DetbenchError(f"{path}: not a whole torch or safetensors file") from None
    for prefix in ("module.", "_orig_mod.", "model." if not card.architecture else "module."):
        if all(name.startswith(prefix) for name in state):  # left by DDP, compile or Lightning
            nn.modules.utils.consume_prefix_in_state_dict_if_present(state, prefix)
    if (sidecar := path.with_suffix(".toml")).is_file():
        given = msgspec.to_builtins(detbench.read_record(sidecar, Card))
        card = msgspec.structs.replace(card, **given)
    return state, card


def _read_safetensors(path: Path) -> tuple[State, Card]:
    with safetensors.safe_open(path, "pt") as file:
        card = msgspec.json.decode((file.metadata() or {}).get("detbench", "{}"), type=Card)
    return safetensors.torch.load_file(path), card


def _read_torch(path: Path) -> tuple[State, Card]:
    with torch.serialization.safe_globals([argparse.Namespace]):  # torchvision's training script
        saved = torch.load(path, "cpu", weights_only=True)
    if not isinstance(saved, dict):
        raise ValueError
    state = next((saved[key] for key in _WRAPPERS if isinstance(saved.get(key), dict)), saved)
    return state, Card(msgspec.convert(saved.get("class_names", []), list[str]))


def load_state(model: nn.Module, state: State, source: object, architecture: str) -> None:
    """Load every tensor, or say which does not fit."""
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        first = str(error).splitlines()[1].strip()[:200]
        raise detbench.DetbenchError(f"{source}: does not fit {architecture}. {first}") from None


def timm_backbone(name: str, levels: int, pretrained: bool = False) -> Any:
    """The last feature maps of a timm model, by its plain name."""
    import timm

    from detbench_plugins.hub import HubModel

    # A name such as `hf-hub:...` in someone's checkpoint would reach the network.
    if not timm.is_model(name):
        raise detbench.DetbenchError(f"timm has no model {name!r}. Try resnet18.a1_in1k.")
    source = {}
    if pretrained:
        repository = timm.get_pretrained_cfg(name).hf_hub_id
        tag = timm.get_pretrained_cfg(name).tag
        folder = HubModel(
            f"timm/{name.partition('.')[0]}.{tag}" if repository == "timm/" else repository
        )
        source = {"file": str(folder.fetch() / "model.safetensors")}
    return timm.create_model(
        name,
        pretrained=pretrained,
        pretrained_cfg_overlay=source,
        features_only=True,
        out_indices=tuple(range(-levels, 0)),
    )
