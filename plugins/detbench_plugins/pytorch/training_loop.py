"""The training loop of every PyTorch detector.

It uses AdamW with a linear warm-up and cosine decay, and validates a moving average of the weights.
The budget is the job's epochs or minutes, whichever runs out first. Schedules follow the share of
the budget that is spent, from 0 to 1.
"""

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
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils._pytree import tree_map_only

import detbench
from detbench_plugins.cpu import has_bf16
from detbench_plugins.pytorch.checkpoints import CheckpointInfo, load_network
from detbench_plugins.pytorch.detector import require_device, seeded
from detbench_plugins.pytorch.examples import Example, Examples, check_box_sizes

# Set by judgement: the learning rate warms up over about this first share of the budget.
WARM_UP_BUDGET_SHARE = 0.05
# Set by judgement: the warm-up starts at this share of the peak learning rate.
FIRST_RATE_SHARE = 0.05
LAST_RATE_SHARE = 0.02  # Set by judgement: the decay ends at this share of the peak learning rate.
# Set by judgement: the model is validated when these shares of the budget are spent.
VALIDATION_BUDGET_SHARES = (0.4, 0.6, 0.8, 1.0)
# Set by judgement: the average mostly comes from this last share of the steps.
AVERAGED_STEP_SHARE = 0.1
# Set by judgement: a fine-tuning ends before the usual 0.999 forgets its start.
ADAM_BETAS = (0.8, 0.95)
# Set by judgement: `Trainee.slower` parameters learn at this share of the rate.
SLOWER_RATE_SHARE = 0.1
WEIGHT_DECAY = 0.01  # AdamW's default in torch
# Set by judgement: `resume.pt` is written after this much training, and after each validation.
SAVE_INTERVAL_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Trainee:
    """A model to train, and the functions through which `fit` handles it."""

    model: nn.Module
    prepare: Callable[[Sequence[Example]], Any] = list
    """Turns examples into a batch. It runs ahead in another thread, so must not use the model."""
    loss: Callable[[Any], Tensor]
    """Runs the model on what `prepare` returned, and returns a scalar."""
    reduced: Iterable[nn.Module] = ()
    """The parts to run in half precision, where the hardware has it. Losses stay in fp32."""
    on_progress: Callable[[float], None] = lambda spent: None
    """Is called before each step with the share of the budget that is spent."""
    save: Callable[[Path], None]
    """Writes the model's current weights to a path."""
    load: Callable[[detbench.LoadOptions], detbench.Detector]
    """Loads what `save` wrote as a detector, for validation."""
    learning_rate: float
    """The peak of the schedule."""
    slower: Sequence[nn.Parameter] = ()
    """Pretrained parameters that learn at a tenth of the rate."""
    clip_norm: float = 10.0
    """The largest gradient norm."""
    suffix: str = ".safetensors"
    """The suffix of the file that `save` writes. It is empty if `save` writes a folder."""


@dataclass
class Progress:
    """How far a job has come. It is stored in `resume.pt`."""

    steps: int = 0
    seconds: float = 0.0
    """The time spent on steps, which leaves out validation."""
    validations: int = 0
    best_ap: float = -1.0
    """The best validation AP so far. It is negative until the first validation."""
    losses: list[float] = field(default_factory=list)
    """The losses of the last 20 steps."""


def start_network(
    name: str, build: Callable[[int], nn.Module], job: detbench.TrainingJob
) -> tuple[nn.Module, CheckpointInfo]:
    """Build a network for a job's classes, and return it with the info to save beside it.

    If the job starts from a checkpoint, every tensor whose shape still fits is copied from there.
    That includes the class head if the number of classes is the same, even if their names differ,
    because this function does not know which layers of a plugin's network are its head.
    """
    if job.backbone:
        raise detbench.DetbenchError(f"{name} takes no timm backbone. Give {name}=scratch.")
    with seeded(job.seed):
        network = build(len(job.start.class_names))
    # The info has the input size, with or without weights: the job's, or else the checkpoint's.
    start, start_info = load_network(name, build, job.start)
    if job.start.weights:
        take_what_fits(network, start, [])
    return network, CheckpointInfo(list(job.start.class_names), name, start_info.size)


def take_what_fits(model: nn.Module, source: nn.Module, fresh: Sequence[str]) -> None:
    """Copy the tensors of `source` that match by name and shape into `model`.

    A tensor whose name contains a word of `fresh`, such as a class head's, is not copied.
    """
    target = model.state_dict()
    matching = {
        name: tensor
        for name, tensor in source.state_dict().items()
        if name in target
        and target[name].shape == tensor.shape
        and not any(word in name for word in fresh)
    }
    model.load_state_dict(matching, strict=False)


