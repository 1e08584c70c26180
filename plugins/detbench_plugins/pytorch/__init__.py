"""The code that the PyTorch detectors share. `detbench_plugins.torch_kit` is its public face."""
