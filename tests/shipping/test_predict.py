import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest

import detbench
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
