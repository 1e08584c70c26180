"""The files that an ONNX model keeps its weights in."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data


def external_files(path: Path) -> set[Path]:
    """None for a file that is no ONNX model, which loading then reports."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return set()
    constants = [attribute.t for node in model.graph.node for attribute in node.attribute]
    tensors = filter(uses_external_data, [*model.graph.initializer, *constants])
    return {path.parent / ExternalDataInfo(tensor).location for tensor in tensors}
