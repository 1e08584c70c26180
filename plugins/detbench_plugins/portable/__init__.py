"""Run a model from its card in NumPy, without torch: resizing, decoding, saving and loading."""
