"""Read a video frame by frame, upright, and write a copy with other pictures. PyAV does both."""

import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from detbench.core.arrays import Pixels
from detbench.core.errors import DetbenchError

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".ts")
USUAL_RATE, CLOCK = 25, Fraction(1, 90_000)
# A file must not lead FFmpeg to others, or to the network, as a playlist would.
_CONTAINERS = "mov,mp4,m4a,3gp,3g2,mj2,avi,matroska,webm,mpeg,mpegvideo,mpegts,asf"


class Frame(NamedTuple):
    number: int
    seconds: float
    share: float
    """Of the video, up to here."""
    pixels: Pixels


def require_pyav() -> None:
    if importlib.util.find_spec("av") is None:
        raise DetbenchError("Video needs PyAV: pip install av")


class Frames:
    """Go through it for the frames, and `write` a picture for each."""

    def __init__(self, source: Any, target: Path, closing: ExitStack) -> None:
        self._source, self._target, self._closing = source, target, closing
        self._rate = source.streams.video[0].average_rate or USUAL_RATE
        self._stream: Any = None
        self._seconds, self._last_tick = 0.0, -1

    def __iter__(self) -> Iterator[Frame]:
        length, start = (self._source.duration or 0) / 1e6, None
        for number, frame in enumerate(self._source.decode(video=0)):
            time = float(number / self._rate) if frame.time is None else frame.time
            start = time if start is None else start
            self._seconds = time - start
            pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            share = min(self._seconds / length, 1) if length else 0
            yield Frame(number, round(self._seconds, 4), share, np.ascontiguousarray(pixels))

    def write(self, picture: Image.Image) -> None:
        import av

        if self._stream is None:
            self._open(*(side + side % 2 for side in picture.size))  # H.264 needs even sides
        frame: Any = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")
        self._last_tick = max(self._last_tick + 1, round(self._seconds / CLOCK))
        frame.pts, frame.time_base = self._last_tick, CLOCK
        self._copy.mux(self._stream.encode(frame))

    def _open(self, width: int, height: int) -> None:
        import av

        self._copy: Any = self._closing.enter_context(av.open(self._target.absolute(), "w"))
        codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
        self._stream = self._copy.add_stream(
            codec, self._rate, {"preset": "ultrafast", "crf": "20"}
        )
        encoder = self._stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width, height, "yuv420p"
        if codec == "libx264":
            encoder.time_base = CLOCK
        self._closing.callback(lambda: self._copy.mux(self._stream.encode()))


@contextmanager
def redrawn(source: Path, target: Path, failure: type[Exception]) -> Iterator[Frames]:
    """Raises `failure` where the source is broken. What came before that is kept."""
    import av

    try:
        with ExitStack() as closing:
            file = closing.enter_context(open(source, "rb"))
            options = {"format_whitelist": _CONTAINERS}
            container = closing.enter_context(av.open(file, "r", container_options=options))
            if not container.streams.video:
                raise failure(f"{source}: has no video in it")
            yield Frames(container, target, closing)
    except (av.FFmpegError, PermissionError) as error:
        raise failure(f"{source}: cannot read the video: {error.strerror}") from None
