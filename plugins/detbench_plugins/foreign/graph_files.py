"""Read an ONNX or OpenVINO file's inputs, outputs and other facts, without running it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import detbench
from detbench.models.card import Stored

# These are the names of operations, in ONNX or in OpenVINO.
INT8_OPERATIONS = ("QuantizeLinear", "QLinearConv", "ConvInteger", "MatMulInteger", "FakeQuantize")
NMS = "NonMaxSuppression"
COMPARISONS = ("Greater", "GreaterOrEqual", "GreaterEqual")
# An operation's type, and for each of its inputs, the value if that is a scalar constant.
Operation = tuple[str, Sequence[float | None]]


class Port(NamedTuple):
    """One input of a graph. A length in its shape is None if the graph takes any."""

    name: str
    dtype: str
    shape: Sequence[int | None]


class GraphFile(NamedTuple):
    """What an exported model's file says about itself."""

    path: Path
    inputs: Sequence[Port]
    outputs: Sequence[str]
    metadata: Mapping[str, Any]
    precision: Stored
    files: Mapping[str, Path]
    """The graph's file and then its weights' files, by the names that they have in a bundle."""
    operations: Sequence[Operation]
    """Its operations, including at least those that could do NMS or apply a threshold."""

    @property
    def description_file(self) -> Path:
        """Return the path of the TOML file in which the user may describe the model."""
        return self.path.with_suffix(".toml")

    @property
    def nms_count(self) -> int:
        return sum(kind == NMS for kind, _ in self.operations)

    @property
    def score_threshold(self) -> float:
        """Return the score below which the graph's own NMS drops boxes, or 0 if it has none.

        The threshold is NMS's fifth input, or else a constant that values are compared with.
        """
        limits = [inputs[4] for kind, inputs in self.operations if kind == NMS and len(inputs) > 4]
        if self.nms_count:
            limits += [inputs[1] for kind, inputs in self.operations if kind in COMPARISONS]
        return max((round(limit, 6) for limit in limits if limit and 0 < limit < 1), default=0)


def read_graph(path: Path) -> GraphFile:
    """Read an .onnx or .xml file, or the only such file in a folder."""
    if path.is_dir():
        files = sorted(path.glob("*.xml")) or sorted(path.glob("*.onnx"))
        if len(files) != 1:
            raise detbench.DetbenchError(f"{path}: holds {len(files)} graphs. Name one.")
        [path] = files
    return _read_openvino(path) if path.suffix.lower() == ".xml" else _read_onnx(path)


def files_of(path: Path) -> list[Path]:
    """List the files that make up a model: its graph, its weights and its exporter's configs.

    The list is empty for a file that is not a model, which loading then reports.
    """
    configs = [*path.parent.glob("*pipeline.json"), *path.parent.glob("infer_cfg.yml")]
    try:
        return [*read_graph(path).files.values(), *configs]
    except detbench.DetbenchError:
        return []


def _read_onnx(path: Path) -> GraphFile:
    """Read an ONNX file, leaving any external weights on disk."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    graph = model.graph
    if not graph.output:
        raise detbench.DetbenchError(f"{path}: not a whole ONNX model")
    files = {"model.onnx": path, **_external_weights(graph, path)}
    weight_names = {tensor.name for tensor in graph.initializer}  # which may be listed as inputs
    inputs = []
    for port in graph.input:
        if port.name not in weight_names:
            tensor_type = port.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            shape = [max(axis.dim_value, 0) or None for axis in tensor_type.shape.dim]
            inputs.append(Port(port.name, str(dtype), shape))
    kernel_types = [tensor.data_type for tensor in graph.initializer if len(tensor.dims) > 1]
    is_mostly_fp16 = 2 * kernel_types.count(onnx.TensorProto.FLOAT16) > len(kernel_types)
    precision: Stored = "fp32"
    if any(node.op_type in INT8_OPERATIONS for node in graph.node):
        precision = "int8"
    elif is_mostly_fp16 or inputs[0].dtype == "float16":
        precision = "fp16"
    outputs = [port.name for port in graph.output]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return GraphFile(path, inputs, outputs, metadata, precision, files, _onnx_operations(graph))


def _external_weights(graph: Any, path: Path) -> dict[str, Path]:
    """Find the files of an ONNX graph's external weights. They must lie within its folder."""
    from onnx.external_data_helper import ExternalDataInfo, uses_external_data

    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute)]
    names = {ExternalDataInfo(tensor).location for tensor in tensors if uses_external_data(tensor)}
    files = {name: path.parent / name for name in sorted(names)}
    for name, file in files.items():
        if Path(name).is_absolute() or ".." in Path(name).parts or not file.is_file():
            raise detbench.DetbenchError(f"{path}: its weights, {name}, do not lie beside it")
    return files


def _onnx_operations(graph: Any) -> list[Operation]:
    """List an ONNX graph's operations, with those in its branches and loops."""
    import onnx
    from onnx.external_data_helper import uses_external_data

    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    scalars = {
        name: float(onnx.numpy_helper.to_array(tensor).item())
        for name, tensor in constants.items()
        if tensor.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
        and math.prod(tensor.dims) == 1
        and not uses_external_data(tensor)
    }
    nested = (node for outer in graph.node for a in outer.attribute for node in a.g.node)
    # A comparison of a difference tests a box's width or height, and is no score threshold.
    differences = {node.output[0] for node in graph.node if node.op_type == "Sub"}
    return [
        (node.op_type, list(map(scalars.get, node.input)))
        for node in (*graph.node, *nested)
        if differences.isdisjoint(node.input[:1])
    ]


def _read_openvino(path: Path) -> GraphFile:
    """Read OpenVINO's .xml file, whose weights are in the .bin file of the same name."""
    import openvino as ov

    try:
        model = ov.Core().read_model(path)
    except RuntimeError:
        raise detbench.DetbenchError(f"{path}: not a whole OpenVINO model and its .bin") from None
    # A port may have several names or none.
    inputs = [
        Port(
            min(port.names, default=f"input{index}"),
            str(port.element_type.to_dtype()),
            [axis.get_length() if axis.is_static else None for axis in port.partial_shape],
        )
        for index, port in enumerate(model.inputs)
    ]
    outputs = [min(port.names, default=f"output{n}") for n, port in enumerate(model.outputs)]
    is_int8 = any(op.get_type_name() in INT8_OPERATIONS for op in model.get_ops())
    files = {"model.xml": path, "model.bin": path.with_suffix(".bin")}
    operations = [
        (op.get_type_name(), [_openvino_scalar(port.get_node()) for port in op.input_values()])
        for op in model.get_ops()
        if op.get_type_name() in (NMS, *COMPARISONS)
    ]
    return GraphFile(path, inputs, outputs, {}, "int8" if is_int8 else "fp32", files, operations)


def _openvino_scalar(op: Any) -> float | None:
    """Return an operation's value if it is a scalar constant."""
    if op.get_type_name() == "Convert":  # constants may be stored in fp16
        return _openvino_scalar(op.input_value(0).get_node())
    is_scalar = op.get_type_name() == "Constant" and math.prod(op.shape) == 1
    return float(op.get_vector()[0]) if is_scalar else None
