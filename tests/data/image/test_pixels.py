"""Samples become the same pixels in every format, whole and in tiles."""

import imagecodecs
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import fpn_trt
from fpn_trt.batch.tiling import large_image
from fpn_trt.data.image import levels
from tests.support.image_files import encode_tiff, encode_with_pillow, read_in_tiles, read_whole, write_raster

COLOR = np.random.default_rng(7).integers(0, 256, (70, 90, 3), np.uint8)
COLOR[0, 0] = 255
GRAY = COLOR[::-1, :, 0]
LOSSLESS_JP2 = {"driver": "JP2OpenJPEG", "reversible": "yes", "quality": 100}


def add_alpha(samples):
    return np.dstack([samples, np.full(samples.shape[:2], 65535, np.uint16)])


ENCODERS_16_BIT = {
    "RGB PNG": imagecodecs.png_encode,
    "RGBA PNG": lambda samples: imagecodecs.png_encode(add_alpha(samples)),
    "gray PNG": lambda samples: imagecodecs.png_encode(samples[..., 0].copy()),
    "gray and alpha PNG": lambda samples: imagecodecs.png_encode(add_alpha(samples[..., 0])),
    "JPEG 2000": lambda samples: imagecodecs.jpeg2k_encode(samples, codecformat="jp2", level=0),
    "PPM": lambda samples: b"P6 90 70 65535\n" + samples.astype(">u2").tobytes(),
    "plain PPM": lambda samples: b"P3 90 70 65535\n# A comment.\n" + " ".join(map(str, samples.flat)).encode(),
    "gray PGM": lambda samples: b"P5 90 70 65535\n" + samples[..., 0].astype(">u2").tobytes(),
    "TIFF": encode_tiff,
}


@pytest.fixture(params=["whole", "tiles"])
def read_pixels(request, tmp_path):
    """Return a function that reads a path, or bytes through a file, without or with `tile`."""

    def read(source):
        if isinstance(source, bytes):
            (tmp_path / "scene").write_bytes(source)
            source = tmp_path / "scene"
        return read_whole(source) if request.param == "whole" else read_in_tiles(source)[0]

    return read


@pytest.mark.parametrize("encoding", ENCODERS_16_BIT)
def test_16_bit_samples_are_scaled(encoding, read_pixels, caplog):
    expected = COLOR[..., [0, 0, 0]] if "gray" in encoding else COLOR
    assert np.array_equal(read_pixels(ENCODERS_16_BIT[encoding](COLOR * np.uint16(257))), expected)
    assert not caplog.records


@pytest.mark.parametrize("encoding", ENCODERS_16_BIT)
@pytest.mark.parametrize("factor", [16, 40])
def test_unscaled_samples_in_16_bits_are_refused(encoding, factor, read_pixels):
    with pytest.raises(fpn_trt.InputError, match="12 or 14 bits"):
        read_pixels(ENCODERS_16_BIT[encoding](COLOR * np.uint16(factor)))


@pytest.mark.parametrize(
    ("region", "value", "profile"),
    [(np.s_[:40], 65535, {"nodata": 65535}), (np.s_[:2], 65535, {}), (np.s_[0, :3], 30000, {})],
    ids=["no-data", "saturated", "hot pixels"],
)
def test_outliers_do_not_hide_12_bit_samples(region, value, profile, read_pixels, tmp_path):
    samples = COLOR * np.uint16(16)
    samples[region] = value
    with pytest.raises(fpn_trt.InputError, match="12 or 14 bits"):
        read_pixels(write_raster(tmp_path / "a.tif", samples, photometric="rgb", **profile))


def test_dark_16_bit_image_with_white_object_is_read(read_pixels):
    expected = COLOR // 8
    expected[:20] = 255
    assert np.array_equal(read_pixels(encode_tiff(expected * np.uint16(257))), expected)


