"""The one training loop: AdamW, warm-up and cosine decay over the budget, and random flips."""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import detbench
from detbench_plugins.pytorch.detector import require_device

WARM_UP, LAST_RATE = 0.05, 0.02  # shares of the budget and of the learning rate
VALIDATIONS = 6
SAVE_EVERY_S = 60


class Example(NamedTuple):
    image: detbench.Pixels
    xyxy: Tensor
    labels: Tensor


@dataclass(frozen=True, kw_only=True)
class Trainee:
    """What the loop needs of a model."""

    model: nn.Module
    loss: Callable[[Sequence[Example]], Tensor]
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
    if job.start.threads:
        torch.set_num_threads(job.start.threads)
    model = trainee.model.to(require_device(job.start.device), memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = _optimizer(trainee)
    progress, resume_file = Progress(), job.folder / "resume.pt"
    if resume_file.exists():
        saved = torch.load(resume_file, "cpu", weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        progress = Progress(**saved["progress"])
    per_epoch = max(1, len(job.train) // job.batch)

    def spent() -> float:
        by_epochs = progress.steps / (job.epochs * per_epoch) if job.epochs else 0.0
        return max(by_epochs, progress.seconds / (60 * job.minutes) if job.minutes else 0.0)

    best, saved_at = job.folder / f"best{trainee.suffix}", progress.seconds
    while progress.validations < VALIDATIONS:
        started = time.perf_counter()
        _set_rates(optimizer, spent())
        torch.manual_seed(job.seed * 1_000_003 + progress.steps)  # a resumed job draws the same
        model.train()
        loss = trainee.loss(_batch(job, *divmod(progress.steps, per_epoch)))
        if not loss.isfinite():
            raise detbench.DetbenchError(f"The loss became {loss.item()} at step {progress.steps}")
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), trainee.clip_norm)
        optimizer.step()
        progress.steps += 1
        progress.seconds += time.perf_counter() - started
        progress.losses = [*progress.losses[-19:], loss.item()]

        due = min(int(spent() * VALIDATIONS), VALIDATIONS)
        if validate := due > progress.validations:
            progress.validations = due
            progress.best_ap = _keep_if_best(job, trainee, best, progress.best_ap)
        if validate or progress.seconds - saved_at > SAVE_EVERY_S:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            with detbench.replacing(resume_file) as scratch, open(scratch, "wb") as file:
                torch.save(state | {"progress": asdict(progress)}, file)
            saved_at = progress.seconds
        status = f"epoch {progress.steps / per_epoch:.1f}, loss {np.mean(progress.losses):.3f}"
        if progress.best_ap >= 0:
            status += f", best val AP {100 * progress.best_ap:.1f}"
        job.report(min(spent(), 1), status)
    resume_file.unlink()
    return best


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
    return torch.optim.AdamW(listed, fused=True)


def _set_rates(optimizer: torch.optim.Optimizer, spent: float) -> None:
    share = min(1.0, 0.05 + spent / WARM_UP) * max(LAST_RATE, (1 + math.cos(math.pi * spent)) / 2)
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * share


def _batch(job: detbench.TrainingJob, epoch: int, step: int) -> list[Example]:
    random = np.random.default_rng([job.seed, epoch])
    order, flips = random.permutation(len(job.train)), random.random(len(job.train)) < 0.5
    objects, examples = job.train.objects, []
    for position in order[step * job.batch : (step + 1) * job.batch]:
        image = detbench.read_image(job.train.path_of(position))
        height, width = image.shape[:2]
        labelled = objects.take(np.flatnonzero((objects.image == position) & ~objects.crowd))
        xyxy = detbench.boxes.xywh_to_xyxy(labelled.xywh).clip(0, [width, height] * 2)
        if flips[position]:
            image, xyxy = (
                image[:, ::-1].copy(),
                xyxy[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0] * 2,
            )
        sized = (xyxy[:, 2:] - xyxy[:, :2] >= 1).all(1)
        boxes, labels = (
            torch.tensor(xyxy[sized]).float(),
            torch.tensor(labelled.label[sized]).long(),
        )
        examples.append(Example(image, boxes, labels))
    return examples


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
