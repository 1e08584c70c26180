import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import detbench
from detbench.ship.predicting import copy_paths
from helpers.full_disk import file_size_limit
from helpers.scenes import COLOUR_PLUGIN


def test_images_give_coco_json_and_drawn_copies_and_a_broken_one_costs_itself(cli, painted):
    shutil.copytree(painted, "photos/day")
    Path("photos/broken.jpg").write_text("no image")
    outcome = cli("predict", "plain", "photos", "--out", "seen", "--plugin", COLOUR_PLUGIN)
    assert (outcome.code, "broken.jpg" in outcome.err) == (1, True)
    assert detbench.evaluate(painted, "seen/predictions.json").metrics["AP"] == pytest.approx(1)
    original, copy = map(detbench.read_image, ["photos/day/0-1.png", "seen/day/0-1.png.jpg"])
    assert np.abs(original.astype(int) - copy).max() > 100
    again = detbench.predict(
        "plain", "photos/day", "photos/day/0-1.png", out="high", threshold=0.9, plugin=COLOUR_PLUGIN
    )
    content = json.loads(again.path.read_text())
    assert (again.images, len(list(Path("high").rglob("*.jpg")))) == (41, 41)
    assert min(row["score"] for row in content["annotations"]) >= 0.9


def test_a_video_is_read_frame_by_frame(cli):
    with av.open("clip.mov", "w") as video:
        stream = video.add_stream("png", 10, width=95, height=64, pix_fmt="rgb24")
        for number in range(6):
            pixels = np.zeros((64, 95, 3), np.uint8)
            pixels[10:30, 5 * number : 5 * number + 20, 0] = 250
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        video.mux(stream.encode())
    Path("list.mp4").write_text("ffconcat version 1.0\nfile clip.mov")
    done = detbench.predict("plain", "list.mp4", "clip.mov", out="seen", plugin=COLOUR_PLUGIN)
    content = json.loads(done.path.read_text())
    assert [row["bbox"] for row in content["annotations"]] == [
        [5 * n, 10, 20, 20] for n in range(6)
    ]
    assert (content["images"][5]["seconds"], len(done.failures)) == (0.5, 1)
    with av.open("seen/clip.mov.mp4") as copy:
        assert [round(frame.time, 2) for frame in copy.decode(video=0)] == [
            n / 10 for n in range(6)
        ]


SPOTTER = """
import os, signal, detbench
class Spotter(detbench.Detector):
    class_names = ["spot"]
    notes = ["Its weights are made up."]
    calls = 0
    def predict(self, images):
        self.calls += 1
        if self.calls == {stop_at}:
            os.kill(os.getpid(), signal.SIGTERM)
        return [detbench.Detections([[0, 0, 9, 9]] * 2, {scores}, [0, 0])]
@detbench.hookimpl
def detbench_detectors():
    yield detbench.DetectorSpec(name="spotter", load=lambda options: Spotter())
"""


@pytest.fixture
def spot(cli):
    """Run `predict` on the folder `in`, with a detector that always gives two boxes."""
    Path("in").mkdir()
    Image.new("RGB", (16, 16)).save("in/a.png")

    def run(*flags, scores=(0.4, 0.8), stop_at=0):
        Path("spotter.py").write_text(SPOTTER.format(scores=scores, stop_at=stop_at))
        return cli("predict", "spotter", "in", "--out", "seen", "--plugin", "spotter.py", *flags)

    return run


def written():
    return json.loads(Path("seen/predictions.json").read_text())


def write_noise_video(name, frames):
    with av.open(name, "w") as file:
        stream = file.add_stream("png", 10, width=128, height=128, pix_fmt="rgb24")
        for pixels in np.random.default_rng(0).integers(0, 256, (frames, 128, 128, 3), np.uint8):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())


def test_notes_are_printed_and_label_files_are_listed_briefly(spot):
    others = [f"in/{number}.txt" for number in range(200)] + [f"in/log.{n}" for n in range(50)]
    for name in others:
        Path(name).touch()
    outcome = spot()
    assert (outcome.code, "Its weights are made up." in outcome.err) == (0, True)
    assert "200 .txt files" in outcome.err
    assert len(outcome.err.splitlines()) < 12
    assert Path("seen/passed-over.log").read_text().split() == sorted(others)


def test_a_photo_that_cannot_be_decoded_is_a_failure(spot):
    Path("in/b.HEIC").touch()
    outcome = spot()
    assert (outcome.code, "in/b.HEIC" in outcome.err, len(written()["images"])) == (1, True, 1)


@pytest.mark.parametrize(("threshold", "fix"), [("50", "0.5"), ("nan", "0.5"), ("-2", "old 0")])
def test_a_threshold_that_no_score_can_mean_is_refused(spot, threshold, fix):
    outcome = spot("--threshold", threshold)
    assert (outcome.code, outcome.text.endswith(fix), Path("seen").exists()) == (2, True, False)


@pytest.mark.parametrize(("threshold", "scores"), [(50, (40, 80)), (-2, (-3, -1))])
def test_scores_on_another_scale_take_a_threshold_on_that_scale(spot, threshold, scores):
    assert spot("--threshold", threshold, scores=scores).code == 0
    assert [row["score"] for row in written()["annotations"]] == [scores[1]]


def test_no_two_sources_share_a_drawn_copy():
    expected = {
        "a.png": "a.png-2.jpg",
        "a.png.jpg": "a.png.jpg",
        "A.PNG": "A.PNG-3.jpg",
        "b.mov": "b.mov-2.mp4",
        "b.mov.mp4": "b.mov.mp4",
        "c.png.jpg/d.jpg": "c.png.jpg/d.jpg",
        "c.png": "c.png-2.jpg",
        "predictions.json": "predictions.json.jpg",
        "Predictions.json/e.jpg": "Predictions-2.json/e.jpg",
        "f" * 251 + ".png": "f" * 240 + ".jpg",
    }
    assert {name: path.as_posix() for name, path in copy_paths(expected).items()} == expected


def test_sigterm_keeps_the_json_and_the_drawn_video(spot):
    write_noise_video("in/b.mov", 6)
    assert spot(stop_at=5).code == 143
    assert (written()["images"][-1]["file_name"], len(written()["annotations"])) == ("b.mov#2", 8)
    with av.open("seen/b.mov.mp4") as copy:
        assert len(list(copy.decode(video=0))) == 3


@pytest.mark.parametrize("blamed", ["b.png.jpg", "b.mov.mp4", "predictions.json"])
def test_a_full_disk_is_blamed_on_the_file_that_did_not_fit(spot, blamed):
    if blamed == "b.png.jpg":
        noise = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
        Image.fromarray(noise).save("in/b.png")
    elif blamed == "b.mov.mp4":
        write_noise_video("in/b.mov", 40)
    else:
        for number in range(60):
            shutil.copy("in/a.png", f"in/{number}.png")
    with file_size_limit(4000 if blamed != "b.mov.mp4" else 20_000):
        outcome = spot()
    assert outcome.err.endswith(f"seen/{blamed}: File too large\n")
    assert outcome.code == 2
    assert blamed == "predictions.json" or len(written()["images"]) >= 2
    assert not list(Path("seen").glob(".*"))
