"""Read a video's frames as a player shows them, and write an annotated copy, using PyAV.

A packet is a piece of compressed data, which usually decodes to one frame. Its `pts` is the time at
which it is shown and its `dts` the time at which it is decoded, in ticks of `time_base`.
"""

import importlib.util
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from detbench.core.arrays import Pixels
from detbench.core.errors import DetbenchError, counted, some_of
from detbench.core.files import naming
from detbench.core.images import MAX_PIXELS

SUFFIXES = tuple(
    """.mp4 .m4v .mov .3gp .3g2 .avi .mkv .webm .mpg .mpeg .vob .mod .tod .wmv .asf .ts .mts .m2ts
    .m2t .flv .mxf .dv .dav .ogv .h264 .264 .h265 .265 .hevc""".split()
)
# FFmpeg's demuxers that read only their own file. A playlist could lead to other files or hosts.
PLAIN_CONTAINERS = "mov,avi,matroska,mpeg,mpegvideo,mpegts,asf,flv,mxf,dv,dhav,ogg,h264,hevc"
DEFAULT_FPS = 25  # FFmpeg's own default
TICK_S = Fraction(1, 90_000)  # the MPEG clock
# Set by judgement: headers round, and may leave out the codec's delay.
LENGTH_TOLERANCE_FRAMES = 2.5
AUDIO_DELAY_S = 0.3  # a stated length may include up to 2,112 samples of AAC priming, at 8 kHz
# These formats consist of equally long packets or frames, which have one of these sizes.
UNIT_BYTES = {"mpegts": (188, 192, 204), "dv": (120_000, 144_000)}
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")  # that object's GUID
# Set by judgement: how much of an ASF file is searched for its File Properties object.
ASF_HEADER_BYTES = 1 << 16
# Set by judgement: Matroska and FLV put some tens of bytes between packets.
MAX_PACKET_OVERHEAD_BYTES = 256
# Values of ITU-T H.273, as FFmpeg uses them.
UNTAGGED_MATRIX = 2
BT601_MATRIX = 5
OTHER_YUV_MATRICES = (1, 4, 6, 7, 9)


class Frame(NamedTuple):
    """One decoded frame, as upright RGB, with its place in the video."""

    number: int
    """The frame's position in the video, from 0. Frames that cannot be decoded are counted too."""
    seconds: float
    """The time at which it is shown, counted from the first frame."""
    share: float
    """How much of the video's length lies before this frame, from 0 to 1, or 0 if unknown."""
    pixels: Pixels
    decoded: Any
    """PyAV's frame, which has the colour tags."""


class UnreadableVideo(DetbenchError):
    """Some or all of a video's frames cannot be read."""


def require_pyav() -> None:
    if importlib.util.find_spec("av") is None:
        raise DetbenchError("Video needs PyAV: pip install av")


