"""Decode JPEG data strictly: every libjpeg warning is an error, except those for deviations that change no pixel.

simplejpeg gives the same pixels as Pillow, which hides the warnings and holds the GIL for too long to keep a GPU busy.
"""

import re
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

MAX_STRAY_BYTES = 16  # More unread bytes, unless they are padding, mean that the decoder lost synchronization.
MIN_ZEROED_BYTES = 128  # Scan data with the standard Huffman tables has no such run of zeros.
_HEADER_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_RESTART_MARKER = re.compile(rb"\xff([\xd0-\xd7])")
# Only a Huffman decoder knows where scan data ends, and TurboJPEG passes libjpeg's finding on as text alone.
_STRAY_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker")
_SEQUENTIAL_FRAME_MARKERS, _START_OF_SCAN, _APP0, _END_OF_IMAGE = (0xC0, 0xC1, 0xC9), 0xDA, 0xE0, b"\xff\xd9"
PLAIN_HEADER_BYTES = 16 << 10  # The prefix of a file that `parse_plain_header` needs, unless it has a large profile.
# Tables, the restart interval, comments, JFIF, an ICC profile and Adobe's transform. The lengths hold their fields.
_MIN_PLAIN_SEGMENT_LENGTHS = {0xFFC4: 2, 0xFFDB: 2, 0xFFDD: 4, 0xFFFE: 2, 0xFFE0: 16, 0xFFE2: 16, 0xFFEE: 14}
_SEGMENT_START, _FRAME_FIELDS = struct.Struct(">HH"), struct.Struct(">BHHB")


class JpegFrame(NamedTuple):
    height: int
    width: int
    mode: str  # As Pillow names it.
    is_progressive: bool


class UnsupportedJpegError(ValueError):
    """TurboJPEG rejects the header, as it does for unusual chroma subsampling, and has read no scan data."""


def parse_plain_header(prefix: bytes) -> JpegFrame | None:
    """Return the frame of an 8-bit gray or color JPEG that starts with `prefix` and cannot have an orientation.

    Return None for any other file, and for any unusual header. Pillow reads those, but holds the GIL ten times as long.
    """
    if not prefix.startswith(b"\xff\xd8"):
        return None
    frame, offset = None, 2
    while offset + _SEGMENT_START.size + _FRAME_FIELDS.size <= len(prefix):
        marker, length = _SEGMENT_START.unpack_from(prefix, offset)
        if marker == 0xFFDA:  # The first scan.
            return frame
        if 0xFFC0 <= marker <= 0xFFC2 and frame is None:
            bit_depth, height, width, band_count = _FRAME_FIELDS.unpack_from(prefix, offset + 4)
            if bit_depth != 8 or band_count not in (1, 3) or length != 8 + 3 * band_count or not height * width:
                return None
            frame = JpegFrame(height, width, "RGB" if band_count == 3 else "L", is_progressive=marker == 0xFFC2)
        elif length < _MIN_PLAIN_SEGMENT_LENGTHS.get(marker, 1 << 16) or (
            marker == 0xFFE2 and not prefix.startswith(b"ICC_PROFILE\0", offset + 4)
        ):
            return None
        offset += 2 + length
    return None


def decode_jpeg(data: bytes, colorspace: str) -> np.ndarray:
    """Return uint8 (height, width, band_count) samples in `colorspace`. Raise ValueError if `data` is corrupt."""
    try:
        return simplejpeg.decode_jpeg(data, colorspace)
    except ValueError:  # libjpeg reports only its first warning, so a harmless one must not hide the next.
        header, scans = _normalize_header(data)
    data = header + scans
    try:
        simplejpeg.decode_jpeg_header(data, strict=False)
    except ValueError as error:
        raise UnsupportedJpegError(*error.args) from error
    try:
        return simplejpeg.decode_jpeg(data, colorspace)
    except ValueError as error:
        warning = _STRAY_BYTES_WARNING.search(str(error))
        if not (warning and _are_stray_bytes_harmless(scans, int(warning[1]))):
            raise
    return simplejpeg.decode_jpeg(data, colorspace, strict=False)


def _normalize_header(data: bytes) -> tuple[bytes, bytes]:
    """Split `data` after the first scan's header. Drop stray bytes, and reset the fields that cameras get wrong."""
    header, offset, is_sequential = bytearray(data[:2]), 2, False
    while match := _HEADER_MARKER.search(data, offset):
        start, marker = match.start(), match[0][1]
        offset = match.end() + int.from_bytes(data[start + 2 : start + 4])
        segment = bytearray(data[start:offset])
        is_sequential |= marker in _SEQUENTIAL_FRAME_MARKERS
        if marker == _APP0 and segment[4:9] == b"JFIF\0":
            segment[9:10] = b"\1"  # The major version.
        if marker == _START_OF_SCAN and is_sequential:
            segment[-3:] = b"\0\x3f\0"  # The spectral selection, which only a progressive scan uses.
        header += segment
        if marker == _START_OF_SCAN:
            break
    return bytes(header), data[offset:]


def _are_stray_bytes_harmless(scans: bytes, byte_count: int) -> bool:
    """Return whether `byte_count` unread bytes are few or are padding, and the scans show no other damage."""
    scans, end_marker, _ = scans.partition(_END_OF_IMAGE)
    intervals = _RESTART_MARKER.split(scans)[::2]
    is_padding = any(len(part) > byte_count and len(set(part.rstrip(b"\xff")[-byte_count:])) == 1 for part in intervals)
    restarts_are_complete = all(
        marker[0] % 8 == index % 8
        for scan in scans.split(b"\xff\xda")
        for index, marker in enumerate(_RESTART_MARKER.findall(scan))
    )
    has_zeroed_block = any(bytes(MIN_ZEROED_BYTES) in part.rstrip(b"\0\xff") for part in intervals)
    is_intact = bool(end_marker) and restarts_are_complete and not has_zeroed_block
    return is_intact and (byte_count <= MAX_STRAY_BYTES or is_padding)
