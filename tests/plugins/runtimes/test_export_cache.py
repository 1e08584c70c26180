import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import detbench
from detbench.models.registry import Registry
from detbench.models.weights import weight_files
from detbench_plugins.cpu import has_bf16
from detbench_plugins.runtimes.cache import Cache
from helpers.runs import write_plugin

TINY_NETWORK = """
    import torch

    class Network(torch.nn.Module):
        def __init__(self, score):
            super().__init__()
            self.score = score

        def forward(self, pixels):
            return (pixels.mean((1, 2, 3)) * 0 + self.score,)

    class Mine(detbench.StagedDetector):
        class_names, recipe = NAMES, detbench.Recipe("none")
        dynamic_axes = {"model": [[2, 3]]}

        def __init__(self, options):
            import my_score

            self.networks = {"model": Network(my_score.SCORE + (options.size or 0)).eval()}

        def preprocess(self, images):
            self.found = rectangles(images[0])
            pixels = torch.from_numpy(images[0]).permute(2, 0, 1)[None].float().contiguous()
            return detbench.Batch((pixels,), [detbench.Transform(*images[0].shape[1::-1])])

        def decode(self, outputs, batch, score_floor):
            scores = outputs[0].expand(len(self.found))
            return [detbench.Detections(self.found.xyxy, scores, self.found.labels)]
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.setenv("DETBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_score.py").write_text("SCORE = 0.5")
    yield write_plugin(TINY_NETWORK)
    sys.modules.pop("my_score", None)


def scores_of(row):
    return set(row.stored.predictions().scores)


def test_runtimes_and_survey_from_the_command_line_then_an_edit(cli, plugin, painted):
    common = "--plugin", plugin, "--detector", "mine", "--data", painted, "--limit", 10
    assert cli("run", *common, "--survey", "--out", "run").code == 0
    assert (
        cli("run", "--add-to", "run", "--runtime", "onnxruntime", "--precision", "fp32").code == 0
    )
    on_the_cpu = detbench.read_results("run").query("device == 'cpu'")
    assert on_the_cpu[["runtime", "precision", "provider", "AP"]].to_numpy().tolist() == [
        ["torch", "fp32", "eager cpu", 1],
        ["openvino", "bf16" if has_bf16() else "fp32", "OpenVINO CPU", 1],
        ["onnxruntime", "fp32", "CPUExecutionProvider", 1],
    ]
    assert on_the_cpu["AP_change"][1:].tolist() == [0, 0]
    assert len(list(Path("cache").glob("exports/*/model.onnx"))) == 1

    Path("my_score.py").write_text("SCORE = 0.25")
    assert cli("run", *common, "--runtime", "onnxruntime", "--no-timing", "--out", "new").code == 0
    assert scores_of(detbench.open_run("new").rows[0]) == {0.25}


def test_an_export_is_never_shared_with_another_size_or_stale_code(plugin, painted):
    image = np.zeros((40, 40, 3), np.uint8)
    image[5:20, 5:20, 0] = 200

    def score(size):
        detector = detbench.load_detector("mine", runtime="onnxruntime", size=size, plugins=plugin)
        return float(detector.predict([image])[0].scores[0])

    assert [score(32), score(64)] == [32.5, 64.5]
    Path("my_score.py").write_text("SCORE = 0.25")
    assert score(32) == 32.5  # Python still holds the old module
    settings = {"runtime": "onnxruntime", "size": 32, "no_timing": True, "limit": 2}
    run = detbench.run(detector="mine", plugin=plugin, data=painted, **settings)
    assert scores_of(run.rows[0]) == {32.25}


@pytest.mark.parametrize("damaged", ["model.xml", "model.bin", "model.xml.sha256.json"])
def test_a_damaged_file_is_made_again(damaged):
    def make(path):
        path.write_text("graph")
        path.with_suffix(".bin").write_text("weights")

    Cache(Path("cache")).get("model.xml", make)
    Path("cache", damaged).write_text(Path("cache", damaged).read_text()[:3])
    refilled, untouched = Cache(Path("cache")), Cache(Path("cache"))
    for cache in (refilled, untouched):
        graph = cache.get("model.xml", make)
        assert (graph.read_text(), graph.with_suffix(".bin").read_text()) == ("graph", "weights")
    assert (refilled.has_written, untouched.has_written) == (True, False)


def test_an_onnx_files_tensors_count_whatever_their_name():
    torch.onnx.export(torch.nn.Linear(64, 64).eval(), (torch.rand(1, 64),), "a.onnx", verbose=False)
    onnx.save(onnx.load("a.onnx"), "model.onnx", save_as_external_data=True, location="tensors")
    files = weight_files(Path("model.onnx"), Registry().detector("onnx"))
    assert [file.name for file in files] == ["model.onnx", "tensors"]
