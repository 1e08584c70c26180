"""What an ONNX or OpenVINO file says of itself."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import detbench
from detbench.models.card import Stored

INT8_OPERATIONS = ("QuantizeLinear", "QLinearConv", "ConvInteger", "MatMulInteger", "FakeQuantize")
NMS, COMPARISONS = "NonMaxSuppression", ("Greater", "GreaterOrEqual", "GreaterEqual")


class Port(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int | None]


class GraphFile(NamedTuple):
    path: Path
    inputs: Sequence[Port]
    outputs: Sequence[str]
    metadata: Mapping[str, Any]
    stored: Stored
    files: Mapping[str, Path]
    """The graph and its tensors, by their paths from its folder."""
    threshold: float
    """The score below which its own NMS drops boxes, or 0."""
    nms_count: int
    """How many NMS operations it has."""


def graph_in(path: Path) -> Path:
    """The file itself, or a folder's one graph."""
    if not path.is_dir():
        return path
    found = sorted(path.glob("*.xml")) or sorted(path.glob("*.onnx"))
    if len(found) != 1:
        raise detbench.DetbenchError(f"{path}: holds {len(found)} graphs. Name one.")
    return found[0]


def read_graph(path: Path) -> GraphFile:
    file = graph_in(path)
    return _read_openvino(file) if file.suffix.lower() == ".xml" else _read_onnx(file)


def files_of(path: Path) -> list[Path]:
    """None for a file that is no model, which loading then reports."""
    configs = [*path.parent.glob("*pipeline.json"), *path.parent.glob("infer_cfg.yml")]
    try:
        return [*read_graph(path).files.values(), *configs]
    except detbench.DetbenchError:
        return []


def _threshold(operations: Sequence[tuple[str, Sequence[float | None]]]) -> float:
    """From each operation's kind and, for those of its inputs that are one number, that number."""
    limits = [numbers[4] for kind, numbers in operations if kind == NMS and len(numbers) > 4]
    if any(kind == NMS for kind, _ in operations):
        limits += [numbers[1] for kind, numbers in operations if kind in COMPARISONS]
    return max((round(limit, 6) for limit in limits if limit and 0 < limit < 1), default=0)


def _read_onnx(path: Path) -> GraphFile:
    import onnx
    from google.protobuf.message import DecodeError
    from onnx.external_data_helper import ExternalDataInfo, uses_external_data

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    graph = model.graph
    if not graph.output:
        raise detbench.DetbenchError(f"{path}: not a whole ONNX model")
    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute)]
    external = {
        ExternalDataInfo(tensor).location for tensor in tensors if uses_external_data(tensor)
    }
    for name in external:
        if (
            Path(name).is_absolute()
            or ".." in Path(name).parts
            or not (path.parent / name).is_file()
        ):
            raise detbench.DetbenchError(f"{path}: its weights, {name}, do not lie beside it")
    constants, inputs = {tensor.name for tensor in graph.initializer}, []
    for port in graph.input:
        if port.name not in constants:
            kind = port.type.tensor_type
            shape = [max(side.dim_value, 0) or None for side in kind.shape.dim]
            inputs.append(
                Port(port.name, str(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)), shape)
            )
    kernels = [tensor.data_type for tensor in graph.initializer if len(tensor.dims) > 1]
    stored: Stored = "fp32"
    if any(node.op_type in INT8_OPERATIONS for node in graph.node):
        stored = "int8"
    elif 2 * kernels.count(onnx.TensorProto.FLOAT16) > len(kernels) or inputs[0].dtype == "float16":
        stored = "fp16"
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    files = {"model.onnx": path, **{name: path.parent / name for name in sorted(external)}}
    named = {tensor.name: tensor for tensor in graph.initializer}
    named |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    numbers = {
        name: float(onnx.numpy_helper.to_array(tensor).item())
        for name, tensor in named.items()
        if tensor.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
        and math.prod(tensor.dims) == 1
        and not uses_external_data(tensor)
    }
    branches = (node for outer in graph.node for a in outer.attribute for node in a.g.node)
    sides = {node.output[0] for node in graph.node if node.op_type == "Sub"}  # of boxes; no scores
    nodes = [node for node in (*graph.node, *branches) if sides.isdisjoint(node.input[:1])]
    threshold = _threshold([(node.op_type, list(map(numbers.get, node.input))) for node in nodes])
    outputs = [port.name for port in graph.output]
    nms_count = sum(node.op_type == NMS for node in nodes)
    return GraphFile(path, inputs, outputs, metadata, stored, files, threshold, nms_count)


def _read_openvino(path: Path) -> GraphFile:
    import openvino as ov

    try:
        model = ov.Core().read_model(path)
    except RuntimeError:
        raise detbench.DetbenchError(f"{path}: not a whole OpenVINO model and its .bin") from None
    inputs = [
        Port(
            next(iter(sorted(port.names)), f"input{index}"),
            str(port.element_type.to_dtype()),
            [side.get_length() if side.is_static else None for side in port.partial_shape],
        )
        for index, port in enumerate(model.inputs)
    ]
    outputs = [min(port.names, default=f"output{n}") for n, port in enumerate(model.outputs)]
    is_int8 = any(op.get_type_name() in INT8_OPERATIONS for op in model.get_ops())
    files = {"model.xml": path, "model.bin": path.with_suffix(".bin")}
    threshold = _threshold(
        [
            (op.get_type_name(), [_number(port.get_node()) for port in op.input_values()])
            for op in model.get_ops()
            if op.get_type_name() in (NMS, *COMPARISONS)
        ]
    )
    nms_count = sum(op.get_type_name() == NMS for op in model.get_ops())
    stored: Stored = "int8" if is_int8 else "fp32"
    return GraphFile(path, inputs, outputs, {}, stored, files, threshold, nms_count)


def _number(op: Any) -> float | None:
    if op.get_type_name() == "Convert":  # as of weights that are stored in fp16
        return _number(op.input_value(0).get_node())
    is_number = op.get_type_name() == "Constant" and math.prod(op.shape) == 1
    return float(op.get_vector()[0]) if is_number else None
