"""Remove the annotations in which exporters record the paths of the machine that they ran on.

Every tool has its own keys for them, so all annotations go except the licence and the author.
Nothing that a runtime computes with is changed.
"""

import importlib.util
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree import ElementTree

KEPT_ONNX_KEYS = ("license", "licence", "author")
OPENVINO_MODEL_ANNOTATIONS = ("rt_info", "meta_data", "quantization_parameters")


def scrubbed(file: Path) -> bytes | None:
    """Return a graph file without its annotations, or `None` if it can be copied as it is."""
    suffix = file.suffix.lower()
    if suffix == ".xml":
        return _scrubbed_openvino(file)
    # Exporting or importing a graph needs onnx. Without it, the file came from a bundle.
    if suffix == ".onnx" and importlib.util.find_spec("onnx"):
        return _scrubbed_onnx(file)
    return None


def _scrubbed_onnx(file: Path) -> bytes | None:
    import onnx

    model = onnx.load(file, format="protobuf", load_external_data=False)
    is_changed = False
    for part in _messages_in(model):
        if getattr(part, "doc_string", ""):
            part.ClearField("doc_string")
            is_changed = True
        for entry in list(getattr(part, "metadata_props", ())):
            if entry.key not in KEPT_ONNX_KEYS:
                part.metadata_props.remove(entry)
                is_changed = True
        if isinstance(part, onnx.GraphProto) and part.name != PureWindowsPath(part.name).name:
            part.name = "graph"
            is_changed = True
    return bytes(model.SerializeToString()) if is_changed else None


def _messages_in(message: Any) -> Iterator[Any]:
    """Yield a protobuf message and all that it holds: nodes, subgraphs, functions and tensors."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None or field.message_type.name == "TypeProto":
            continue
        value = getattr(message, field.name)
        if not hasattr(value, "DESCRIPTOR"):  # a repeated field
            for child in value:
                yield from _messages_in(child)
        elif message.HasField(field.name):
            yield from _messages_in(value)


def _scrubbed_openvino(file: Path) -> bytes:
    root = ElementTree.parse(file).getroot()
    root.set("name", "graph")
    for parent in list(root.iter()):
        is_model = parent.find("layers") is not None
        for child in list(parent):
            # The rest of a layer's own rt_info tells the runtime how to compile it.
            if child.tag == "user_data" or (is_model and child.tag in OPENVINO_MODEL_ANNOTATIONS):
                parent.remove(child)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))
