"""Reruns of tiles that reach a limit on detections or proposals."""

import pytest
import torch
from PIL import Image

import fpn_trt
from fpn_trt.batch.tiling import limits
from fpn_trt.data.image.arrays import as_image_view
from fpn_trt.models import tiny
from fpn_trt.modules.detector import CompiledDetector
from tests.support.models import build_detector
from tests.support.predictions import make_crowded_image
from tests.support.results import read_rows

TILE_SIZE, OBJECTS_PER_TILE = 384, 36
TILE_SHAPES = [(TILE_SIZE, TILE_SIZE)]


@pytest.fixture
def crowded_path(tmp_path):
    """An image of three tiles with `OBJECTS_PER_TILE` objects each."""
    Image.fromarray(make_crowded_image(6, 18)).save(path := tmp_path / "crowded.png")
    return path


def set_limits(detector, *, detections=1000, pre_nms=1000, post_nms=1000):
    detector.transform.min_size, detector.transform.max_size = (TILE_SIZE,), TILE_SIZE
    detector.score_thresh, detector.detections_per_img = 0.5, detections
    detector.rpn._pre_nms_top_n["testing"], detector.rpn._post_nms_top_n["testing"] = pre_nms, post_nms
    return detector


def predict_tiles(detector, path):
    return fpn_trt.predict(detector, path, path.with_suffix(".json"), tile=TILE_SIZE, overlap=0)


@pytest.fixture(scope="module", params=["compiled", "hybrid"])
def detector(request, target):
    model = tiny.detector()
    if request.param == "hybrid":
        model.roi_heads.register_forward_hook(lambda *_: None)
    return target.accelerate(model, shapes=TILE_SHAPES)


@pytest.mark.parametrize("limit", ["detections", "pre_nms", "post_nms"])
def test_tiled_predict_keeps_all_objects_when_limit_is_reached(detector, crowded_path, limit, caplog):
    set_limits(detector, **{limit: 10})
    assert len(detector([make_crowded_image(6, 6)])[0]["scores"]) < OBJECTS_PER_TILE
    assert predict_tiles(detector, crowded_path).detections == 3 * OBJECTS_PER_TILE
    assert caplog.messages == []


def test_rerun_does_not_modify_detector_settings(detector, crowded_path):
    expected = set_limits(detector, detections=10, pre_nms=20, post_nms=30).get_fingerprint()
    predict_tiles(detector, crowded_path)
    assert detector.get_fingerprint() == expected
    assert len(detector([make_crowded_image(6, 6)])[0]["scores"]) == 10


def test_rerun_repeats_until_capacity_is_sufficient(detector, crowded_path, monkeypatch):
    monkeypatch.setattr(limits, "CAPACITIES", (8, 16, 64))
    assert predict_tiles(set_limits(detector, detections=2), crowded_path).detections == 3 * OBJECTS_PER_TILE


def test_tiled_predict_reports_tiles_that_reach_maximum_capacity(detector, crowded_path, monkeypatch):
    monkeypatch.setattr(limits, "CAPACITIES", (20,))
    prediction = predict_tiles(set_limits(detector, detections=10), crowded_path)
    assert prediction.detections == 3 * 20
    assert "3 of its tiles reached the maximum of 20 confident detections" in prediction.failed["crowded.png"]


def test_tiled_predict_reports_limit_when_forward_is_replaced(bundle, crowded_path):
    detector = set_limits(fpn_trt.load(bundle, device="cpu"), detections=10)
    detector.forward = detector.forward
    assert "maximum of 10 confident detections" in predict_tiles(detector, crowded_path).failed["crowded.png"]


def test_tile_below_limits_runs_once(bundle, crowded_path):
    detector, calls = set_limits(fpn_trt.load(bundle, device="cpu"), detections=OBJECTS_PER_TILE + 1), []
    detector.register_forward_hook(lambda *_: calls.append(None))
    predict_tiles(detector, crowded_path)
    assert len(calls) == 3


