"""Read and write checkpoints: a model's tensors, and the facts that are needed to rebuild it.

Reading a checkpoint never runs code from the file.
"""

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import safetensors
import safetensors.torch
from torch import Tensor, nn

import detbench
from detbench_plugins.pytorch.detector import seeded
from detbench_plugins.pytorch.pickles import choose_copy, flat_tensors, read_pickle

State = dict[str, Tensor]


class CheckpointInfo(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """How to rebuild a model. It is in a safetensors file's metadata, or in TOML beside a file."""

    class_names: list[str] = []
    architecture: str = ""
    size: int | None = None
    """The longer side of the input that the model was trained at, in pixels."""
    backbone: str | None = None
    """The name of a timm model."""
    batch_norm_eps: float | None = None
    layout: dict[str, Any] = {}
    """Whatever else the family needs, such as anchors."""


class Checkpoint(NamedTuple):
    """The contents of a checkpoint file."""

    state: State
    info: CheckpointInfo
    training_arguments: dict[str, Any]
    """The arguments of torchvision's own training script, if that wrote the file."""
    notes: list[str]
    """What the user should be told about how the file was read."""


def save_checkpoint(model: nn.Module, info: CheckpointInfo, path: Path) -> None:
    """Write a model's state dict as a safetensors file, with `info` in its metadata."""
    state = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
    metadata = {"detbench": msgspec.json.encode(info).decode()}
    detbench.write_file(path, safetensors.torch.save(state, metadata))


def read_checkpoint(path: Path, landmark: str = "", which: str | None = None) -> Checkpoint:
    """Read a safetensors file, or a state dict that torch saved under any keys and prefixes.

    `landmark` is the name of a tensor that the model is known to have. Whatever precedes that name
    in the file, such as `ema.module.`, is the prefix of one copy of the model, and is stripped.
    `which` chooses among several copies. A TOML file of the same stem overrides the file's `info`.
    """
    if path.is_dir():
        raise detbench.DetbenchError(f"{path}: is a folder; give the checkpoint file in it")
    try:
        saved, info = _read_file(path)
    except (safetensors.SafetensorError, RuntimeError, EOFError, ValueError, LookupError):
        raise detbench.DetbenchError(f"{path}: not a whole torch or safetensors file") from None
    state = dict(flat_tensors(saved))
    notes: list[str] = []
    prefixes = [key.removesuffix(landmark) for key in state if landmark and key.endswith(landmark)]
    if prefixes:
        prefix, notes = choose_copy(prefixes, which, path)
        # Another copy may be nested in the chosen one, as "ema." is in "".
        longer_prefixes = tuple(other for other in prefixes if len(other) > len(prefix))
        state = {
            key.removeprefix(prefix): tensor
            for key, tensor in state.items()
            if key.startswith(prefix) and not key.startswith(longer_prefixes)
        }
    if (sidecar := path.with_suffix(".toml")).is_file():
        overrides = msgspec.to_builtins(detbench.read_record(sidecar, CheckpointInfo))
        info = msgspec.structs.replace(info, **overrides)
    arguments = getattr(saved.get("args"), "state", None)  # of a stand-in for argparse.Namespace
    return Checkpoint(state, info, arguments if isinstance(arguments, dict) else {}, notes)


def _read_file(path: Path) -> tuple[dict[str, Any], CheckpointInfo]:
    """Return the dictionary that a file holds, and what the file says about its model."""
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("detbench", "{}")
        return safetensors.torch.load_file(path), msgspec.json.decode(text, type=CheckpointInfo)
    saved = read_pickle(path)
    names = saved.get("class_names") or saved.get("names", [])
    if isinstance(names, dict):
        names = [names[label] for label in sorted(names, key=int)]
    return saved, CheckpointInfo(msgspec.convert(names, list[str]))


def load_network(
    name: str, build: Callable[[int], nn.Module], options: detbench.LoadOptions
) -> tuple[nn.Module, CheckpointInfo]:
    """Build a network with `build(class_count)`, and load `options.weights` into it.

    Without weights, the network is random and has the dataset's classes. `name` is the detector's
    name, for errors. In the info that is returned, `options.size` replaces the trained size.
    """
    state = None
    info = CheckpointInfo(list(options.class_names or detbench.COCO_CLASSES))
    if options.weights:
        state, info, *_ = read_checkpoint(options.weights)
        require_names(options.weights, None, info.class_names)
    with seeded():
        network = build(len(info.class_names))
    if state is not None:
        load_state(network, state, options.weights, name)
    info.size = options.size or info.size
    return network, info


def require_names(path: Path, slots: int | None, names: Sequence[str]) -> None:
    """Refuse a checkpoint that lacks a name for each class slot. `None` accepts any but zero."""
    if len(names) != slots and not (slots is None and names):
        found = f"{len(names)} class names" if names else "no class names"
        if slots is not None:
            found = f"{slots} class slots and {found}"
        raise detbench.DetbenchError(
            f"{path}: has {found}. Name them in label order, in "
            f'{path.with_suffix(".toml")}, as class_names = ["cat", "dog"]'
        )


def load_state(model: nn.Module, state: State, source: object, architecture: str) -> None:
    """Load a state dict strictly. An error names `source`, `architecture` and the bad tensor."""
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = first_line(str(error).partition("\n")[2])
        raise detbench.DetbenchError(f"{source}: does not fit {architecture}. {cause}") from None


def first_line(message: str) -> str:
    """Return the start of a library's long error message, cut between words."""
    return textwrap.shorten(message.strip().partition("\n")[0], 200, placeholder=" ...")


def timm_backbone(name: str, levels: Sequence[int], pretrained: bool = False) -> Any:
    """Build a timm model that returns the feature maps at `levels`, where -1 is the coarsest."""
    import timm

    from detbench_plugins.hub import HubModel

    # A name such as `hf-hub:...` in someone's checkpoint would reach the network.
    if not timm.is_model(name):
        raise detbench.DetbenchError(f"timm has no model {name!r}. Try resnet18.a1_in1k.")
    weights_source = {}
    if pretrained:
        config = timm.get_pretrained_cfg(name)
        repository = config.hf_hub_id
        if repository == "timm/":  # timm's shorthand for a repository that is named after the model
            repository = f"timm/{name.partition('.')[0]}.{config.tag}"
        # timm's own download leaves config.json out of the cache.
        folder = HubModel(repository, needs_config=False).fetch()
        weights_source = {"file": str(folder / "model.safetensors")}
    return timm.create_model(
        name,
        pretrained=pretrained,
        pretrained_cfg_overlay=weights_source,
        features_only=True,
        out_indices=tuple(levels),
    )
