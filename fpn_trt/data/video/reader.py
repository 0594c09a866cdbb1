"""Read video files through PyAV."""

import itertools
import math
import threading
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpn_trt.data.image.formats import import_optional
from fpn_trt.data.video.completeness import CompletenessCheck
from fpn_trt.errors import InputError
from fpn_trt.utils.filesystem import require_regular_file
from fpn_trt.utils.text import escape_text, format_count

# FFmpeg detects the format from the content, and playlists such as HLS would make it open other files or the network.
_CONTAINERS = "asf,avi,flv,h264,hevc,ivf,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg,yuv4mpegpipe"
_LOCAL_ONLY = {"protocol_whitelist": "file", "format_whitelist": _CONTAINERS}
MAX_DECODER_DELAY = 32  # More packets than a decoder holds at once.
MIN_CODED_BYTES = 16  # A smaller packet only tells the decoder to repeat a frame.
_thread_state = threading.local()


class VideoFrame(NamedTuple):
    frame_index: int  # Counts the decoded frames from 0.
    time: float  # Seconds from the start of the video.
    av_frame: Any  # An `av.VideoFrame`.

    @property
    def size(self) -> tuple[int, int]:
        """The stored height and width."""
        return self.av_frame.height, self.av_frame.width

    def to_rgb(self) -> np.ndarray:
        """Return (height, width, 3) RGB in display orientation. Any thread may call this."""
        if not hasattr(_thread_state, "reformatter"):
            _thread_state.reformatter = import_av().video.reformatter.VideoReformatter()
        try:
            pixels = _thread_state.reformatter.reformat(self.av_frame, format="rgb24", threads=2).to_ndarray()
        except import_av().FFmpegError as error:
            raise InputError(f"its colors cannot be converted ({error.strerror}); encode it as H.264.") from error
        transposed, flips = self.get_orientation()
        return np.flip(pixels.transpose(1, 0, 2) if transposed else pixels, flips)

    def get_orientation(self) -> tuple[bool, tuple[int, ...]]:
        """Return whether the display matrix transposes the frame, and which of the two axes it then flips."""
        if (matrix := self.av_frame.side_data.get("DISPLAYMATRIX")) is None:
            return False, ()
        x_to_x, x_to_y, _, y_to_x, y_to_y = np.frombuffer(matrix, np.int32)[:5].tolist()
        transposed = abs(x_to_y) > abs(x_to_x)
        steps = (x_to_y, y_to_x) if transposed else (y_to_y, x_to_x)
        return transposed, tuple(axis for axis, step in enumerate(steps) if step < 0)


