"""Fine-tuning: for each library, the few lines that give its own loss to the one loop."""
