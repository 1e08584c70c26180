"""Fine-tuning: one loop, and for each library the few lines that call its own loss."""