def fit(job: detbench.TrainingJob, trainee: Trainee) -> Path:
    """Train until the budget is spent, and return the checkpoint with the best validation AP.

    A job that was stopped continues from the `resume.pt` in its folder.
    """
    check_box_sizes(job)
    if job.start.threads:
        torch.set_num_threads(job.start.threads)
    device = require_device(job.start.device)
    model = trainee.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    half_type = _native_half_type(device)
    if half_type:
        for module in trainee.reduced:
            module.forward = partial(_in_half_precision, module.forward, device.type, half_type)
    optimizer = _make_optimizer(trainee)
    average = _WeightAverage(model)
    scaler = torch.amp.GradScaler(device.type, enabled=half_type == torch.float16)
    stateful: dict[str, Any] = {
        "model": model,
        "optimizer": optimizer,
        "average": average,
        "scaler": scaler,
    }
    resume_file = job.folder / "resume.pt"
    progress = _resume(resume_file, stateful) if resume_file.exists() else Progress()
    examples = Examples(job)

    def budget_spent(steps_ahead: int = 0) -> float:
        steps = progress.steps + steps_ahead
        by_epochs = steps / (job.epochs * examples.steps_per_epoch) if job.epochs else 0.0
        by_minutes = progress.seconds / (60 * job.minutes) if job.minutes else 0.0
        return max(by_epochs, by_minutes)

    def prepare_batch(step: int, spent: float) -> Any:
        """Augment and prepare a step's examples. Mosaics stop late in the budget, by `spent`."""
        return trainee.prepare(examples.batch(step, spent))

    best_path = job.folder / f"best{trainee.suffix}"
    saved_at_seconds = progress.seconds
    with ThreadPoolExecutor(1) as loader:
        next_batch = loader.submit(prepare_batch, progress.steps, budget_spent())
        while progress.validations < len(VALIDATION_BUDGET_SHARES):
            started = time.perf_counter()
            batch = next_batch.result()
            next_batch = loader.submit(prepare_batch, progress.steps + 1, budget_spent(1))
            _set_learning_rates(optimizer, budget_spent())
            trainee.on_progress(budget_spent())
            # Seeding each step lets a resumed job draw the same random numbers.
            torch.manual_seed(job.seed * 1_000_003 + progress.steps)
            loss = _step(trainee, batch, optimizer, scaler)
            progress.steps += 1
            # The average's window is a fixed share of the steps so far, so the total need not be
            # known. While that window is under one step, the average just copies the weights.
            average.update(min(1.0, 1 / (AVERAGED_STEP_SHARE * progress.steps)))
            loss_value = loss.item()  # this waits for the GPU, so it comes before the clock is read
            # The status line shows the mean of the last 20 losses.
            progress.losses = [*progress.losses[-19:], loss_value]
            progress.seconds += time.perf_counter() - started
            if not math.isfinite(loss_value):
                raise detbench.DetbenchError(
                    f"The loss became {loss_value} at step {progress.steps}"
                )

            validations_due = sum(budget_spent() >= share for share in VALIDATION_BUDGET_SHARES)
            should_validate = validations_due > progress.validations
            if should_validate:
                progress.validations = validations_due
                with average.swapped_in():
                    progress.best_ap = _keep_if_best(job, trainee, best_path, progress.best_ap)
            if should_validate or progress.seconds - saved_at_seconds > SAVE_INTERVAL_SECONDS:
                state = {name: part.state_dict() for name, part in stateful.items()}
                with detbench.replacing(resume_file) as scratch, open(scratch, "wb") as file:
                    torch.save(state | {"progress": asdict(progress)}, file)
                saved_at_seconds = progress.seconds
            job.report(min(budget_spent(), 1), _status_line(progress, examples.steps_per_epoch))
    # The last status is the one that the table of results shows.
    job.report(1, f"epoch {progress.steps / examples.steps_per_epoch:.1f}")
    resume_file.unlink()
    return best_path


def _resume(file: Path, stateful: dict[str, Any]) -> Progress:
    """Load a stopped job's state into the model, optimizer and so on, and return its progress."""
    saved = torch.load(file, "cpu", weights_only=True)
    for name in stateful.keys() & saved.keys():
        stateful[name].load_state_dict(saved[name])
    progress = Progress(**saved["progress"])
    if "average" not in saved:  # detbench 0.1 kept no average, and validated more often
        stateful["average"].update(1.0)
        progress.validations = 0
    return progress


def _status_line(progress: Progress, steps_per_epoch: int) -> str:
    status = f"epoch {progress.steps / steps_per_epoch:.1f}, loss {np.mean(progress.losses):.3f}"
    if progress.best_ap >= 0:
        status += f", best val AP {100 * progress.best_ap:.1f}"
    return status


