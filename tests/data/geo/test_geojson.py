"""Detections as GeoJSON features."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

import fpn_trt
from fpn_trt.data.geo.geojson import Georeferencer
from fpn_trt.data.geo.raster import Raster
from fpn_trt.data.host_detections import HostDetections
from fpn_trt.data.image.pixels import PixelFormat
from tests.support.image_files import UTM_COEFFICIENTS, UTM_CRS, drop_file_names, write_raster
from tests.support.images import make_mosaic
from tests.support.models import build_detector
from tests.support.processes import run_cli
from tests.support.results import read_rows

rasterio = pytest.importorskip("rasterio")
warp, features = pytest.importorskip("rasterio.warp"), pytest.importorskip("rasterio.features")
pytestmark = pytest.mark.filterwarnings("error::rasterio.errors.NotGeoreferencedWarning")
PIXELS = make_mosaic(2, 2)[0]
GEOSTATIONARY_CRS = "+proj=geos +h=35785831 +ellps=WGS84"  # The earth's edge is about 5,430 km from the origin.


@pytest.fixture(scope="module")
def detector(bundle):
    return fpn_trt.load(bundle, device="cpu")


@pytest.fixture(scope="module")
def expected_rows(detector, tmp_path_factory):
    path = write_raster(tmp_path_factory.mktemp("coco") / "a.tif", PIXELS)
    rows = read_rows(fpn_trt.predict(detector, path, path.with_suffix(".json"), tile=192))
    assert len(rows) > 15
    return drop_file_names(rows)


def to_pixels(points, crs=UTM_CRS, coefficients=UTM_COEFFICIENTS):
    x, y = np.array(warp.transform("EPSG:4326", crs, *np.array(points).T.tolist()))
    return np.linalg.solve(np.reshape([*coefficients, 0, 0, 1], (3, 3)), [x, y, np.ones(len(x))])[:2].T


def is_counterclockwise(ring):
    x, y = (np.array(ring) - ring[0]).T
    return x[:-1] @ y[1:] > x[1:] @ y[:-1]


def predict_rows_and_features(model_name, directory):
    detector = fpn_trt.accelerate(build_detector(model_name))
    detector.score_thresh = 0.9
    path = write_raster(directory / "a.tif", PIXELS[:192, :300])
    rows, collection = (
        read_rows(fpn_trt.predict(detector, path, directory / name, tile=192)) for name in ("a.json", "a.geojson")
    )
    assert len(rows) > 2
    return zip(rows, collection["features"], strict=True)


@pytest.mark.parametrize(
    ("crs", "coefficients"),
    [
        (UTM_CRS, UTM_COEFFICIENTS),
        ("EPSG:2263", (1, 0.5, 980_000, -0.5, 1, 200_000)),  # In feet, rotated, with rows going north.
        ("EPSG:32660", (1, 0, 833_720, 0, -1, 1000)),  # Across the antimeridian.
    ],
)
def test_box_becomes_polygon_in_longitude_and_latitude(crs, coefficients, bundle, expected_rows, tmp_path, capsys):
    path = write_raster(tmp_path / "a.tif", PIXELS, crs=crs, coefficients=coefficients)
    output = tmp_path / "out.geojson"
    assert run_cli(capsys, "predict", bundle, path, "-o", output, "--tile", 192, "--device", "cpu")[0] == 0
    actual = json.loads(output.read_text())["features"]
    assert drop_file_names(feature["properties"] for feature in actual) == expected_rows
    for feature in actual:
        (ring,), (x, y, width, height) = feature["geometry"]["coordinates"], feature["properties"]["bbox"]
        corners = to_pixels(ring, crs, coefficients)
        assert [*corners.min(0), *corners.max(0)] == pytest.approx([x, y, x + width, y + height], abs=0.02)
        assert ring[0] == ring[-1]
        assert is_counterclockwise(ring)
        assert np.ptp(ring, axis=0).max() < 0.01
        assert feature["properties"]["category"] in ("rectangle", "ellipse", "triangle")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_mask_becomes_outline_with_holes(tmp_path):
    for row, feature in predict_rows_and_features("mask", tmp_path):
        geometry = feature["geometry"]
        shape = warp.transform_geom("EPSG:4326", UTM_CRS, geometry)
        bitmap = features.rasterize([shape], (192, 300), transform=rasterio.Affine(*UTM_COEFFICIENTS))
        assert np.array_equal(bitmap, coco_mask.decode(row["segmentation"]))
        for rings in geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]:
            assert list(map(is_counterclockwise, rings)) == [True] + [False] * (len(rings) - 1)


@pytest.mark.slow
def test_keypoints_are_in_longitude_and_latitude(tmp_path):
    for row, feature in predict_rows_and_features("keypoint", tmp_path):
        expected = np.reshape(row["keypoints"], (-1, 3))[:, :2]
        assert to_pixels(feature["properties"]["keypoints"]) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("pixel_meters", [15_000, 30_000], ids=["center on the earth", "center off the earth"])
def test_boxes_off_the_earth_are_dropped_and_reported_once(pixel_meters, tmp_path, caplog):
    coefficients = pixel_meters, 0, 0, 0, -1000, 0
    path = write_raster(tmp_path / "a.tif", PIXELS, crs=GEOSTATIONARY_CRS, coefficients=coefficients)
    placement = Georeferencer(Raster(path, PixelFormat()), None)
    boxes = np.array([[500.0, 0, 510, 10], [10, 10, 20, 20], [100, 10, 400, 20], [30, 30, 40, 40]])
    for _ in range(2):
        actual = placement.make_features(HostDetections(boxes, np.ones(4), np.ones(4, int)), "a.tif")
        assert [feature["properties"]["bbox"] for feature in actual] == [[10, 10, 10, 10], [30, 30, 10, 10]]
    placement.report_dropped()
    (warning,) = caplog.messages
    assert "a.tif: dropped 4 detections" in warning


@pytest.mark.parametrize(("crs", "message"), [(None, "no coordinate system"), ("EPSG:4326", "cannot be placed")])
def test_raster_without_position_on_the_earth_fails(crs, message, detector, tmp_path):
    path = write_raster(tmp_path / "a.tif", PIXELS, crs=crs)
    assert message in fpn_trt.predict(detector, path, tmp_path / "out.geojson", tile=192).failed["a.tif"]


def test_raster_without_data_gives_no_features(detector, tmp_path):
    path = write_raster(tmp_path / "a.tif", np.zeros((300, 300, 3), np.uint16), nodata=0)
    for _ in range(2):  # The second run replaces an empty collection.
        summary = fpn_trt.predict(detector, path, tmp_path / "out.geojson", tile=192)
        assert (read_rows(summary)["features"], summary.empty_tiles, summary.failed) == ([], 4, {})


@pytest.fixture
def georeferenced_png(tmp_path):
    return write_raster(tmp_path / "a.png", PIXELS[:192, :256], driver="PNG", worldfile="yes")


def test_png_with_world_file_needs_no_tile(detector, georeferenced_png, tmp_path):
    feature = read_rows(fpn_trt.predict(detector, georeferenced_png, tmp_path / "out.geojson"))["features"][0]
    corners = to_pixels(feature["geometry"]["coordinates"][0])
    assert corners.min(0) == pytest.approx(feature["properties"]["bbox"][:2], abs=0.02)


def test_predict_replaces_its_own_geojson(detector, georeferenced_png, tmp_path):
    for _ in range(2):
        assert fpn_trt.predict(detector, georeferenced_png, tmp_path / "out.geojson").detections


def test_predict_refuses_to_replace_other_geojson(detector, georeferenced_png, tmp_path):
    (tmp_path / "out.geojson").write_text('{"type":"FeatureCollection","features":[{"properties":{"name":"field"}}]}')
    with pytest.raises(fpn_trt.InputError, match="left alone"):
        fpn_trt.predict(detector, georeferenced_png, tmp_path / "out.geojson")
