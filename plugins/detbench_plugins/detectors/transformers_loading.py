"""Give a transformers model the adapter that suits it."""

import detbench
from detbench_plugins.detectors.open_vocabulary import GroundingDino, OwlVit
from detbench_plugins.detectors.transformers import SetPredictor, TransformersDetector
from detbench_plugins.detectors.transformers_models import restore, set_input_size

ADAPTERS: dict[str, type[TransformersDetector]] = {
    "owlvit": OwlVit,
    "owlv2": OwlVit,
    "grounding-dino": GroundingDino,
}


def load(name: str, options: detbench.LoadOptions) -> TransformersDetector:
    model, processor = restore(name, options)
    set_input_size(model, processor, options.size)
    return ADAPTERS.get(model.config.model_type, SetPredictor)(model, processor, options)
