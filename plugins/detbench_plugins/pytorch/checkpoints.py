"""Checkpoints: tensors, and the card that says how to rebuild their model. No pickle runs code."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import safetensors
import safetensors.torch
from torch import Tensor, nn

import detbench
from detbench_plugins.pytorch.pickles import choose_copy, flat_tensors, read_pickle

State = dict[str, Tensor]


class CheckpointInfo(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Stored in the safetensors that `detbench train` writes, or in TOML beside a checkpoint."""

    class_names: list[str] = []
    architecture: str = ""
    size: int | None = None
    backbone: str | None = None
    batch_norm_eps: float | None = None
    layout: dict[str, Any] = {}
    """Whatever else the family needs, such as anchors."""


def save_checkpoint(model: nn.Module, card: CheckpointInfo, path: Path) -> None:
    state = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
    metadata = {"detbench": msgspec.json.encode(card).decode()}
    detbench.write_file(path, safetensors.torch.save(state, metadata))


class Checkpoint(NamedTuple):
    state: State
    card: CheckpointInfo
    training_arguments: dict[str, Any]
    """Those of torchvision's own training script, if it wrote the file."""
    notes: list[str]


def read_checkpoint(path: Path, landmark: str = "", which: str | None = None) -> Checkpoint:
    """A safetensors file, or a state dict saved by torch, under any keys and prefixes.

    `landmark` names a tensor that the model has, which shows where each copy of it begins.
    """
    if path.is_dir():
        raise detbench.DetbenchError(f"{path}: is a folder; give the checkpoint file in it")
    try:
        saved, card = _read(path)
    except (safetensors.SafetensorError, RuntimeError, EOFError, ValueError, LookupError):
        raise detbench.DetbenchError(f"{path}: not a whole torch or safetensors file") from None
    state, notes = dict(flat_tensors(saved)), list[str]()
    starts = [name.removesuffix(landmark) for name in state if landmark and name.endswith(landmark)]
    if starts:
        start, notes = choose_copy(starts, which, path)
        others = tuple(other for other in starts if len(other) > len(start))
        state = {
            name.removeprefix(start): tensor
            for name, tensor in state.items()
            if name.startswith(start) and not name.startswith(others)
        }
    if (sidecar := path.with_suffix(".toml")).is_file():
        given = msgspec.to_builtins(detbench.read_record(sidecar, CheckpointInfo))
        card = msgspec.structs.replace(card, **given)
    arguments = getattr(saved.get("args"), "state", None)
    return Checkpoint(state, card, arguments if isinstance(arguments, dict) else {}, notes)


def _read(path: Path) -> tuple[dict[str, Any], CheckpointInfo]:
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            card = msgspec.json.decode(
                (file.metadata() or {}).get("detbench", "{}"), type=CheckpointInfo
            )
        return safetensors.torch.load_file(path), card
    saved = read_pickle(path)
    names = saved.get("class_names") or saved.get("names", [])
    if isinstance(names, dict):
        names = [names[label] for label in sorted(names, key=int)]
    return saved, CheckpointInfo(msgspec.convert(names, list[str]))


def require_names(path: Path, slots: int, names: Sequence[str]) -> None:
    if len(names) != slots:
        known = f"{len(names)} class names" if names else "no class names"
        raise detbench.DetbenchError(
            f"{path}: has {slots} class slots and {known}. Name them in label order, in "
            f'{path.with_suffix(".toml")}, as class_names = ["cat", "dog"]'
        )


def load_state(model: nn.Module, state: State, source: object, architecture: str) -> None:
    """Load every tensor, or say which does not fit."""
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = first_line(str(error).partition("\n")[2])
        raise detbench.DetbenchError(f"{source}: does not fit {architecture}. {cause}") from None


def first_line(message: str) -> str:
    """The start of a library's long message, cut between words."""
    return textwrap.shorten(message.strip().partition("\n")[0], 200, placeholder=" ...")


def timm_backbone(name: str, levels: Sequence[int], pretrained: bool = False) -> Any:
    """Some feature maps of a timm model, by its plain name. The last is -1."""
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
            f"timm/{name.partition('.')[0]}.{tag}" if repository == "timm/" else repository,
            needs_config=False,  # timm's own download leaves it out
        )
        source = {"file": str(folder.fetch() / "model.safetensors")}
    return timm.create_model(
        name,
        pretrained=pretrained,
        pretrained_cfg_overlay=source,
        features_only=True,
        out_indices=tuple(levels),
    )
