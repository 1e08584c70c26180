"""Fine-tune DETR and its relatives, with the losses that transformers has for them."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch

import detbench
from detbench_plugins.detectors.transformers import load
from detbench_plugins.detectors.transformers_models import (
    box_reference_sizes,
    from_config,
    process_images,
    restore,
    set_backbone,
    set_input_size,
)
from detbench_plugins.pytorch.examples import Example
from detbench_plugins.pytorch.training_loop import Trainee, fit, take_what_fits

CLASS_LAYERS = ("class_labels_classifier", "class_embed", "enc_score_head")


def train(name: str, job: detbench.TrainingJob) -> Path:
    """Train a model, and return the folder where `save_pretrained` wrote the best checkpoint.

    If the job has starting weights, they are copied into a new model with the dataset's classes.
    """
    original, processor = restore(name, job.start)
    set_input_size(original, processor, job.start.size)
    config = deepcopy(original.config)
    config.id2label = dict(enumerate(job.start.class_names))
    config.label2id = {class_name: label for label, class_name in config.id2label.items()}
    config.auxiliary_loss = True  # a loss at every decoder layer, as in the papers
    timm_model = set_backbone(name, config, job.backbone, pretrained=True) if job.backbone else None
    if not job.start.weights and hasattr(config, "freeze_backbone_batch_norms"):
        config.freeze_backbone_batch_norms = False
    model = from_config(config, job.seed)
    if timm_model is not None:
        model.model.backbone.model._backbone.load_state_dict(timm_model.state_dict())
    if job.start.weights:
        take_what_fits(model, original, CLASS_LAYERS)
    device = torch.device(job.start.device)

    def loss(examples: Sequence[Example]) -> torch.Tensor:
        images = [example.image for example in examples]
        inputs = process_images(processor, images, device)
        sizes = box_reference_sizes(model, processor, inputs, images)
        labels = []
        for example, size_wh in zip(examples, sizes, strict=True):
            boxes = detbench.boxes.xyxy_to_cxcywh(example.xyxy) / torch.tensor(size_wh * 2)
            labels.append({"class_labels": example.labels.to(device), "boxes": boxes.to(device)})
        total: torch.Tensor = model(**inputs, labels=labels).loss
        return total

    def save(folder: Path) -> None:
        # Training keeps the weights channels-last, and safetensors takes only contiguous tensors.
        state = {key: tensor.contiguous() for key, tensor in model.state_dict().items()}
        model.save_pretrained(folder, state_dict=state)
        processor.save_pretrained(folder)

    backbone = [parameter for key, parameter in model.named_parameters() if "backbone" in key]
    if not any(parameter.requires_grad for parameter in backbone):
        # transformers' DETR means to freeze only the first stage, but may freeze them all.
        model.model.backbone.requires_grad_()
    trainee = Trainee(
        model=model,
        loss=loss,
        reduced=[model.model.backbone, *filter(None, [getattr(model.model, "encoder", None)])],
        save=save,
        load=partial(load, name),
        learning_rate=1e-4 if job.start.weights else 4e-4,
        slower=backbone if job.start.weights else (),
        clip_norm=0.1,  # as in DETR (Carion et al. 2020)
        suffix="",
    )
    return fit(job, trainee)
