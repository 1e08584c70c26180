import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detbench
from detbench.data.similarity.groups import find_groups
from detbench.data.similarity.neighbours import nearest_pairs
from detbench.data.similarity.views import appearances_of
from helpers import lookalikes, worlds
from helpers.scenes import COLOUR_PLUGIN, paint_dataset


def videos(rng, count, frames, background=None):
    return [shot for n in range(count) for shot in worlds.video(rng, frames, n, background)]


def copies(rng, scenes, count):
    originals = worlds.stills(rng, scenes) * count
    return worlds.shuffled(rng, [worlds.augmented(rng, shot) for shot in originals])


RELATED = {
    "videos": lambda rng: videos(rng, 12, 20),
    "short videos": lambda rng: videos(rng, 30, 4),
    "clips of one camera": lambda rng: videos(rng, 12, 20, worlds.backdrop(rng)),
    "clips on a plain ground": lambda rng: videos(rng, 12, 20, worlds.backdrop(rng, flat=True)),
    "augmented copies": lambda rng: copies(rng, 16, 25),
}
UNRELATED = {
    "stills": lambda rng: worlds.stills(rng, 300),
    "a fixed camera": lambda rng: worlds.stills(rng, 300, worlds.backdrop(rng)),
    "one object on a plain ground": lambda rng: worlds.stills(
        rng, 300, worlds.backdrop(rng, True), 1
    ),
    "cameras in turn": lambda rng: [
        shot for _ in range(6) for shot in worlds.stills(rng, 50, worlds.backdrop(rng))
    ],
}


@pytest.mark.parametrize("kind", RELATED)
def test_the_groups_are_the_scenes(kind):
    shots = RELATED[kind](np.random.default_rng(7))
    groups = find_groups(worlds.save(shots, "set.json")).groups
    scenes = np.array([shot.scene for shot in shots])
    assert ((groups[:, None] == groups) == (scenes[:, None] == scenes)).all()


@pytest.mark.parametrize("kind", UNRELATED)
def test_a_shared_background_makes_no_group(kind):
    assert (
        find_groups(worlds.save(UNRELATED[kind](np.random.default_rng(7)), "set.json")).size > 285
    )


@pytest.mark.parametrize("kind", lookalikes.KINDS)
def test_images_that_only_look_alike_stay_apart(kind):
    rng = np.random.default_rng(7)
    shots = [lookalikes.KINDS[kind](rng) for _ in range(50)]
    for labelled in shots, lookalikes.with_fixed_labels(shots):
        assert find_groups(worlds.save(labelled, "set.json")).size >= 45


def test_augmented_copies_are_found_among_lookalikes():
    rng = np.random.default_rng(7)
    originals = [lookalikes.on_white(worlds.backdrop(rng)) for _ in range(20)]
    groups = find_groups(
        worlds.save([worlds.augmented(rng, shot) for shot in originals * 3], "set.json")
    ).groups
    assert len(set(groups)) == len(set(zip(groups, list(range(20)) * 3, strict=True))) <= 23


@pytest.mark.parametrize("move", [{"pan": 2}, {"pan": 0, "zoom": 0.01}, {"pan": 0}])
def test_a_cameras_frames_stay_together_in_any_order(move):
    rng = np.random.default_rng(7)
    clips = [lookalikes.camera_move(rng, worlds.backdrop(rng), 12, n, **move) for n in range(5)]
    frames = [frame for clip in clips for frame in clip]
    for shots in frames, worlds.shuffled(rng, frames):
        groups = find_groups(worlds.save(shots, "set.json")).groups
        assert (
            len(set(groups))
            == len(set(zip(groups, (shot.scene for shot in shots), strict=True)))
            == 5
        )


def test_real_photos_on_white_stay_apart(test_data):
    paths = detbench.load_dataset(test_data / "coco-val-150").paths()[:60]
    shots = [lookalikes.on_white(Image.fromarray(detbench.read_image(path))) for path in paths]
    assert find_groups(worlds.save(shots, "set.json")).size >= 55


def test_real_stills_stay_apart(test_data):
    for name, split in ("bccd", "trainval"), ("coco-val-150", None):
        dataset = detbench.load_dataset(test_data / name, split=split)
        assert find_groups(dataset).size >= 0.99 * len(dataset)