@pytest.mark.parametrize(
    "encode",
    [
        lambda samples: imagecodecs.jpeg2k_encode(samples, codecformat="jp2", level=0, bitspersample=12),
        lambda samples: b"P6 90 70 4095\n" + samples.astype(">u2").tobytes(),
    ],
    ids=["JPEG 2000", "PPM"],
)
def test_stated_bit_depth_sets_white_level(encode, read_pixels):
    assert np.array_equal(read_pixels(encode((COLOR * (4095 / 255)).round().astype(np.uint16))), COLOR)


@pytest.mark.parametrize("profile", [{}, {"photometric": "minisblack"}, LOSSLESS_JP2], ids=["RGB", "gray", "JPEG 2000"])
def test_bands_are_ordered_by_their_roles(profile, read_pixels, tmp_path, caplog):
    path = write_raster(tmp_path / "a", COLOR[..., ::-1], roles=["blue", "green", "red"], **profile)
    assert np.array_equal(read_pixels(path), COLOR)
    assert not caplog.records


def test_roles_and_nodata_come_from_sidecar(read_pixels, tmp_path):
    samples = (COLOR[..., ::-1] / 255).astype(np.float32)
    samples[0] = -9999
    bands = "".join(
        f'<PAMRasterBand band="{band}"><NoDataValue>-9999</NoDataValue>'
        f"<ColorInterp>{role}</ColorInterp></PAMRasterBand>"
        for band, role in enumerate(["Blue", "Green", "Red"], start=1)
    )
    (tmp_path / "scene.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    assert np.array_equal(read_pixels(encode_tiff(samples))[1:], COLOR[1:])


def test_nan_is_black(read_pixels):
    data = encode_tiff(np.where(COLOR == 7, np.nan, COLOR / 255))
    assert np.array_equal(read_pixels(data), np.where(COLOR == 7, 0, COLOR))


@pytest.mark.parametrize("encoding", ["PNG", "TIFF", "premultiplied TIFF"])
def test_alpha_is_composited_on_white(encoding, read_pixels):
    alpha = np.full_like(GRAY, 255)
    alpha[:10], alpha[10:20] = 0, GRAY[10:20]
    opacity, rgba = alpha[..., None] / 255, np.dstack([COLOR, alpha])
    if encoding == "premultiplied TIFF":
        rgba[..., :3] = (COLOR * opacity).round()
        data = encode_tiff(rgba, extrasamples=["assocalpha"])
    else:
        data = encode_with_pillow(rgba, encoding)
    assert np.array_equal(read_pixels(data), (COLOR * opacity + 255 * (1 - opacity)).round())


def test_empty_image_with_zero_alpha_is_white(read_pixels, caplog):
    assert (read_pixels(encode_tiff(np.zeros((40, 40, 4), np.uint8), extrasamples=["unassalpha"])) == 255).all()
    assert not caplog.records


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode_tiff(np.dstack([COLOR, GRAY]), extrasamples=["unassalpha"]), "infrared"),
        (encode_tiff(np.dstack([COLOR, 0 * GRAY]), extrasamples=["unassalpha"]), "all zero"),
        (encode_tiff(COLOR.astype(np.float32)), "0 to 255"),
        (encode_tiff(COLOR, photometric="minisblack", planarconfig="contig"), "read as red, green, blue"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_likely_interpretation_is_used_with_one_warning(data, message, read_pixels, caplog):
    assert np.array_equal(read_pixels(data), COLOR)
    (warning,) = caplog.messages
    assert message in warning
    assert "scene" in warning


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode_tiff(np.dstack([COLOR, COLOR]), photometric="minisblack", planarconfig="contig"), "6 bands"),
        (encode_tiff(np.where(COLOR == 7, -9999, COLOR / 255)), "from -9999"),
        (encode_tiff(COLOR / 50), "white level is unknown"),
        (encode_tiff(GRAY.astype(np.complex64), photometric="minisblack"), "complex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_samples_are_refused_with_reason(data, message, read_pixels):
    with pytest.raises(fpn_trt.InputError, match=message):
        read_pixels(data)


def test_bands_and_value_range_apply_to_png(tmp_path):
    (path := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(COLOR[..., ::-1] * np.uint16(10)))
    assert np.array_equal(read_in_tiles(path, bands=(3, 2, 1), value_range=(0, 2550))[0], COLOR)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "LAB", "I;16"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_tiff_of_each_color_space_is_equal_whole_and_in_tiles(mode, orientation, tmp_path):
    if mode == "YCbCr":
        pytest.importorskip("PIL", "13.1")  # Pillow 12.3 refuses the YCbCr TIFF that it writes.
    band_count = 2 if mode == "I;16" else Image.getmodebands(mode)
    image = Image.frombytes(mode, (90, 70), np.dstack([COLOR, GRAY])[..., :band_count].tobytes())
    if mode == "P":
        image.putpalette(COLOR.tobytes()[:768])
    image.save(path := tmp_path / "a.tif", tiffinfo={274: orientation})
    assert np.array_equal(read_in_tiles(path)[0], read_whole(path))


@st.composite
def draw_raster(draw):
    """Draw samples and the options of `write_raster`, including those of files that must be refused."""
    driver = draw(st.sampled_from(["GTiff", "GTiff", "GTiff", "JP2OpenJPEG", "PNG"]))
    sample_types = [("uint8", 255, 0), ("uint16", 65535, 0), ("uint16", 4095, 0)]  # dtype, white level, stated bits.
    sample_types += [("uint16", 4095, 12), ("uint8", 15, 4), ("int16", 32767, 0)] * (driver != "PNG")
    sample_types += [("float32", 1, 0), ("float64", 255, 0), ("float32", 5, 0)] * (driver == "GTiff")
    dtype, white, bit_depth = draw(st.sampled_from(sample_types))
    shape = draw(st.integers(33, 80)), draw(st.integers(33, 80)), draw(st.integers(1, 4 if driver == "PNG" else 5))
    samples = (np.random.default_rng(draw(st.integers(0, 9))).random(shape) * white).astype(dtype)
    row_count = draw(st.integers(0, shape[0]))
    options = {"GTiff": {}, "JP2OpenJPEG": dict(LOSSLESS_JP2), "PNG": {"driver": "PNG"}}[driver]
    options |= {"nbits": bit_depth} if bit_depth else {}
    if driver != "PNG" and shape[2] >= 3 and draw(st.booleans()):
        options["roles"] = [*draw(st.permutations(["red", "green", "blue"])), "alpha", "undefined"][: shape[2]]
    if shape[2] in (2, 4) and draw(st.booleans()):
        samples[..., -1] = white
        samples[:row_count, :, -1] = 0
    if driver == "GTiff":
        options |= draw(st.sampled_from([{}, {"tiled": True, "blockxsize": 16, "blockysize": 32}, {"blockysize": 3}]))
        options |= draw(st.sampled_from([{}, {"compress": "lzw"}, {"interleave": "band"}, {"endianness": "big"}]))
        options |= draw(st.sampled_from([{}, {"photometric": "miniswhite"}, {"alpha": "premultiplied"}]))
        match draw(st.sampled_from(["none", "value", "mask"])):
            case "value":
                samples[:row_count] = options["nodata"] = draw(
                    st.sampled_from([-9999, np.nan] if "f" in dtype else [0])
                )
            case "mask":
                options["mask"] = np.indices(shape[:2])[0] >= row_count
    return samples, options


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(raster=draw_raster(), for_map=st.booleans())
def test_any_file_gives_same_pixels_whole_and_in_tiles(raster, for_map, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(large_image, "SLAB_PIXELS", 1)
    monkeypatch.setattr(levels, "BLOCK_SIZE", 16)  # The levels come from a part of the image, as for a large one.
    monkeypatch.setattr(levels, "BLOCK_COUNT", 4)
    samples, options = raster
    path = write_raster(tmp_path_factory.mktemp("raster") / "a", samples, **options)

    def get_outcome(read):
        try:
            return read().tolist()
        except fpn_trt.InputError as error:
            return str(error)

    expected = get_outcome(lambda: read_whole(path))
    assert "cannot be decoded" not in expected
    assert get_outcome(lambda: read_in_tiles(path, for_map=for_map)[0]) == expected
