"""Whatever is derived from a file follows that file's contents, and no secret is stored."""

import base64
import html
import json
import re
import shutil
import tomllib
from pathlib import Path
from urllib.parse import quote, quote_plus

import numpy as np
import pytest

import detbench
from detbench.core.errors import summary_of
from detbench.models.fingerprint import _code_digest
from detbench.models.registry import Plugin
from detbench.models.secrets import redacted
from detbench.runs.planning.config_file import read_settings
from helpers import worlds
from helpers.graphs import write_graph
from helpers.runs import write_plugin
from helpers.scenes import COLOUR_PLUGIN, COLOURS, paint_dataset

QUICK = {"plugin": COLOUR_PLUGIN, "detector": "blurry", "no_timing": True, "group": "none"}
OPTIONS = {"token": "env:MY_TOKEN"}


def test_add_to_sees_images_that_have_entered_or_left_training():
    rng = np.random.default_rng(0)
    scored, others = worlds.stills(rng, 20), worlds.stills(rng, 6)
    worlds.save(scored, "data/val.json")
    worlds.save(others, "data/train.json")
    assert detbench.run(data="data", **QUICK, out="run").table["copies"][0] == 0

    worlds.save(others + scored[:10], "data/train.json")
    added = detbench.run(add_to="run").table
    fresh = detbench.run(data="data", **QUICK, out="fresh").table
    assert (added["copies"][0], added["AP_without_copies"][0]) == (
        10,
        fresh["AP_without_copies"][0],
    )

    worlds.save(others, "data/train.json")
    [row] = detbench.run(add_to="run").rows
    assert not row.accuracy.ap_without_copies.is_known
    assert "training also had 10 scored images" in row.caveats[-1].text


def test_add_to_reads_a_corrected_metadata_file(painted):
    def write(column, first, second):
        lines = [f"0-{number}.png,{second if number % 2 else first}" for number in range(40)]
        Path("facts.csv").write_text("\n".join([f"file,{column}", *lines]))

    write("camrea", "gate", "yrad")
    detbench.run(data=painted, **QUICK, metadata="facts.csv", out="run")
    write("camera", "gate", "yard")
    slices = detbench.run(add_to="run").dataset.slices
    assert {name: found.values for name, found in slices.items()} == {"camera": ("gate", "yard")}


def test_a_settled_card_is_for_its_own_images_and_serves_predict(cli):
    write_graph("model.onnx", takes="bgr")
    Path("classes.txt").write_text("\n".join(COLOURS))
    paint_dataset(Path("data"), 12)
    shutil.copytree("data", "swapped")
    for file in Path("swapped").glob("*.png"):
        worlds.Image.fromarray(detbench.read_image(file)[..., ::-1]).save(file)
    for data, channels in ("swapped", "rgb"), ("data", "bgr"):
        [row] = detbench.run(detector="model.onnx", data=data, no_timing=True).rows
        assert tomllib.loads(row.setting.card)["channels"] == channels
    [found] = detbench.load_detector("model.onnx").predict([detbench.read_image("data/0-0.png")])
    truth = row.dataset.objects.label[row.dataset.objects.image == 0]
    assert sorted(found.labels[found.scores > 0.5]) == sorted(truth)


def test_a_plugin_packages_data_files_are_in_its_fingerprint_but_its_runs_are_not():
    package = Path("package").absolute()
    (package / "run").mkdir(parents=True)
    (package / "__init__.py").touch()

    def digest_after(file, text):
        (package / file).write_text(text)
        return _code_digest(Plugin("package", (package,)))

    assert digest_after("anchors.json", "[1]") != digest_after("anchors.json", "[2]")
    assert digest_after("run/.detbench-lock", "") == digest_after("run/manifest.json", "{}")


@pytest.mark.parametrize("secret", ["k3y/With+odd=signs&more", 'pass "wörd" <x>', "a\\b'c%d-e"])
def test_a_secret_is_redacted_however_it_is_escaped(secret, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret)
    spellings = [
        *(quote(secret), quote(secret, safe=""), quote_plus(secret), quote(quote(secret))),
        *(json.dumps(secret)[1:-1], repr(secret)[1:-1], repr(secret.encode())[2:-1]),
        *(html.escape(secret), base64.b64encode(secret.encode()).decode().rstrip("=")),
    ]
    assert {redacted(f"at {text}.", OPTIONS) for text in spellings} == {"at env:MY_TOKEN."}


def test_shortening_an_error_leaves_no_half_of_a_secret(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "alpha-bravo-charlie-delta")
    for words in range(50, 65):
        error = ValueError("word " * words + "alpha-bravo-charlie-delta and more")
        assert "alpha" not in redacted(summary_of(error), OPTIONS)


def test_a_secret_in_a_note_or_an_address_reaches_no_file(painted, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "s3cr3t/k+y")
    plugin = write_plugin("""
        from urllib.parse import quote_plus
        class Mine(detbench.Detector):
            class_names = NAMES
            def __init__(self, options):
                self.notes = [f"Signed in as {options.options['token']}."]
                if options.size:
                    raise OSError(f"Cannot reach /?key={quote_plus(options.options['token'])}")
            def predict(self, images):
                return [rectangles(image) for image in images]
    """)
    settings = {"plugin": plugin, "detector": "mine", "option": OPTIONS, "no_timing": True}
    detbench.run(data=painted, limit=4, **settings, out="run")
    notes = " ".join(detbench.run(add_to="run", size=64).table["note"])
    assert notes.count("env:MY_TOKEN") == 2
    assert not [f for f in Path("run").rglob("*.*") if b"s3cr3t" in f.read_bytes()]


def test_the_documented_config_is_accepted():
    page = (Path(__file__).parents[2] / "docs/running.md").read_text()
    Path("matrix.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    assert read_settings(Path("matrix.toml"), {})["photos"] is True
