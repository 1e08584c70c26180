"""What a detector is and how one is loaded: plugin contracts, settings and the model card."""
