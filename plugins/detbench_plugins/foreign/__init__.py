"""This package runs ONNX and OpenVINO files that other tools exported.

Such a file does not say how to prepare its input or read its outputs, so we work that out as a
`Description` (description.py), and build the `ModelCard` from it. inference.py is the entry point.
"""
