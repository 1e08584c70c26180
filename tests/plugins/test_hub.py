"""A Hub cache that another program filled in part is completed, or its gaps are named."""

import json
from fnmatch import fnmatch

import huggingface_hub
import pytest

import detbench
from detbench_plugins.hub import HubModel

NEEDED = [
    "config.json",
    "model.safetensors",
    "preprocessor_config.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
]


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """A whole OWL-ViT repository in a cache of the Hub's layout."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--model"
    folder = repository / "snapshots" / ("a" * 40)
    folder.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(folder.name)
    for name in NEEDED:
        (folder / name).write_text(json.dumps({"model_type": "owlvit"}))
    return folder


def serve(monkeypatch, folder, files):
    """Stand in for the Hub's client. Returns the list of the files that it has fetched."""
    fetched = []

    def snapshot_download(repository, allow_patterns):
        for name in files:
            is_wanted = any(fnmatch(name, pattern) for pattern in allow_patterns)
            if is_wanted and not (folder / name).exists():
                (folder / name).write_text("{}")
                fetched.append(name)
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.delenv("DETBENCH_OFFLINE")
    return fetched


@pytest.mark.parametrize("name", NEEDED)
def test_a_missing_file_is_named_offline_and_fetched_online(snapshot, monkeypatch, name):
    model = HubModel("owner/model")
    assert model.fetch() == snapshot
    (snapshot / name).unlink()
    assert model.cached() is None
    with pytest.raises(detbench.Unavailable, match=f"OFFLINE is set.*cache lacks .*{name}"):
        model.fetch()
    fetched = serve(monkeypatch, snapshot, [*NEEDED, "pytorch_model.bin"])
    assert (model.fetch(), fetched) == (snapshot, [name])


def test_a_repository_that_lacks_a_file_is_refused(snapshot, monkeypatch):
    (snapshot / "preprocessor_config.json").unlink()
    serve(monkeypatch, snapshot, [])
    with pytest.raises(detbench.Unavailable, match=r"did not give.*preprocessor_config\.json"):
        HubModel("owner/model").fetch()


def test_a_timm_backbone_gets_the_file_that_is_read(snapshot, monkeypatch):
    (snapshot / "model.safetensors").rename(snapshot / "pytorch_model.bin")
    serve(monkeypatch, snapshot, NEEDED)
    assert (HubModel("owner/model", needs_config=False).fetch() / "model.safetensors").is_file()