class Reader:
    """Iterates over a video's frames, carrying on past damage.

    After the last frame, it raises `UnreadableVideo` if frames were lost or damaged, or if the file
    is cut short.
    """

    def __init__(self, path: Path, container: Any) -> None:
        """Prepare to decode the first video stream of an open PyAV container."""
        self._path = path
        self._container = container
        self._format = container.format.name.partition(",")[0]
        self._stream = container.streams.video[0]
        self.decoder = self._stream.codec_context
        # With more threads, FFmpeg does not say which frame an error belongs to.
        self.decoder.thread_count = 1
        is_raw = self._format in ("h264", "hevc")
        self.fps = (self.decoder.framerate if is_raw else self._stream.average_rate) or DEFAULT_FPS
        # AVI and raw streams store no display times, and B-frames come in another order.
        self._has_times = not is_raw and not (self._format == "avi" and self.decoder.has_b_frames)
        self._packet_times_s: dict[int, float] = {}
        """Without display times, the nth frame is shown at the time of the nth packet."""
        self._pending_packets: dict[int, bool] = {}
        """The timestamp of each packet that has given no frame yet, and whether it failed."""
        self._has_seen_damage = False
        self._has_steady_rate = True
        self._problems: list[str] = []

    def __iter__(self) -> Iterator[Frame]:
        """Yield the frames in display order, skipping the numbers of frames that were lost."""
        length_s = (self._container.duration or 0) / 1e6
        lost: list[int] = []
        damaged: list[int] = []
        orientations: dict[int, tuple[bool, float]] = {}
        number = 0
        start_s = None
        previous_s: float | None = None
        for frame in self._decode():
            if self._has_times and frame.time is not None:
                time_s = frame.time
            else:
                # Assume a step of one frame, so that only packets can show a loss. In a format
                # without display times, the time is corrected below, once `number` is known.
                time_s = 0.0 if previous_s is None else previous_s + 1 / float(self.fps)
            step_s = None if previous_s is None else time_s - previous_s
            missing = self._count_lost(frame, step_s)
            lost += range(number, number + missing)
            number += missing
            if not self._has_times:
                time_s = self._packet_times_s.pop(number, time_s + missing / float(self.fps))
            if start_s is None:
                start_s = time_s - number / float(self.fps)
            if frame.is_corrupt:
                damaged.append(number)
            # Side data keeps its frame alive until the garbage collector runs, so read it seldom.
            # This assumes that frames with the same rotation also have the same mirroring.
            if frame.rotation not in orientations:
                orientations[frame.rotation] = _orientation(frame)
            pixels = self._as_shown(frame, *orientations[frame.rotation])
            share = min((time_s - start_s) / length_s, 1) if length_s else 0
            yield Frame(number, round(time_s - start_s, 4), share, pixels, frame)
            number += 1
            previous_s = time_s
        if not number:
            raise UnreadableVideo(f"{self._path}: has no frames that can be decoded")
        lost += range(number, number + sum(self._pending_packets.values()))
        for numbers, problem in [(lost, "could not be decoded"), (damaged, "decoded with errors")]:
            if numbers:
                self._problems.append(
                    f"{counted(len(numbers), 'frame')} {problem}: {some_of(numbers)}"
                )
        if self._problems:
            raise UnreadableVideo(f"{self._path}: {'; '.join(self._problems)}")

    def _decode(self) -> Iterator[Any]:
        """Yield every frame that the decoder gives, going on after a packet that it rejects."""
        import av

        for index, packet in enumerate(self._packets()):
            if packet is not None and not self._has_times:
                packet.pts = index
                if self._format == "avi" and packet.dts is not None:
                    self._packet_times_s[index] = float(packet.dts * packet.time_base)
            try:
                frames = self.decoder.decode(packet)
            except av.FFmpegError:
                frames = None
            if packet is not None and packet.pts is not None and not packet.is_discard:
                self._pending_packets[packet.pts] = frames is None
            self._has_seen_damage |= frames is None or any(frame.is_corrupt for frame in frames)
            for frame in frames or ():
                frame.time_base = self._stream.time_base
                yield frame

    def _packets(self) -> Iterator[Any]:
        """Yield the video stream's packets, and then `None` to drain the decoder.

        It also records any sign that the file is damaged or cut short.
        """
        import av

        ends_s: dict[int, float] = {}
        next_byte = None
        ends_mid_packet = False
        try:
            for packet in self._container.demux():
                if not packet.size:
                    continue
                if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
                    end_s = float((ticks + (packet.duration or 0)) * packet.time_base)
                    ends_s[packet.stream.index] = max(end_s, ends_s.get(packet.stream.index, 0))
                if self._format in ("matroska", "flv") and packet.pos is not None:
                    # These demuxers skip damaged bytes without reporting an error.
                    skipped = packet.pos - (next_byte or packet.pos)
                    self._has_seen_damage |= skipped > MAX_PACKET_OVERHEAD_BYTES
                    next_byte = max(packet.pos, next_byte or 0) + packet.size
                self._has_seen_damage |= packet.is_corrupt
                ends_mid_packet = packet.is_corrupt  # FFmpeg marks a partly read packet corrupt
                if packet.stream.index == self._stream.index:
                    yield packet
        except av.FFmpegError as error:
            self._problems.append(f"cannot be read to its end ({error.strerror})")
        found_s, stated_s = self._lengths_s(ends_s)
        tolerance_s = LENGTH_TOLERANCE_FRAMES / float(self.fps)
        tolerance_s += AUDIO_DELAY_S if self._container.streams.audio else 0
        if stated_s - found_s > tolerance_s:
            self._problems.append(f"is cut short, at {found_s:.2f} s of {stated_s:.2f} s")
        elif ends_mid_packet or self._size_shows_truncation():
            self._problems.append(f"is cut short, at {found_s:.2f} s")
        yield None

    def _lengths_s(self, ends_s: dict[int, float]) -> tuple[float, float]:
        """Return the length that was read and the length in the header, which is 0 if absent.

        `ends_s` holds the time at which each stream's last packet ends, by the stream's index.
        """
        stream = self._stream
        if self._format in ("matroska", "flv", "asf"):  # these give the longest stream's length
            return max(ends_s.values(), default=0), (self._container.duration or 0) / 1e6
        ticks = {"avi": stream.frames, "mov": stream.duration, "mxf": stream.duration}
        return ends_s.get(stream.index, 0), float((ticks.get(self._format) or 0) * stream.time_base)

    def _size_shows_truncation(self) -> bool:
        """Return whether the file's size shows a cut that FFmpeg does not report."""
        size = self._path.stat().st_size
        if self._format == "asf":
            with open(self._path, "rb") as file:
                properties = file.read(ASF_HEADER_BYTES).partition(ASF_FILE_PROPERTIES)[2]
            return size < int.from_bytes(properties[24:32], "little")  # its File Size field
        # The file is cut if its size is a multiple of none of the possible unit sizes.
        return all(size % unit for unit in UNIT_BYTES.get(self._format, (1,)))

    def _count_lost(self, frame: Any, step_s: float | None) -> int:
        """Count the frames that are missing just before `frame`.

        `step_s` is the time since the previous frame, or `None` for the first. The evidence is
        earlier packets that never gave a frame. A gap in time alone counts only in a damaged video
        whose frame rate has been steady, because a variable frame rate leaves gaps too.
        """
        if frame.pts is None:
            return 0
        self._pending_packets.pop(frame.pts, None)
        # Each earlier packet that gave no frame has an entry: whether the decoder rejected it.
        overdue = [
            self._pending_packets.pop(pts) for pts in list(self._pending_packets) if pts < frame.pts
        ]
        failed = sum(overdue)
        # A recording may well begin before its first keyframe, so packets without a frame at the
        # start count as lost only if one of them was rejected.
        if step_s is None:
            return len(overdue) if failed else 0
        # How many frames would fit between this one and the last, at the nominal rate.
        gap_frames = round(step_s * float(self.fps)) - 1
        # An interlaced frame may come in two packets, so a packet without a frame proves no loss.
        # In other video such a packet counts, as far as the gap in time has room for it.
        lost = max(failed, 0 if frame.interlaced_frame else min(len(overdue), gap_frames))
        if self._has_seen_damage and self._has_steady_rate:
            return max(lost, gap_frames)  # whole packets may be gone
        self._has_steady_rate &= gap_frames == lost
        return lost

    def _as_shown(self, frame: Any, is_mirrored: bool, clockwise_degrees: float) -> Pixels:
        """Return a frame as upright RGB, with its width scaled so that its pixels are square."""
        width = max(1, round(frame.width * float(self._stream.sample_aspect_ratio or 1)))
        if width * frame.height > MAX_PIXELS:
            raise UnreadableVideo(f"{self._path}: its frames are too large: {width}x{frame.height}")
        pixels = frame.to_ndarray(format="rgb24", width=width)
        if is_mirrored or clockwise_degrees:
            picture = Image.fromarray(pixels)
            picture = ImageOps.mirror(picture) if is_mirrored else picture
            pixels = np.array(picture.rotate(-clockwise_degrees, Image.Resampling.BILINEAR, True))
        return np.ascontiguousarray(pixels)


