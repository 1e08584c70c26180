"""Fine-tune several detectors on one dataset, with the same limits on epochs or time."""
