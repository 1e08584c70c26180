"""Dense scenes, samples and merged classes, from the labels to the verdict."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import detbench
from helpers import worlds
from helpers.runs import write_plugin
from helpers.scenes import COLOUR_PLUGIN

FINDS_PATCHES = """
    from scipy import ndimage

    SPEC = {"runtime": "as-is"}

    class Mine(Colours):
        recipe = detbench.Recipe("greedy", 0.5, 0.05, 100)

        def __init__(self, options):
            super().__init__(1, options)
            self.most = int(options.options.get("most", 1000))

        def propose(self, images):
            for image in images:
                patches = ndimage.find_objects(ndimage.label(image[..., 0] > 180)[0])[: self.most]
                xyxy = [(x.start, y.start, x.stop, y.stop) for y, x in patches]
                yield detbench.Detections(xyxy, np.full(len(xyxy), 0.9), [0] * len(xyxy))
"""


@pytest.fixture
def dense():
    """Eight images of 200 small red squares."""
    rng, shots = np.random.default_rng(0), []
    for _ in range(8):
        places = 5 * np.stack(np.divmod(rng.choice(32 * 24, 200, replace=False), 24), 1)
        xyxy = np.hstack([places, places + 3])
        shots.append(worlds.draw(rng, worlds.backdrop(rng), xyxy, np.zeros(200, int)))
    worlds.save(shots, "dense.json", suffix="png")
    return "--data", "dense.json", "--plugin", write_plugin(FINDS_PATCHES), "--detector", "mine"


def test_dense_scenes_raise_both_caps(cli, dense):
    outcome = cli("run", *dense, "--option", "most=1000", "--option", "most=110", "--out", "run")
    table = detbench.read_results("run")
    assert table["AP"].tolist() == pytest.approx([1, 0.55], abs=0.01)
    assert table[["AP_max_detections", "max_detections", "AR_max"]].iloc[0].tolist() == [
        1000,
        1000,
        1,
    ]
    assert "up to 1,000 boxes per image and class" in outcome.text
    assert "at most 110 boxes an image" in table["note"][1]
    assert cli("compare", "run:1", "run:2", "--max-ap-drop", 1).code == 1
    assert "max_detections=1000" in cli("pick", "run").out
    assert detbench.sweep("run:1", method="greedy")[0].record.trials[0].ap == pytest.approx(1)

    cli("run", *dense, "--max-detections", 100, "--out", "coco")
    assert detbench.read_results("coco")["AP"][0] == pytest.approx(51 / 101)
    gate = cli("compare", "coco", "run:1", "--max-ap-drop", 1)
    assert (gate.code, "--out coco-new" in gate.out) == (3, True)


def test_a_limit_takes_a_seeded_sample_and_names_the_classes_that_it_lacks(cli):
    shots = worlds.stills(np.random.default_rng(0), 90, most=1)
    shots.sort(key=lambda shot: shot.labels[0])
    shots[-1] = shots[-1]._replace(labels=np.array([3]))
    whole = worlds.save(shots, "sorted.json")
    small, large = (detbench.load_dataset("sorted.json", limit=limit) for limit in (12, 30))
    assert set(small.image_ids) < set(large.image_ids) < set(whole.image_ids)
    assert set(small.objects.label) == {0, 1, 2}
    outcome = cli(
        "run",
        "--plugin",
        COLOUR_PLUGIN,
        "--detector",
        "plain",
        "--data",
        "sorted.json",
        "--limit",
        12,
    )
    assert "12 of 90 images" in outcome.text
    assert "The sample has no object of 3" in outcome.text


def test_a_gate_against_the_first_images_gives_the_command_for_a_new_baseline(cli):
    shutil.copytree(Path(__file__).with_name("format-1"), ".", dirs_exist_ok=True)
    shutil.copy(COLOUR_PLUGIN, ".")
    manifest = json.loads(Path("repeats/manifest.json").read_text())
    manifest["config"]["limit"] = 12
    manifest["command"] = manifest["command"].replace("--repeats 3", "--limit 12")
    Path("repeats/manifest.json").write_text(json.dumps(manifest))
    cli(*shlex.split(manifest["command"])[1:])
    outcome = cli("compare", "repeats", "run", "--max-ap-drop", 1)
    assert (outcome.code, "the sample changed" in outcome.text) == (3, True)
    [command] = [line for line in outcome.out.splitlines() if line.startswith("detbench run")]
    assert cli(*shlex.split(command)[1:]).code == 0
    assert cli("compare", "repeats-new", "run", "--max-ap-drop", 1).code == 0


SEVERAL_LABELS = """
    SPEC = {"runtime": "as-is"}

    def with_two_labels(found):
        twice = found[np.arange(len(found)).repeat(2)]
        twice.labels[1::2] = (twice.labels[1::2] + 1) % 3
        twice.scores[1::2] *= 0.99
        return twice

    class Staged(Colours):
        def __init__(self, options):
            super().__init__(0.1, options)
            if options.options["kind"] == "nms-free":
                self.recipe = detbench.Recipe("none")

        def propose(self, images):
            return [with_two_labels(rectangles(image)) for image in images]

    class Plain(detbench.Detector):
        class_names = NAMES

        def predict(self, images):
            return [with_two_labels(rectangles(image)) for image in images]

    def Mine(options):
        return Plain() if options.options["kind"] == "plain" else Staged(options)
"""


@pytest.mark.parametrize("kind", ["staged", "nms-free", "plain"])
def test_classes_are_merged_before_nms_in_what_is_scored_and_shipped(kind, cli, painted):
    settings = {"plugin": write_plugin(SEVERAL_LABELS), "option": {"kind": kind}, "limit": 12}
    run = detbench.run(detector="mine", data=painted, map="thing=red,green,blue", **settings)
    assert run.rows[0].accuracy.ap.value == pytest.approx(1)
    shutil.copy(run.dataset.path_of(0), "photo.jpg")
    printed, names = cli("pick", run.folder).out, {}
    exec(printed[printed.index("import detbench") :].replace("detbench.keep_freed", "# "), names)
    shipped = [names["detector"].class_names[label] for label in names["found"].labels]
    assert shipped == ["thing"] * int((run.dataset.objects.image == 0).sum())
    if kind != "plain":
        assert detbench.sweep(run, method="greedy")[0].record.trials[0].ap == pytest.approx(1)


MISBEHAVES = """
    SPEC = {"runtime": "as-is"}

    class Mine(Colours):
        def __init__(self, options):
            super().__init__(1, options)
            self.fault = options.options["fault"]

        def propose(self, images):
            for found in super().propose(images):
                if self.fault == "nan":
                    found.scores[: len(found) // 2] = np.nan
                yield found

        def finish(self, kept, outputs, batch, index):
            found = super().finish(kept, outputs, batch, index)
            if self.fault == "huge":
                return detbench.Detections([[-1e308, 0, 1e308, 1e308]], [1], [0])
            if self.fault == "mask":
                found.masks = np.zeros((len(found), 7, 7), bool)
            return found
"""


def test_nan_scores_huge_boxes_and_misshapen_masks_fail_only_their_row(painted):
    faults = {"nan": "gave NaN", "huge": "far outside any image", "mask": "shape (7, 7)"}
    option = {"fault": [*faults, "none"]}
    plugin = write_plugin(MISBEHAVES)
    *broken, sound = detbench.run(detector="mine", plugin=plugin, option=option, data=painted).rows
    for row, words in zip(broken, faults.values(), strict=True):
        assert (row.status, words in row.caveats[0].text) == ("failed", True)
    assert sound.status == "ok"
