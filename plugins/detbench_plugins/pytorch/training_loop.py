"""The one training loop: AdamW, warm-up and cosine decay over the budget, and averaged weights."""

import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import detbench
from detbench_plugins.cpu import has_bf16
from detbench_plugins.pytorch.detector import require_device
from detbench_plugins.pytorch.examples import Example, Examples, check_box_sizes

WARM_UP, LAST_RATE = 0.05, 0.02  # shares of the budget and of the learning rate
CHECKS = (0.4, 0.6, 0.8, 1.0)  # the shares of the budget at which it is validated
AVERAGED = 0.1  # the share of the steps so far that the averaged weights mostly come from
BETAS = (0.8, 0.95)  # a fine-tuning is over before AdamW's usual 0.999 has forgotten its start
SAVE_EVERY_S = 60


@dataclass(frozen=True, kw_only=True)
class Trainee:
    """What the loop needs of a model."""

    model: nn.Module
    prepare: Callable[[Sequence[Example]], Any] = list
    """Work on a batch that needs no model. It is done ahead, in another thread."""
    loss: Callable[[Any], Tensor]
    reduced: Iterable[nn.Module] = ()
    """The parts to run in half precision, where the hardware has it. Losses stay in fp32."""
    on_progress: Callable[[float], None] = lambda spent: None
    save: Callable[[Path], None]
    load: Callable[[detbench.LoadOptions], detbench.Detector]
    learning_rate: float
    slower: Sequence[nn.Parameter] = ()
    """Pretrained parameters that learn at a tenth of the rate."""
    clip_norm: float = 10.0
    suffix: str = ".safetensors"
    """Empty if `save` writes a folder."""


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    validations: int = 0
    best_ap: float = -1.0
    losses: list[float] = field(default_factory=list)


def fit(job: detbench.TrainingJob, trainee: Trainee) -> Path:
    """Train until the budget is spent, and return the checkpoint that did best on validation."""
    check_box_sizes(job)
    if job.start.threads:
        torch.set_num_threads(job.start.threads)
    device = require_device(job.start.device)
    model = trainee.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    half = half_precision(device)
    for module in trainee.reduced if half else ():
        module.forward = partial(_in_half_precision, module.forward, device.type, half)
    optimizer, average, progress = _optimizer(trainee), _Average(model), Progress()
    scaler = torch.amp.GradScaler(device.type, enabled=half == torch.float16)
    parts: dict[str, Any] = {
        "model": model,
        "optimizer": optimizer,
        "average": average,
        "scaler": scaler,
    }
    if (resume_file := job.folder / "resume.pt").exists():
        saved = torch.load(resume_file, "cpu", weights_only=True)
        for name in parts.keys() & saved.keys():
            parts[name].load_state_dict(saved[name])
        progress = Progress(**saved["progress"])
        if "average" not in saved:  # 0.1 kept none, and validated more often
            average.update(1.0)
            progress.validations = 0
    examples = Examples(job)

    def spent(ahead: int = 0) -> float:
        steps = progress.steps + ahead
        by_epochs = steps / (job.epochs * examples.per_epoch) if job.epochs else 0.0
        return max(by_epochs, progress.seconds / (60 * job.minutes) if job.minutes else 0.0)

    def prepared(step: int, share: float) -> Any:
        return trainee.prepare(examples.batch(step, share))

    best, saved_at = job.folder / f"best{trainee.suffix}", progress.seconds
    with ThreadPoolExecutor(1) as loader:
        upcoming = loader.submit(prepared, progress.steps, spent())
        while progress.validations < len(CHECKS):
            started, batch = time.perf_counter(), upcoming.result()
            upcoming = loader.submit(prepared, progress.steps + 1, spent(ahead=1))
            _set_rates(optimizer, spent())
            trainee.on_progress(spent())
            torch.manual_seed(job.seed * 1_000_003 + progress.steps)  # a resumed job draws the same
            loss = _step(trainee, batch, optimizer, scaler)
            progress.steps += 1
            average.update(min(1.0, 1 / (AVERAGED * progress.steps)))
            progress.losses = [*progress.losses[-19:], loss.item()]  # which waits for the GPU
            progress.seconds += time.perf_counter() - started
            if not math.isfinite(progress.losses[-1]):
                raise detbench.DetbenchError(
                    f"The loss became {loss.item()} at step {progress.steps}"
                )

            due = sum(spent() >= share for share in CHECKS)
            if validate := due > progress.validations:
                progress.validations = due
                with average.in_the_model():
                    progress.best_ap = _keep_if_best(job, trainee, best, progress.best_ap)
            if validate or progress.seconds - saved_at > SAVE_EVERY_S:
                state = {name: part.state_dict() for name, part in parts.items()}
                with detbench.replacing(resume_file) as scratch, open(scratch, "wb") as file:
                    torch.save(state | {"progress": asdict(progress)}, file)
                saved_at = progress.seconds
            job.report(min(spent(), 1), _status(progress, examples.per_epoch))
    resume_file.unlink()
    return best


