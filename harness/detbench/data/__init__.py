"""Read labels and predictions, match classes by name, and find related images and leaks.

`loading.py` is the entry point for labels. It asks `discovery.py` which format a path has, calls
that format's reader in `formats/`, and has `assembly.py` turn the result into a `Dataset`.
"""