def test_a_field_or_the_flag_decides():
    shots = worlds.stills(np.random.default_rng(0), 24)
    shots = [shot._replace(scene=number // 4) for number, shot in enumerate(shots)]
    by_video, by_site = (worlds.save(shots, "set.json", field) for field in ("video_id", "site"))
    assert find_groups(by_video)[1:] == (("video_id",),)
    sizes = [
        find_groups(*case).size
        for case in [(by_video,), (by_video, "none"), (by_site,), (by_site, "site")]
    ]
    assert sizes == [6, 24, 24, 6]
    with pytest.raises(detbench.DetbenchError, match="Did you mean 'site'"):
        find_groups(by_site, "sight")


def test_without_the_images_the_labels_show_videos_but_a_fixed_layout_is_no_group():
    rng = np.random.default_rng(0)
    frames = worlds.save(videos(rng, 12, 20), "frames.json")
    layout = worlds.save(worlds.stills(rng, 1) * 30, "layout.json")
    for folder in ("frames", "layout"):
        shutil.rmtree(folder)
    assert find_groups(frames).size in (11, 12)  # a cut between two can pass for motion
    assert find_groups(layout).size == 30


@pytest.mark.parametrize("field", [None, "video_id"])
def test_one_long_video_is_cut_into_blocks_of_time(field):
    shots = worlds.video(np.random.default_rng(0), 300, speed=2)
    grouping = find_groups(worlds.save(shots, "set.json", field))
    assert 8 <= grouping.size <= 24
    assert (np.diff(grouping.groups) >= 0).all()
    assert grouping.sources[-1] == "blocks of time"


def test_too_few_groups_are_said_plainly_and_pass_no_gate(cli):
    worlds.save(videos(np.random.default_rng(0), 3, 20), "set.json", "video_id")
    common = "--plugin", COLOUR_PLUGIN, "--detector", "colours", "--data", "set.json", "--no-timing"
    outcome = cli("run", *common, "--out", "a")
    assert "60 images in 3 groups (video_id)" in outcome.text
    assert "too few for an interval" in outcome.text
    assert detbench.read_results("a")["AP_low"].isna().all()
    gate = cli("compare", "a", "a", "--max-ap-drop", 5)
    assert (gate.code, "too few groups" in gate.text) == (3, True)
    assert "These form 3 groups" in cli("sweep", "a").err
    files = "set.json", "a/rows/1/predictions.parquet"
    assert json.loads(cli("evaluate", *files, "--json").out)["AP_low"] is None
    assert "in 3 groups" in cli("inspect", "set.json").out

    cli("run", *common, "--group", "time", "--out", "b")
    assert detbench.read_results("b")["groups"][0] == 24
    assert cli("compare", "b", "b", "--max-ap-drop", 5).code == 0
    assert cli("compare", "a", "b", "--max-ap-drop", 5).code == 3  # the stricter one counts


def test_a_sample_keeps_its_videos_and_a_sweep_holds_them_out_whole():
    from detbench.decide.nms_trials import Replay
    from detbench.models.registry import Registry

    shots = videos(np.random.default_rng(0), 8, 30)
    worlds.save(shots, "set.json")
    settings = {"detector": "colours", "plugin": COLOUR_PLUGIN, "no_timing": True}
    run = detbench.run(data="set.json", limit=40, **settings)
    assert run.table["groups"][0] == 8
    replay = Replay(run.rows[0], Registry())
    tuning, held_out = (
        {shots[image].scene for image in half.dataset.image_ids}
        for half in (replay.tuning, replay.held_out)
    )
    assert (len(tuning), tuning & held_out) == (4, set())


def test_versions_of_one_roboflow_image_are_a_group_whatever_they_show():
    folder = paint_dataset(Path("set"), 12)
    labels = json.loads((folder / "labels.json").read_text())
    for image in labels["images"]:
        image["file_name"] = f"shelf{image['id'] % 6}_jpg.rf.{image['id']:032x}.jpg"
    (folder / "labels.json").write_text(json.dumps(labels))
    assert find_groups(detbench.load_dataset(folder)).size == 6


def test_flipped_near_copies_are_found_among_many():
    rng = np.random.default_rng(0)
    corpus = rng.integers(20, 236, (5000, 32, 32))
    queries = corpus[:200, :, ::-1] + rng.integers(-3, 4, (200, 32, 32))
    pairs = nearest_pairs(appearances_of(np.vstack([queries, corpus]).astype(np.uint8)), 200, 1)
    assert np.sum(pairs[1] == pairs[0] + 200) >= 198
