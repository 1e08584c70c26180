"""ONNX Runtime's GPU providers, played by its CPU one under their own rules."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper, save

import detbench
from detbench_plugins.runtimes import graphs
from detbench_plugins.runtimes.onnxruntime import OnnxRuntime
from detbench_plugins.runtimes.sessions import CPU, CUDA, TENSORRT
from helpers.graphs import write_graph
from helpers.scenes import COLOURS


@pytest.fixture
def gpu(monkeypatch):
    """Lists the sessions that were made. `left` names the provider that gets an operator."""
    real, made, left = ort.InferenceSession, [], {}

    class Session:
        def __init__(self, file, settings, providers):
            self.inner, self.given = real(file, settings, [CPU]), dict(providers)
            self.shape, self.plans, self.first = None, 0, providers[0][0]
            made.append(self)
            if folder := self.given.get(TENSORRT, {}).get("trt_engine_cache_path"):
                Path(folder).mkdir(exist_ok=True)  # with no parents, as the provider makes it

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def get_providers(self):
            return [*self.given, CPU]

        def get_provider_graph_assignment_info(self):
            parts = self.inner.get_provider_graph_assignment_info()
            nodes = [node for part in parts for node in part.get_nodes()]
            places = [(left.get(node.op_type, self.first), [node]) for node in nodes]
            return [SimpleNamespace(ep_name=at, get_nodes=own.copy) for at, own in places]

        def io_binding(self):
            binding = mock.Mock(wraps=(inner := self.inner.io_binding()), inner=inner)
            binding.bind_output = lambda name, *place: inner.bind_output(name)
            return binding

        def run_with_iobinding(self, binding):
            name, values = binding.bind_cpu_input.call_args_list[0].args
            self.plans += values.shape != self.shape  # it keeps the last shape's plans alone
            self.shape, profile = values.shape, self.given.get(TENSORRT, {})
            for end, sign in ("min", 1), ("max", -1):
                if text := profile.get(f"trt_profile_{end}_shapes"):
                    limit = np.array(text.removeprefix(f"{name}:").split("x"), int)
                    assert (sign * (values.shape - limit) >= 0).all()
            self.inner.run_with_iobinding(binding.inner)

    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(ort, "preload_dlls", mock.Mock())
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    with mock.patch.dict(os.environ):
        yield SimpleNamespace(made=made, left=left)


def opened(runtime, precision="fp32", exact=False):
    shape = [1, 1, "height", "width"]
    nodes = [
        helper.make_node("Conv", ["image", "two"], ["a"]),
        helper.make_node("Sign", ["a"], ["b"]),
    ]
    ports = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, shape)] for n in ("image", "b"))
    two = numpy_helper.from_array(np.full((1, 1, 1, 1), 2, np.float32), "two")
    graph, opsets = helper.make_graph(nodes, "", *ports, [two]), [helper.make_opsetid("", 18)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "model.onnx")
    how = {"device": "cuda:1", "precision": precision, "threads": 1, "batch": 1}
    options = detbench.RuntimeOptions(**how, cache=Path("not/yet/made"))
    return OnnxRuntime(runtime == "tensorrt", options).open(Path("model.onnx"), exact)


def call(runner, *shapes):
    for shape in shapes:
        [signs] = runner(np.ones((1, 1, *shape), np.float32))
        np.testing.assert_array_equal(signs.numpy(), np.ones((1, 1, *shape)))


def test_only_fp32_graphs_give_up_tensor_cores(gpu):
    for how in ("fp32", False), ("fp16", False), ("fp16", True):
        opened("onnxruntime", *how)
    assert [s.given[CUDA] for s in gpu.made] == [{"device_id": 1, "use_tf32": n} for n in (0, 1, 0)]
    assert ort.preload_dlls.called


def test_a_few_shapes_keep_their_plans_and_every_new_plan_is_counted(gpu):
    runner = opened("onnxruntime")
    call(runner, *[(48, 64), (64, 48)] * 5)
    assert runner.compilations == sum(session.plans for session in gpu.made) == 2
    call(runner, *(np.random.default_rng(0).integers(8, 11, (60, 2))))
    assert runner.compilations == sum(session.plans for session in gpu.made) > 20
    assert len(gpu.made) == 4


def test_an_engine_is_the_same_whatever_ran_before(gpu):
    call(opened("tensorrt", "fp16"), (1000, 800), (480, 640), (448, 608))
    call(runner := opened("tensorrt", "fp16"), (448, 608), (480, 640))
    _, after_larger, alone = (s.given[TENSORRT] for s in gpu.made if TENSORRT in s.given)
    assert (after_larger, runner.compilations) == (alone, 1)
    assert (alone["trt_profile_opt_shapes"], alone["trt_fp16_enable"]) == (
        "image:1x1x512x640",
        True,
    )


def test_nodes_that_fall_back_are_named_or_refused(gpu):
    gpu.left["Sign"] = CUDA
    call(runner := opened("tensorrt"), (64, 64))
    assert graphs._fallback_notes("It", [runner]) == ["It left some nodes to another: Sign."]
    gpu.left["Conv"] = CUDA
    with pytest.raises(detbench.DetbenchError, match="TensorRT takes no node"):
        call(opened("tensorrt"), (64, 64))
    gpu.left["Conv"] = CPU
    with pytest.raises(detbench.DetbenchError, match="to the CPU for Conv"):
        opened("onnxruntime")


def test_a_users_file_runs_in_their_own_process_with_no_tf32(gpu, painted, monkeypatch):
    write_graph("model.onnx")
    Path("classes.txt").write_text("\n".join(COLOURS))
    Path("tensorrt_libs.py").write_text("")
    monkeypatch.syspath_prepend(".")
    image = detbench.read_image(detbench.load_dataset(painted).path_of(0))
    detectors = (
        detbench.load_detector("model.onnx", **how)
        for how in ({"runtime": "onnxruntime"}, {"runtime": "tensorrt", "device": "cuda"})
    )
    expected, found = (detector.predict([image])[0] for detector in detectors)
    assert (len(found) > 0, found.xyxy.tolist()) == (True, expected.xyxy.tolist())
    assert (os.environ["NVIDIA_TF32_OVERRIDE"], bool(sys.modules.pop("tensorrt_libs"))) == (
        "0",
        True,
    )
