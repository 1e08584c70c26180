"""One set of random weights under several settings."""

import numpy as np

import detbench
from detbench_plugins.portable.decoding import on_host
from helpers import vendors
from helpers.vendors import IMAGES, SIZE


def loader(name):
    """Save random weights, and return a function that loads them under any settings."""
    weights = vendors.save_any(name)
    return lambda **settings: detbench.load_detector(
        name, weights, **{"size": SIZE, "threads": 1} | settings
    )


def predictions(detector):
    return [detector.predict([image])[0] for image in IMAGES]


def network_outputs(detector):
    [outputs] = detector.forward(detector.preprocess(IMAGES[:1]))
    return on_host(outputs["logits"])[0].flatten()


def assert_close_but_not_equal(reduced, exact):
    ours, theirs = network_outputs(reduced), network_outputs(exact)
    assert np.abs(ours - theirs).max() > 1e-3
    assert np.corrcoef(ours, theirs)[0, 1] > 0.9
