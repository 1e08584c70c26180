"""Fine-tune DETR and its relatives."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch

import detbench
from detbench_plugins.detectors.transformers_loading import load
from detbench_plugins.detectors.transformers_models import (
    box_frames,
    from_config,
    put_on_backbone,
    restore,
    set_input_size,
)
from detbench_plugins.pytorch.detector import as_planes
from detbench_plugins.pytorch.examples import Example
from detbench_plugins.pytorch.training_loop import Trainee, fit, take_what_fits

CLASS_LAYERS = ("class_labels_classifier", "class_embed", "enc_score_head")


def train(name: str, job: detbench.TrainingJob) -> Path:
    start, processor = restore(name, job.start)
    set_input_size(start, processor, job.start.size)
    config = deepcopy(start.config)
    config.id2label = dict(enumerate(job.start.class_names))
    config.label2id = {class_name: label for label, class_name in config.id2label.items()}
    config.auxiliary_loss = True  # a loss at every decoder layer, as in the papers
    trunk = put_on_backbone(name, config, job.backbone, True) if job.backbone else None
    if not job.start.weights and hasattr(config, "freeze_backbone_batch_norms"):
        config.freeze_backbone_batch_norms = False
    model = from_config(config, job.seed)
    if trunk is not None:
        model.model.backbone.model._backbone.load_state_dict(trunk.state_dict())
    if job.start.weights:
        take_what_fits(model, start, CLASS_LAYERS)
    device = torch.device(job.start.device)

    def loss(examples: Sequence[Example]) -> torch.Tensor:
        images = [example.image for example in examples]
        inputs = processor(
            images=[as_planes(image, device) for image in images],
            input_data_format="channels_first",
            return_tensors="pt",
        )
        labels = []
        for example, frame in zip(
            examples, box_frames(model, processor, inputs, images), strict=True
        ):
            boxes = detbench.boxes.xyxy_to_cxcywh(example.xyxy) / torch.tensor(frame * 2)
            labels.append({"class_labels": example.labels.to(device), "boxes": boxes.to(device)})
        total: torch.Tensor = model(**inputs, labels=labels).loss
        return total

    def save(folder: Path) -> None:
        model.save_pretrained(
            folder, state_dict={k: v.contiguous() for k, v in model.state_dict().items()}
        )
        processor.save_pretrained(folder)

    backbone = [parameter for key, parameter in model.named_parameters() if "backbone" in key]
    if not any(parameter.requires_grad for parameter in backbone):
        model.model.backbone.requires_grad_()  # DETR means to freeze only its first stage
    trainee = Trainee(
        model=model,
        loss=loss,
        reduced=[model.model.backbone, *filter(None, [getattr(model.model, "encoder", None)])],
        save=save,
        load=partial(load, name),
        learning_rate=1e-4 if job.start.weights else 4e-4,
        slower=backbone if job.start.weights else (),
        clip_norm=0.1,
        suffix="",
    )
    return fit(job, trainee)