class VideoReader:
    """Decodes a file's main video stream on `thread_count` threads. With 0, FFmpeg chooses the count."""

    def __init__(self, path: Path, thread_count: int = 0) -> None:
        self._path, self.name = path.absolute(), escape_text(path)
        require_regular_file(path)
        self._container = _open_container(path)
        self._stream = stream = self._container.streams.best("video")
        if stream is None or stream.codec_context is None:
            self.close()
            raise InputError(f"{self.name} has no video stream that can be decoded; convert it to H.264 in MP4.")
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", thread_count
        self.frame_rate: Fraction = stream.guessed_rate or stream.average_rate or Fraction(25)
        self.pixel_aspect: Fraction = stream.sample_aspect_ratio or Fraction(1)  # In display orientation.
        self._check, self._frame_count = CompletenessCheck(self._path, self._container, stream), 0
        self._timestamps = array("d")  # Seconds, by packet index. NaN in a raw stream.
        self._stores_only_dts = self._container.format.name in ("avi", "asf")

    def close(self) -> None:
        self._container.close()

    def describe_damage(self) -> str | None:
        """Return the error message for a damaged file. Call this after `read_frames` has ended."""
        if not self._frame_count:
            return f"{self.name} has no frame that can be decoded; copy it again, or convert it to H.264 in MP4."
        return self._check.first_error and (
            f"{self.name} is damaged: {self._check.first_error}. Used the "
            f"{format_count(self._frame_count, 'frame')} that could be read; copy it again to get the rest."
        )

    def read_frames(self) -> Iterator[VideoFrame]:
        """Yield every frame that can be decoded, in presentation order, continuing past any damage."""
        interval, start_time = 1 / float(self.frame_rate), self._check.start_time
        timestamp = start_time - interval
        for number, frame in enumerate(self._decode_all()):
            index = frame.dts if self._stores_only_dts else frame.pts
            stored = math.nan if index is None else self._timestamps[index]
            if self._stores_only_dts:  # A frame's `dts` is that of the later packet at which the decoder output it.
                stored -= self._stream.codec_context.reorder_depth * interval
                stored = stored if stored > timestamp or not number else math.nan
            timestamp = timestamp + interval if math.isnan(stored) else stored
            if not number:
                start_time = min(start_time, timestamp)
                self.pixel_aspect = 1 / self.pixel_aspect if abs(frame.rotation) == 90 else self.pixel_aspect
            self._frame_count = number + 1
            self._check.add_frame(frame, timestamp)
            yield VideoFrame(number, timestamp - start_time, frame)
        self._check.finish(partial(_open_container, self._path))

    def _decode_all(self) -> Iterator[Any]:
        """Yield PyAV's frames.

        A decoder holds a packet for each of its threads. If one of those fails while it is flushed, PyAV drops the
        error and all later frames. So if one of the last packets gave no frame, they are decoded again on one thread.
        """
        keyframes = deque([0], MAX_DECODER_DELAY + 1)
        for packet in self._read_packets():
            if packet.is_keyframe:
                keyframes.append(packet.pts)
            yield from self._decode(self._stream, packet)
        tail_start = max(0, len(self._timestamps) - MAX_DECODER_DELAY)
        if not (missing := {index for index in self._check.undecoded if index >= tail_start}):
            return
        try:
            reader = VideoReader(self._path, thread_count=1)
        except InputError:
            self._check.report("frames are missing, and the file can no longer be opened to read them again")
            return
        with closing(reader):
            for packet in itertools.islice(reader._read_packets(), max(i for i in keyframes if i <= tail_start), None):
                yield from (frame for frame in self._decode(reader._stream, packet) if frame.pts in missing)

    def _decode(self, stream: Any, packet: Any) -> list[Any]:
        try:
            return stream.decode(packet)
        except import_av().FFmpegError as error:
            self._check.report(f"a frame cannot be decoded ({error.strerror})")
            return []

    def _read_packets(self) -> Iterator[Any]:
        """Yield the video packets, with their index as `pts` and `dts`, then the empty one that flushes the decoder.

        A truncated last packet is omitted, since it would give only part of a frame.
        """
        time_base, corrupt_packets = float(self._stream.time_base), list[Any]()
        for index, packet in enumerate(self._demux()):
            self._timestamps.append(math.nan if packet.pts is None else packet.pts * time_base)
            packet.pts = packet.dts = index
            if packet.size >= MIN_CODED_BYTES and not packet.is_discard:
                self._check.undecoded[index] = self._timestamps[index]
            yield from corrupt_packets
            corrupt_packets = [packet] if packet.is_corrupt else []
            if corrupt_packets:
                self._check.report("data is missing", self._timestamps[index])
            else:
                yield packet
        yield import_av().Packet()

    def _demux(self) -> Iterator[Any]:
        """Yield the video stream's packets, and pass those of all streams to the completeness check."""
        stream, position = self._stream, 0
        # An AVI's timestamps count chunks, so after a lost one only its index, of 8-byte chunk headers, has them right.
        indexed_dts = {entry.pos + 8: entry.timestamp for entry in stream.index_entries if self._stores_only_dts}
        try:
            for packet in filter(lambda packet: packet.size, self._container.demux()):
                is_video = packet.stream_index == stream.index
                if is_video and self._stores_only_dts and packet.dts is not None:
                    packet.pts = packet.dts = max(packet.dts, indexed_dts.get(packet.pos, packet.dts))
                self._check.add_packet(packet)
                if is_video and self._check.is_mpeg_stream and (packet.pos or position) < position:
                    # FFmpeg holds the last packet of a replaced stream id until the file ends.
                    self._check.report("a frame is lost where two recordings are joined")
                elif is_video:
                    position = packet.pos or position
                    yield packet
        except import_av().FFmpegError as error:
            self._check.report(f"reading failed ({error.strerror})")
        except IndexError:  # After the last packet, PyAV looks up streams that began too late for it to list them.
            pass


def _open_container(path: Path, **options: str) -> Any:
    av, url, name = import_av(), f"file:{path.absolute()}", escape_text(path)
    try:
        container = av.open(url, container_options=_LOCAL_ONLY | options)
        if container.format.name != "mpegts":
            return container
        container.close()  # Reopen it to follow a change of stream id. PyAV warns of this option for other formats.
        return av.open(url, container_options=_LOCAL_ONLY | options | {"merge_pmt_versions": "1"})
    except OSError as error:
        raise InputError(f"{name} cannot be opened ({error.strerror}); check its path and permissions.") from error
    except av.FFmpegError as error:
        raise InputError(
            f"{name} cannot be read as a video ({error.strerror}). Playlists are not opened, and a truncated MP4 may "
            "have lost its index; copy it again, or convert it to MP4."
        ) from error


def import_av() -> Any:
    return import_optional("av", "video", "a video")
