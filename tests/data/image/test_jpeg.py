"""Corrupt JPEG data is refused, and harmless deviations from the standard are not."""

import io

import numpy as np
import pytest
from PIL import Image

import fpn_trt
from fpn_trt.data import photos
from fpn_trt.data.image import jpeg
from tests.support.image_files import encode_with_pillow, read_whole, zero_bytes
from tests.support.images import make_mosaic

IMAGE = Image.fromarray(make_mosaic(1, 1)[0]).resize((331, 197))
ENCODINGS = {
    "4:2:0": (IMAGE, {}),
    "4:2:2": (IMAGE, {"subsampling": 1}),
    "4:4:4": (IMAGE, {"subsampling": 0}),
    "progressive": (IMAGE, {"progressive": True}),
    "restart markers": (IMAGE, {"restart_marker_rows": 1}),
    "RGB": (IMAGE, {"keep_rgb": True}),
    "gray": (IMAGE.convert("L"), {}),
    "CMYK": (IMAGE.convert("CMYK"), {}),
}
QUIRKS = {
    "none": lambda data: data,
    "trailer": lambda data: data + b"trailer",
    "stray bytes in header": lambda data: data.replace(b"\xff\xda", b"\0\0\xff\xda", 1),
    "stray bytes before end": lambda data: data[:-2] + b"twelve bytes" + data[-2:],
    "padding before end": lambda data: data[:-2] + bytes(3000) + data[-2:],
    "stray bytes before restart": lambda data: data.replace(b"\xff\xd2", b"twelve bytes\xff\xd2"),
    "unknown JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2"),
    "zero spectral selection": lambda data: data.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0", 1),
}
CORRUPTIONS = {
    "truncated": lambda data: data[:-200],
    "zeroed block": lambda data: zero_bytes(data, len(data) // 2, len(data) // 4),
    "lost block": lambda data: data[: len(data) // 2] + data[len(data) * 3 // 4 :],
    "repeated block": lambda data: data[:-2] + data[-600:],
}


def encode(encoding):
    image, options = ENCODINGS[encoding]
    return encode_with_pillow(image, "JPEG", quality=90, **options)


@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_read_matches_pillow_despite_harmless_quirk(encoding, quirk, caplog):
    data = encode(encoding)
    assert np.array_equal(read_whole(QUIRKS[quirk](data)), Image.open(io.BytesIO(data)).convert("RGB"))
    assert not caplog.records


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_read_refuses_corrupt_scan(encoding, corruption):
    with pytest.raises(fpn_trt.InputError, match="cannot be decoded"):
        photos.read(CORRUPTIONS[corruption](encode(encoding)))


@pytest.mark.parametrize("corruption", ["truncated", "zeroed block", "lost block"])
@pytest.mark.parametrize("quirk", ["stray bytes in header", "stray bytes before restart", "zero spectral selection"])
def test_harmless_quirk_does_not_hide_later_corruption(quirk, corruption):
    with pytest.raises(fpn_trt.InputError, match="cannot be decoded"):
        photos.read(CORRUPTIONS[corruption](QUIRKS[quirk](encode("restart markers"))))


def test_read_refuses_zeroed_block_that_leaves_few_bytes_unread():
    # Each block of a flat image takes 6 bits, so the few blocks that the zeros decode to leave few bytes unread.
    data = encode_with_pillow(Image.new("L", (256, 256), 128), "JPEG")
    offset = data.index(b"\xff\xda") + 10
    with pytest.raises(fpn_trt.InputError, match=r"\b(1[0-6]|\d) extraneous bytes"):
        photos.read(data[:offset] + bytes(288) + data[offset:])


def test_read_matches_pillow_for_subsampling_that_turbojpeg_rejects():
    # 3x2 luma blocks and two chroma blocks fill a unit. Each codes a difference of 0 and an end of block.
    header = encode_with_pillow(Image.new("RGB", (24, 16)), "JPEG").replace(b"\1\x22\0", b"\1\x32\0", 1)
    scan = int("001010" * 6 + "0000" * 2 + "1111", 2).to_bytes(6)
    data = header[: header.index(b"\xff\xda") + 14] + scan + b"\xff\xd9"
    assert np.array_equal(read_whole(data), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("encoding", sorted(ENCODINGS.keys() - {"CMYK"}))
def test_parse_plain_header_matches_pillow(encoding):
    image = Image.open(io.BytesIO(data := encode(encoding)))
    assert jpeg.parse_plain_header(data) == (image.height, image.width, image.mode, "progressive" in image.info)


def test_parse_plain_header_skips_color_profile_and_comment():
    data = encode_with_pillow(IMAGE, "JPEG", icc_profile=bytes(3000), comment=b"\xff\xc0")
    assert jpeg.parse_plain_header(data) == (197, 331, "RGB", False)


@pytest.mark.parametrize(
    "data",
    [
        encode("CMYK"),
        encode_with_pillow(IMAGE, "JPEG", exif=Image.Exif().tobytes()),
        encode_with_pillow(IMAGE, "JPEG", xmp=b'tiff:Orientation="6"'),
        encode_with_pillow(IMAGE, "MPO", save_all=True, append_images=[IMAGE]),
        encode("gray").replace(b"\xff\xc0\0\x0b\x08", b"\xff\xc0\0\x0b\x0c"),
        QUIRKS["stray bytes in header"](encode("gray")),
    ],
    ids=["CMYK", "EXIF", "XMP", "MPO", "12 bits", "stray bytes"],
)
def test_parse_plain_header_returns_none_for_other_headers(data):
    assert jpeg.parse_plain_header(data) is None


def test_parse_plain_header_returns_none_for_each_truncated_header():
    data = encode("4:2:0")
    assert {jpeg.parse_plain_header(data[:length]) for length in range(data.index(b"\xff\xda") + 4)} == {None}
