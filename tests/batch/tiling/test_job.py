"""`predict` with `tile`."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from torchvision.ops import box_iou

import fpn_trt
from tests.support.image_files import write_raster
from tests.support.images import make_mosaic
from tests.support.models import build_detector
from tests.support.predictions import rows_to_detections
from tests.support.results import interrupt_at_call, read_rows


@pytest.fixture(scope="module")
def mosaic(tmp_path_factory):
    """The path of an image of 16 scenes, and its ground-truth boxes and labels."""
    pixels, boxes, labels = make_mosaic(4, 4)
    Image.fromarray(pixels).save(path := tmp_path_factory.mktemp("mosaic") / "large.png", compress_level=1)
    return path, boxes, labels


def test_tiled_predict_detects_objects_of_mosaic(mosaic, target, tmp_path):
    path, boxes, labels = mosaic
    prediction = fpn_trt.predict(target.accelerate(), path, tmp_path / "out.json", tile=256, overlap=0.4)
    rows = read_rows(prediction)
    actual = rows_to_detections([row for row in rows if row["score"] >= 0.5])
    ious = (box_iou(boxes, actual["boxes"]) * (labels[:, None] == actual["labels"])).amax(1)
    assert (ious > 0.75).float().mean() >= 0.95
    assert len(actual["boxes"]) <= 1.05 * len(boxes)
    assert (prediction.images, prediction.tiles, prediction.failed, rows[0]["image_id"]) == (1, 30, {}, "large.png")


def match_last_tile(detector, directory):
    """Run 2x2 tiles of 192 pixels. Return each (output row, detection of the last tile alone) away from the seams."""
    pixels = make_mosaic(2, 2)[0][:, 64:448]
    Image.fromarray(pixels).save(directory / "a.png")
    rows = read_rows(fpn_trt.predict(detector, directory / "a.png", directory / "a.json", tile=192, overlap=0))
    result = {key: value.cpu() for key, value in detector([pixels[192:, 192:]])[0].items()}
    indices = ((result["boxes"][:, :2] > 13).all(1) & (result["scores"] > 0.5)).nonzero()[:, 0].tolist()
    assert indices
    detections = [{key: value[index] for key, value in result.items()} for index in indices]
    return [(next(row for row in rows if row["score"] == round(item["scores"].item(), 5)), item) for item in detections]


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_tiled_predict_gives_masks_in_image_coordinates(target, tmp_path):
    for row, detection in match_last_tile(target.accelerate(build_detector("mask"), max_batch=1), tmp_path):
        expected = np.pad(detection["masks"][0] > 0.5, ((192, 0), (192, 0)))
        assert expected.any()
        assert (coco_mask.decode(row["segmentation"]) != expected).sum() <= 2


@pytest.mark.slow
def test_tiled_predict_gives_keypoints_in_image_coordinates(target, tmp_path):
    for row, detection in match_last_tile(target.accelerate(build_detector("keypoint"), max_batch=1), tmp_path):
        expected = detection["keypoints"] + torch.tensor([192, 192, 0])
        assert row["keypoints"] == pytest.approx(expected.flatten().tolist(), abs=0.01)


def test_single_tile_matches_untiled_result_for_exif_rotated_image(arguments):
    (detector, directory, output), exif = arguments, Image.Exif()
    exif[0x0112] = 6
    Image.open(directory / "0000.png").save(path := directory / "rotated.jpg", exif=exif)
    expected = read_rows(fpn_trt.predict(detector, path, output))
    assert read_rows(fpn_trt.predict(detector, path, output, tile=256)) == expected != []


def test_geojson_output_reports_detections_off_the_earth_once(arguments, tmp_path, caplog):
    pixels = make_mosaic(2, 2)[0]
    geostationary = {"crs": "+proj=geos +h=35785831 +ellps=WGS84", "coefficients": (20_000, 0, 0, 0, -1000, 0)}
    path = write_raster(tmp_path / "a.tif", pixels, **geostationary)
    total = fpn_trt.predict(arguments[0], path, tmp_path / "out.json", tile=256).detections
    written = fpn_trt.predict(arguments[0], path, tmp_path / "out.geojson", tile=256).detections
    (message,) = caplog.messages
    assert 0 < written < total
    assert f"a.tif: dropped {total - written} detections" in message


class InterruptedRun(NamedTuple):
    detector: fpn_trt.Detector
    root: Path
    expected_rows: list
    expected_drawing: bytes

    def resume(self, output, statement="SELECT 1", **options):
        """Resume from a copy of the journal, after executing the SQL `statement` on it."""
        with closing(sqlite3.connect(shutil.copy(self.root / "out.json.journal", f"{output}.journal"))) as database:
            with database:
                database.execute(statement)
        return fpn_trt.predict(self.detector, self.root / "in", output, tile=256, draw=self.root / "drawn", **options)


@pytest.fixture(scope="module")
def interrupted_run(bundle, mosaic, tmp_path_factory):
    """A run over two images of 20 tiles each, which was interrupted within the second."""
    detector, root = fpn_trt.load(bundle, device="cpu"), tmp_path_factory.mktemp("interrupted")
    detector.rpn._pre_nms_top_n["testing"] = detector.rpn._post_nms_top_n["testing"] = 200  # No tile needs a rerun.
    (root / "in").mkdir()
    for name in "a.png", "b.png":
        shutil.copy(mosaic[0], root / "in" / name)
    options = {"tile": 256, "draw": root / "drawn"}
    expected_rows = read_rows(fpn_trt.predict(detector, root / "in", root / "expected.json", **options))
    expected_drawing = (root / "drawn/b.png.jpg").read_bytes()
    (root / "drawn/b.png.jpg").unlink()
    with interrupt_at_call(detector, 33), pytest.raises(KeyboardInterrupt):
        fpn_trt.predict(detector, root / "in", root / "out.json", **options)
    return InterruptedRun(detector, root, expected_rows, expected_drawing)


@pytest.mark.slow
def test_resume_within_image_reuses_intact_tiles(interrupted_run, tmp_path):
    with closing(sqlite3.connect(interrupted_run.root / "out.json.journal")) as database:
        ((saved_count,),) = database.execute("SELECT count(*) FROM tiles")
    corrupt_tile = "UPDATE tiles SET detections = substr(detections, 2) WHERE part_index = 3"
    prediction = interrupted_run.resume(tmp_path / "out.json", corrupt_tile)
    assert saved_count >= 10
    assert (prediction.resumed, prediction.tiles, prediction.resumed_parts) == (1, 20, saved_count - 1)
    assert read_rows(prediction) == interrupted_run.expected_rows
    assert (interrupted_run.root / "drawn/b.png.jpg").read_bytes() == interrupted_run.expected_drawing


@pytest.mark.slow
def test_resume_reruns_finished_image_with_corrupt_piece(interrupted_run, tmp_path):
    corrupt_piece = "UPDATE pieces SET rows = replace(rows, '1', '2') WHERE part_index = 9"
    prediction = interrupted_run.resume(tmp_path / "out.json", corrupt_piece)
    assert prediction.resumed == 0
    assert read_rows(prediction) == interrupted_run.expected_rows


@pytest.mark.slow
def test_resume_reuses_nothing_after_overlap_changes(interrupted_run, tmp_path):
    prediction = interrupted_run.resume(tmp_path / "out.json", overlap=0)
    assert (prediction.resumed, prediction.resumed_parts) == (0, 0)