def _step(trainee: Trainee, batch: Any, optimizer: torch.optim.Optimizer, scaler: Any) -> Tensor:
    """Take one optimizer step with clipped gradients, and return the loss."""
    trainee.model.train()
    loss = trainee.loss(batch)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(trainee.model.parameters(), trainee.clip_norm, foreach=True)
    # On a CPU, bf16 convolutions over a 1 x 1 map now and then give gradients that are not finite.
    # An enabled scaler skips such a step by itself.
    if scaler.is_enabled() or norm.isfinite():
        scaler.step(optimizer)
    scaler.update()
    return loss


def _native_half_type(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type to train in, or `None` on a CPU without bf16 arithmetic."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    return torch.bfloat16 if has_bf16() else None


def _in_half_precision(forward: Any, device: str, half: Any, *inputs: Any, **named: Any) -> Any:
    """Call `forward` under autocast to the type `half`, and cast its outputs back to fp32."""
    with torch.autocast(device, half):
        outputs = forward(*inputs, **named)
    return tree_map_only(Tensor, lambda t: t.float() if t.dtype == half else t, outputs)


class _WeightAverage:
    """An exponential moving average of a model's weights and batch-norm statistics.

    torch's `AveragedModel` is not used, for two reasons. It turns buffers that hold infinities into
    NaN, and it keeps the average in a copy of the model, which `Trainee.save` would not write.
    """

    def __init__(self, model: nn.Module) -> None:
        # A tensor that is both a parameter and a buffer is listed once. `.data` shares the model's
        # memory, and can be overwritten without autograd.
        distinct = {id(tensor): tensor.data for tensor in (*model.parameters(), *model.buffers())}
        self._live = [t for t in distinct.values() if t.is_floating_point() and t.isfinite().all()]
        self._mean = [tensor.clone() for tensor in self._live]

    def update(self, weight: float) -> None:
        """Move the average towards the model's current weights by the fraction `weight`."""
        get_ema_multi_avg_fn(1 - weight)(self._mean, self._live, None)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model the averaged weights inside the block, and its own again afterwards."""
        backup = [tensor.clone() for tensor in self._live]
        torch._foreach_copy_(self._live, self._mean)
        yield
        torch._foreach_copy_(self._live, backup)

    def state_dict(self) -> dict[str, list[Tensor]]:
        return {"mean": self._mean}

    def load_state_dict(self, state: dict[str, list[Tensor]]) -> None:
        for mean, saved in zip(self._mean, state["mean"], strict=True):
            mean.copy_(saved)


def _make_optimizer(trainee: Trainee) -> torch.optim.Optimizer:
    """Make AdamW. Each group stores its `peak` learning rate. Biases and norms get no decay."""
    slower = {id(parameter) for parameter in trainee.slower}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in trainee.model.parameters():
        if parameter.requires_grad:
            peak = trainee.learning_rate * (SLOWER_RATE_SHARE if id(parameter) in slower else 1)
            decay = WEIGHT_DECAY if parameter.ndim > 1 else 0.0
            groups.setdefault((peak, decay), []).append(parameter)
    parameter_groups = [
        {"params": parameters, "peak": peak, "weight_decay": decay}
        for (peak, decay), parameters in groups.items()
    ]
    return torch.optim.AdamW(parameter_groups, betas=ADAM_BETAS, fused=True)


def _set_learning_rates(optimizer: torch.optim.Optimizer, budget_spent: float) -> None:
    warm_up = min(1.0, FIRST_RATE_SHARE + budget_spent / WARM_UP_BUDGET_SHARE)
    cosine_decay = max(LAST_RATE_SHARE, (1 + math.cos(math.pi * budget_spent)) / 2)
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * (warm_up * cosine_decay)


def _keep_if_best(job: detbench.TrainingJob, trainee: Trainee, best: Path, best_ap: float) -> float:
    """Validate the model, store it as `best` if it ties or beats `best_ap`, and return the best AP.

    The model is saved and loaded again first, because that file is what the user will run.
    """
    latest = job.folder / f"latest{trainee.suffix}"
    trainee.save(latest)
    # These are not the published weights, for which a loader may use special settings, as
    # torchvision's does for batch norm's eps.
    ap = job.validate(trainee.load(replace(job.start, weights=latest, published=False)))
    if latest.is_dir():
        if ap >= best_ap:
            best.mkdir(exist_ok=True)
            for file in latest.iterdir():
                file.replace(best / file.name)
        shutil.rmtree(latest)
    elif ap >= best_ap:
        latest.replace(best)
    else:
        latest.unlink()
    return max(ap, best_ap)