def _status(progress: Progress, per_epoch: int) -> str:
    status = f"epoch {progress.steps / per_epoch:.1f}, loss {np.mean(progress.losses):.3f}"
    return (
        f"{status}, best val AP {100 * progress.best_ap:.1f}" if progress.best_ap >= 0 else status
    )


def _step(trainee: Trainee, batch: Any, optimizer: torch.optim.Optimizer, scaler: Any) -> Tensor:
    trainee.model.train()
    loss = trainee.loss(batch)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(trainee.model.parameters(), trainee.clip_norm, foreach=True)
    # On a CPU, bf16 convolutions over a 1 x 1 map now and then give gradients that are not finite.
    if scaler.is_enabled() or norm.isfinite():
        scaler.step(optimizer)
    scaler.update()
    return loss


def half_precision(device: torch.device) -> torch.dtype | None:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    return torch.bfloat16 if has_bf16() else None


def _in_half_precision(forward: Any, device: str, half: Any, *inputs: Any, **named: Any) -> Any:
    with torch.autocast(device, half):
        outputs = forward(*inputs, **named)
    return tree_map_only(Tensor, lambda t: t.float() if t.dtype == half else t, outputs)


class _Average:
    """A running mean of the weights, and of the batch norms' statistics."""

    def __init__(self, model: nn.Module) -> None:
        distinct = {id(t): t.data for t in (*model.parameters(), *model.buffers())}
        self._live = [tensor for tensor in distinct.values() if tensor.is_floating_point()]
        self._live = [tensor for tensor in self._live if tensor.isfinite().all()]
        self._mean = [tensor.clone() for tensor in self._live]

    def update(self, weight: float) -> None:
        torch._foreach_lerp_(self._mean, self._live, weight)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        own = [tensor.clone() for tensor in self._live]
        torch._foreach_copy_(self._live, self._mean)
        yield
        torch._foreach_copy_(self._live, own)

    def state_dict(self) -> dict[str, list[Tensor]]:
        return {"mean": self._mean}

    def load_state_dict(self, state: dict[str, list[Tensor]]) -> None:
        for mean, saved in zip(self._mean, state["mean"], strict=True):
            mean.copy_(saved)


def _optimizer(trainee: Trainee) -> torch.optim.Optimizer:
    slower = {id(parameter) for parameter in trainee.slower}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in trainee.model.parameters():
        if parameter.requires_grad:
            peak = trainee.learning_rate * (0.1 if id(parameter) in slower else 1)
            decay = 0.01 if parameter.ndim > 1 else 0.0
            groups.setdefault((peak, decay), []).append(parameter)
    listed = [
        {"params": parameters, "peak": peak, "weight_decay": decay}
        for (peak, decay), parameters in groups.items()
    ]
    return torch.optim.AdamW(listed, betas=BETAS, fused=True)


def _set_rates(optimizer: torch.optim.Optimizer, spent: float) -> None:
    share = min(1.0, 0.05 + spent / WARM_UP) * max(LAST_RATE, (1 + math.cos(math.pi * spent)) / 2)
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * share


def _keep_if_best(job: detbench.TrainingJob, trainee: Trainee, best: Path, best_ap: float) -> float:
    """Validate what was written to disk, since that is what the user will load."""
    latest = job.folder / f"latest{trainee.suffix}"
    trainee.save(latest)
    ap = job.validate(trainee.load(replace(job.start, weights=latest, published=False)))
    if ap >= best_ap and latest.is_dir():
        best.mkdir(exist_ok=True)
        for file in latest.iterdir():
            file.replace(best / file.name)
    elif ap >= best_ap:
        latest.replace(best)
    shutil.rmtree(latest) if latest.is_dir() else latest.unlink(missing_ok=True)
    return max(ap, best_ap)


def take_what_fits(model: nn.Module, source: nn.Module, fresh: Sequence[str]) -> None:
    """Copy a trained model's tensors, except in layers whose names hold a word of `fresh`."""
    target = model.state_dict()
    fitting = {
        name: tensor
        for name, tensor in source.state_dict().items()
        if name in target
        and target[name].shape == tensor.shape
        and not any(w in name for w in fresh)
    }
    model.load_state_dict(fitting, strict=False)
