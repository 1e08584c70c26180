"""Fine-tuning several detectors under one budget."""
