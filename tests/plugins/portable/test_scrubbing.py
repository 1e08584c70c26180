"""A saved model holds none of the paths that its exporter recorded."""

from pathlib import Path

import numpy as np
import onnx
import openvino as ov
import pytest

import detbench
from helpers.graphs import write_graph
from helpers.scenes import COLOURS

PRIVATE = "/home/ada/secret/data.yaml"


def annotated_onnx():
    model = onnx.load(write_graph("model.onnx"))
    graph = model.graph
    parts = [model, graph, graph.node[0], graph.input[0], graph.initializer[0]]
    for part in parts:
        part.doc_string = PRIVATE
        part.metadata_props.add(key="description", value=f"trained on {PRIVATE}")
    graph.name = PRIVATE
    model.metadata_props.add(key="license", value="AGPL-3.0")
    onnx.save(model, "model.onnx")
    return Path("model.onnx")


def annotated_openvino():
    model = ov.Core().read_model(write_graph("source.onnx"))
    model.set_rt_info(PRIVATE, ["conversion_parameters", "input_model"])
    model.friendly_name = PRIVATE
    ov.save_model(model, "model.xml")
    return Path("model.xml")


@pytest.mark.parametrize("write", [annotated_onnx, annotated_openvino])
def test_a_saved_model_holds_no_path_and_gives_the_same_boxes(write):
    source = write()
    Path("classes.txt").write_text("\n".join(COLOURS))
    detector = detbench.load_detector(str(source))
    detector.save(Path("saved"))
    assert b"secret" in source.read_bytes()
    assert [file for file in Path("saved").iterdir() if b"secret" in file.read_bytes()] == []
    assert (b"AGPL" in Path("saved", source).read_bytes()) == (source.suffix == ".onnx")
    image = np.zeros((160, 160, 3), np.uint8)
    image[20:60, 30:90, 0] = 255
    [found] = detbench.load_detector("saved", runtime="openvino").predict([image])
    assert found.xyxy.tolist() == [[30, 20, 90, 60]]