def test_rerun_shares_runtime_of_compiled_detector(bundle, crowded_path, monkeypatch):
    detector = set_limits(fpn_trt.load(bundle, device="cpu"), detections=10)
    detector.get_runtime()
    monkeypatch.setattr(CompiledDetector, "_open", lambda *_: pytest.fail("a rerun opened another runtime"))
    assert predict_tiles(detector, crowded_path).detections == 3 * OBJECTS_PER_TILE


def test_untiled_predict_keeps_detections_per_img(bundle, tmp_path):
    detector = set_limits(fpn_trt.load(bundle, device="cpu"), detections=10)
    Image.fromarray(make_crowded_image(6, 6)).save(tmp_path / "a.png")
    assert fpn_trt.predict(detector, tmp_path / "a.png", tmp_path / "out.json").detections == 10


def test_rerun_gives_mask_for_each_object(target, crowded_path):
    detector = set_limits(target.accelerate(build_detector("mask"), shapes=TILE_SHAPES), detections=10)
    assert (
        sum("segmentation" in row for row in read_rows(predict_tiles(detector, crowded_path))) == 3 * OBJECTS_PER_TILE
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_rerun_raises_top_k_of_one_stage_detector(target, tmp_path, monkeypatch, is_hybrid):
    monkeypatch.setattr(limits, "CAPACITIES", (64,))
    model = build_detector("retinanet")
    model.head.classification_head.cls_logits.bias += 8  # Makes the untrained head confident.
    model.topk_candidates, model.detections_per_img = 2, 1000
    if is_hybrid:
        model.transform.register_forward_hook(lambda *_: None)
    detector = target.accelerate(model)
    Image.fromarray(pixels := make_crowded_image(6, 6)).save(tmp_path / "a.png")
    assert len(detector([pixels])[0]["scores"]) <= 10
    assert predict_tiles(detector, tmp_path / "a.png").detections > 30


def test_enqueued_batch_reruns_only_its_saturated_tiles(bundle, monkeypatch):
    """Use the asynchronous batched path of a GPU, on the CPU."""
    detector, batch_sizes = set_limits(fpn_trt.load(bundle, device="cpu"), detections=10), []
    make_config = CompiledDetector._make_stream_config

    def make_enqueuing_config(self, request):
        def enqueue(images):
            batch_sizes.append(len(images))
            return self._submit(images, request)

        return make_config(self, request)._replace(enqueue=enqueue, call=None, max_batch=3)

    monkeypatch.setattr(CompiledDetector, "_make_stream_config", make_enqueuing_config)
    crowded = torch.from_numpy(make_crowded_image(6, 6)).permute(2, 0, 1)
    stream = limits.TileLimits(detector).open_stream()
    jobs = (
        stream.create_job(None, as_image_view(tile, "tile"))
        for tile in (crowded, torch.full_like(crowded, 20), crowded)
    )
    counts = [len(job.result["scores"]) for job in stream.run(jobs, live=False)]
    assert counts == [OBJECTS_PER_TILE, 0, OBJECTS_PER_TILE]
    assert batch_sizes == [3, 1, 1]


@pytest.fixture
def crowded_video(tmp_path):
    """A video of two frames, each of two tiles with `OBJECTS_PER_TILE` objects."""
    videos = pytest.importorskip("tests.support.videos")
    return videos.write_video(tmp_path / "a.avi", [make_crowded_image(6, 12)] * 2, **videos.MJPEG)


def test_tiled_video_keeps_all_objects_when_limit_is_reached(bundle, crowded_video):
    detector = set_limits(fpn_trt.load(bundle, device="cpu"), detections=10)
    assert predict_tiles(detector, crowded_video).detections == 4 * OBJECTS_PER_TILE


def test_tiled_video_reports_tiles_that_reach_maximum_capacity(bundle, crowded_video, monkeypatch):
    monkeypatch.setattr(limits, "CAPACITIES", (20,))
    detector = set_limits(fpn_trt.load(bundle, device="cpu"), detections=10)
    assert "4 of its tiles reached the maximum of 20" in predict_tiles(detector, crowded_video).failed["a.avi"]
