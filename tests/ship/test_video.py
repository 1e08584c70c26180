from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from detbench.core import video

FRAMES = 30
H264 = {"codec": "libx264", "options": {"g": "10", "threads": "1"}}
MJPEG = {"codec": "mjpeg", "pix_fmt": "yuvj420p"}


def moving_bar(number):
    """A frame whose number can be read from the place of its bar."""
    pixels = np.random.default_rng(number).integers(0, 60, (48, 128, 3), np.uint8)
    pixels[:, 4 * number : 4 * number + 4] = 250
    return av.VideoFrame.from_ndarray(pixels, "rgb24")


def record(name, frames=None, ticks=None, prepare=None, codec="libx264", sound_s=0, **settings):
    frames = frames or [moving_bar(number) for number in range(FRAMES)]
    flags = {"movflags": "faststart"} if name.endswith(".mp4") else {}
    with av.open(name, "w", container_options=flags) as file:
        settings = {"width": frames[0].width, "height": frames[0].height} | settings
        stream = file.add_stream(codec, 25, settings.pop("options", None))
        for key, value in ({"pix_fmt": "yuv420p"} | settings).items():
            setattr(stream.codec_context, key, value)
        sound = file.add_stream("aac", 8000) if sound_s else None
        if prepare:
            prepare(stream)
        for number, frame in enumerate(frames):
            frame.pts = ticks[number] if ticks else number
            frame.time_base = Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((2, 8000 * sound_s), "f4"), "fltp")
            silence.sample_rate = 8000
            silence.pts = 0
            file.mux([*sound.encode(silence), *sound.encode()])
    return Path(name)


def read(path):
    """Return the frames, and what was said to be wrong."""
    frames = []
    try:
        with video.open_video(path) as reader:
            for frame in reader:
                frames.append(frame)
    except video.UnreadableVideo as error:
        return frames, str(error)
    return frames, ""


def shown_number(frame):
    return int(frame.pixels.mean((0, 2)).reshape(-1, 4).mean(1).argmax())


def packets(path):
    with av.open(path) as file:
        return [(packet.pos, bytes(packet)) for packet in file.demux(video=0) if packet.size]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_frames_have_square_pixels_and_follow_the_display_matrix(degrees, is_mirrored):
    stored = np.zeros((32, 32, 3), np.uint8)
    stored[:8, :8] = 255
    path = record(
        "clip.mp4",
        [av.VideoFrame.from_ndarray(stored, "rgb24")],
        prepare=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored),
        sample_aspect_ratio=Fraction(2),
    )
    expected = np.rot90(stored.repeat(2, 1), degrees // 90)
    [frame], _ = read(path)
    np.testing.assert_array_equal(
        frame.pixels > 128, (expected[:, ::-1] if is_mirrored else expected) > 128
    )


@pytest.mark.parametrize(
    ("matrix", "colour_range", "rgb"),
    [
        (1, 1, (227, 68, 18)),
        (6, 1, (213, 54, 21)),
        (1, 2, (213, 73, 29)),
        (5, 2, (201, 62, 33)),
        (9, 1, (219, 58, 16)),
        (2, 1, (213, 54, 21)),
    ],
)
def test_the_copy_has_the_colours_and_tags_of_its_source(matrix, colour_range, rgb):
    planes = np.repeat(np.uint8([100, 90, 200]), [32 * 32, 256, 256]).reshape(48, 32)
    tags = {"colorspace": matrix, "color_range": colour_range, "color_primaries": 1, "color_trc": 1}
    path = record("clip.mp4", [av.VideoFrame.from_ndarray(planes, "yuv420p")], **tags)
    with video.open_video(path) as reader:
        [frame] = reader
        writer = video.Writer(Path("copy.mp4"), reader)
        writer.write(Image.fromarray(frame.pixels), frame)
        writer.close()
    np.testing.assert_allclose(frame.pixels[16, 16], rgb, atol=3)
    with av.open("copy.mp4") as copy:
        [copied] = copy.decode(video=0)
        assert {tag: getattr(copy.streams.video[0].codec_context, tag) for tag in tags} == tags
    np.testing.assert_allclose(copied.to_ndarray(), planes, atol=3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((f"a.{suffix}", H264) for suffix in ("MTS", "3gp", "flv", "h264", "avi")),
        ("a.mxf", {"codec": "mpeg2video"}),
        ("a.mpg", {"codec": "mpeg2video"}),
        ("a.wmv", {"codec": "wmv2"}),
        *((f"a.{suffix}", {"sound_s": 3}) for suffix in ("mkv", "mp4", "flv")),
    ],
)
def test_a_whole_video_has_no_faults(name, settings):
    frames, fault = read(record(name, **settings))
    assert (fault, name.lower().endswith(video.SUFFIXES)) == ("", True)
    assert [(frame.number, shown_number(frame), frame.seconds) for frame in frames] == [
        (number, number, number / 25) for number in range(FRAMES)
    ]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_a_pause_in_a_variable_rate_is_no_lost_frame(name):
    ticks = [number + 20 * (number > 9) for number in range(FRAMES)]
    frames, fault = read(record(name, ticks=ticks))
    assert ([frame.number for frame in frames], fault) == (list(range(FRAMES)), "")
    assert frames[15].seconds == 1.4