def _orientation(frame: Any) -> tuple[bool, float]:
    """Split a frame's display matrix into a left-right mirroring and then a clockwise rotation."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 0
    # The point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_mirrored = a * d < b * c
    sign = -1 if is_mirrored else 1
    return is_mirrored, round(math.degrees(math.atan2(sign * b, sign * a)))


@contextmanager
def open_video(path: Path) -> Iterator[Reader]:
    """Open a video, or raise `UnreadableVideo`."""
    import av

    with ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
            # `sortdts` reads an AVI by its index, so that a damaged chunk keeps its place.
            options = {"format_whitelist": PLAIN_CONTAINERS, "fflags": "+sortdts"}
            container = stack.enter_context(av.open(file, "r", container_options=options))
        except (av.FFmpegError, OSError) as error:
            raise UnreadableVideo(f"{path}: cannot read the video: {error.strerror}") from None
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise UnreadableVideo(f"{path}: has no video that can be decoded")
        yield Reader(path, container)


class Writer:
    """Writes an MP4 with the timing and the colour tags of the video that `source` reads."""

    def __init__(self, path: Path, source: Reader) -> None:
        self._path = path
        self._source = source
        self._container: Any = None
        self._stream: Any = None
        self._last_tick = -1

    def write(self, picture: Image.Image, original: Frame) -> None:
        """Add a picture in the place of one of the source's frames."""
        import av

        with naming(self._path):
            if self._stream is None:
                self._open(picture.size, original.decoded)
            encoder = self._stream.codec_context
            # FFmpeg reads an untagged video as BT.601, so this gives the source's values back.
            matrix = BT601_MATRIX if encoder.colorspace == UNTAGGED_MATRIX else encoder.colorspace
            frame: Any = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24").reformat(
                encoder.width,
                encoder.height,
                encoder.pix_fmt,
                dst_colorspace=matrix,
                dst_color_range=encoder.color_range,
            )
            self._last_tick = max(self._last_tick + 1, round(original.seconds / TICK_S))
            frame.pts = self._last_tick
            frame.time_base = TICK_S
            self._container.mux(self._stream.encode(frame))

    def _open(self, size: tuple[int, int], first: Any) -> None:
        """Create the file and its encoder, for pictures of `size` and the first frame's colours."""
        import av

        # FFmpeg would take the start of a relative name such as `rtp:1.mp4` for a protocol.
        self._container = av.open(self._path.absolute(), "w")
        codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
        options = {"preset": "ultrafast", "crf": "20"}  # only libx264 has these options
        self._stream = self._container.add_stream(codec, self._source.fps, options)
        encoder = self._stream.codec_context
        encoder.width, encoder.height = (side + side % 2 for side in size)  # H.264 needs even sides
        encoder.pix_fmt = "yuv420p"
        is_yuv = first.colorspace in (UNTAGGED_MATRIX, *OTHER_YUV_MATRICES)
        encoder.colorspace = first.colorspace if is_yuv else BT601_MATRIX
        encoder.color_range = first.color_range
        encoder.color_primaries = self._source.decoder.color_primaries
        encoder.color_trc = self._source.decoder.color_trc
        # MPEG-4 allows at most 65,535 ticks a second, so it keeps its default time base.
        if codec == "libx264":
            encoder.time_base = TICK_S

    def close(self) -> None:
        """Finish the file, so that it plays up to the last picture."""
        if self._stream is not None:
            with naming(self._path), self._container:
                self._container.mux(self._stream.encode())
