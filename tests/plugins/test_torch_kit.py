"""A third party's PyTorch model, written against public modules alone."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import detbench
from detbench.models.scaffold import write_package
from detbench_plugins import torch_kit
from detbench_plugins.detectors import yolo_grid
from helpers.scenes import COLOURS, paint_dataset

DOCS = (Path(__file__).parents[2] / "docs/plugins.md").read_text()
PUBLIC_MODULES = (
    "detbench.boxes",
    "detbench.grid",
    "detbench.models.card",
    "detbench_plugins.torch_kit",
)


def imports_of(file):
    for node in ast.walk(ast.parse(Path(file).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_the_worked_examples_import_only_public_modules():
    plugin = write_package("tiny", Path("tiny"), torch=True)
    assert len(plugin.read_text().splitlines()) < 100
    for file in plugin, yolo_grid.__file__:
        ours = [name for name in imports_of(file) if name.startswith("detbench")]
        assert [name for name in ours if not name.startswith(PUBLIC_MODULES)] == ["detbench"]
        assert set(re.findall(r"torch_kit\.(\w+)", Path(file).read_text())) <= {*torch_kit.__all__}


def test_the_page_names_all_that_is_public():
    fields = [*detbench.TrainingJob.__dataclass_fields__, *torch_kit.Trainee.__dataclass_fields__]
    assert [
        name for name in (*torch_kit.__all__, *fields) if not re.search(rf"`{name}\b", DOCS)
    ] == []


def test_the_template_trains_and_its_int8_bundle_runs_without_it_or_torch(cli):
    plugin = write_package("tiny", Path("tiny"), torch=True)
    for seed, (split, count) in enumerate({"train": 48, "val": 8, "test": 8}.items()):
        paint_dataset(Path("set").absolute(), count, seed=seed, file=f"{split}.json")
    common = "--plugin", plugin, "--data", "set"
    training = "--detector", "tiny=scratch", "--size", 96, "--epochs", 16, "--out", "out"
    assert cli("train", *common, *training).code == 0
    setting = "--runtime", "onnxruntime", "--precision", "int8", "--no-timing"
    assert cli("run", "out/run.toml", *setting, "--out", "run").code == 0
    assert detbench.read_results("run")["AP50"].min() > 0.5
    assert cli("export", "run:1", "--out", "bundle").code == 0

    plugin.unlink()
    script = (
        "import sys, detbench; sys.modules['torch'] = None; "
        "image = detbench.read_image(detbench.load_dataset('set').path_of(0)); "
        "detector = detbench.load_detector('bundle'); "
        "print(len(detector.predict([image])[0]) > 0, *detector.class_names)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["True", *COLOURS]


def test_listing_the_template_imports_no_torch():
    plugin = write_package("tiny", Path("tiny"), torch=True)
    script = f"import runpy, sys; runpy.run_path('{plugin}')['detbench_detectors'](); "
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules"], check=True)


def test_a_checkpoint_that_does_not_fit_is_refused_with_the_cause():
    def load(class_names):
        path = Path("weights.safetensors")
        info = torch_kit.CheckpointInfo(class_names)
        torch_kit.save_checkpoint(torch.nn.Linear(1, 2), info, path)
        options = detbench.LoadOptions(weights=path)
        return torch_kit.load_network("tiny", lambda classes: torch.nn.Linear(1, classes), options)

    assert load(["cat", "dog"])[1].class_names == ["cat", "dog"]
    with pytest.raises(detbench.DetbenchError, match=r"has no class names.*weights\.toml"):
        load([])
    with pytest.raises(detbench.DetbenchError, match=r"does not fit tiny\. size mismatch"):
        load(["cat"])