@pytest.mark.parametrize(
    ("name", "settings", "bad"),
    [
        ("a.avi", MJPEG, 5),
        ("a.avi", MJPEG, 29),
        ("a.mov", MJPEG, 0),
        ("a.mp4", H264, 5),
        ("a.mp4", H264, 0),
        ("a.mkv", H264, 10),
        ("a.mxf", {"codec": "mpeg2video"}, 5),
    ],
)
def test_frames_after_a_bad_one_keep_their_numbers(name, settings, bad):
    path = record(name, **settings)
    _, content = packets(path)[bad]
    path.write_bytes(path.read_bytes().replace(content, bytes(len(content))))
    frames, fault = read(path)
    lost = sorted(set(range(FRAMES)) - {frame.number for frame in frames})
    assert f"could not be decoded: {lost[0]}" in fault
    assert settings is not MJPEG or lost == [bad]
    assert [shown_number(frame) for frame in frames if frame.number >= 20] == [
        number for number in range(20, FRAMES) if number not in lost
    ]
    assert len(lost) <= 10
    assert all(frame.seconds == frame.number / 25 for frame in frames)


@pytest.mark.parametrize("name", ["a.mkv", "a.ts", "a.avi"])
def test_frames_that_the_container_loses_are_counted(name):
    path = record(name, **(MJPEG if name == "a.avi" else H264))
    places = [place for place, _ in packets(path)]
    content = bytearray(path.read_bytes())
    content[places[4] : places[7]] = bytes(places[7] - places[4])
    path.write_bytes(content)
    frames, fault = read(path)
    assert "could not be decoded" in fault
    assert (frames[-1].number, shown_number(frames[-1])) == (FRAMES - 1, FRAMES - 1)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv"])
@pytest.mark.parametrize("extra_bytes", [0, 100])
def test_a_video_that_is_cut_short_gives_its_frames_and_says_so(name, extra_bytes):
    path = record(name, **H264)
    path.write_bytes(path.read_bytes()[: packets(path)[20][0] + extra_bytes])
    frames, fault = read(path)
    assert [shown_number(frame) for frame in frames[:20]] == list(range(20))
    assert "is cut short" in fault


@pytest.mark.parametrize(("name", "codec"), [("a.mts", "libx264"), ("a.wmv", "wmv2")])
def test_a_cut_shows_in_the_size_of_a_file_without_a_stated_length(name, codec):
    path = record(name, codec=codec)
    path.write_bytes(path.read_bytes()[:-3001])
    frames, fault = read(path)
    assert (len(frames) > 10, "is cut short" in fault) == (True, True)


@pytest.mark.parametrize("suffix", [".mp4", ".mts", ".flv", ".h264", ".dav"])
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile a.ts",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.ts\n#EXT-X-ENDLIST",
    ],
)
def test_a_playlist_opens_no_other_file(suffix, playlist):
    record("a.ts", [moving_bar(0)] * 3)
    Path(f"list{suffix}").write_text(playlist)
    frames, fault = read(Path(f"list{suffix}"))
    assert (frames, fault.startswith(f"list{suffix}: ")) == ([], True)
