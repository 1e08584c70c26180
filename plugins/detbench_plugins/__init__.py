"""This package holds the built-in plugins: detectors, runtimes and NMS methods.

They use only detbench's public names, as a third party's plugin would.
"""
