"""Fine-tune several detectors under one budget."""
