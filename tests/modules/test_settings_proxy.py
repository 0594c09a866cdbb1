"""Settings are validated when they are set, and each one changes the fingerprint that `predict` resumes by."""

import numpy as np
import pytest
from torchvision.models.detection import FasterRCNN

import fpn_trt
from fpn_trt.models import tiny
from tests.support.assertions import assert_matches_reference
from tests.support.images import make_images
from tests.support.models import build_detector
from tests.support.processes import ROOT


@pytest.fixture
def detector(bundle):
    return fpn_trt.load(bundle, device="cpu")


def set_setting(detector, path, value):
    part, _, name = path.rpartition(".")
    setattr(getattr(detector, part) if part else detector, name, value)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        *[("score_thresh", value) for value in (50, -0.1, float("nan"), None, True)],
        ("roi_heads.nms_thresh", "0.5"),
        *[("detections_per_img", value) for value in (-1, 0, 2.5)],
        *[("max_proposals", value) for value in (0, 2.5, "300", True, None, 10**7)],
        ("rpn.nms_thresh", 2),
        ("rpn._post_nms_top_n", {"testing": 0}),
        ("rpn.head", None),
        ("transform.min_size", 0),
        ("transform.max_size", 10**6),
        ("transform.fixed_size", (5,)),
        ("transform.fixed_size", (16384, 16384)),
        ("transform.size_divisible", 16384),
        ("transform.image_std", [0.2, 0, 0.2]),
        ("transform.image_mean", [0.5] * 4),
        ("transform.min_sise", 600),
        ("class_names", ["a"]),
        ("class_names", "abcd"),
        ("backbone", None),
        ("head", None),
    ],
)
def test_detector_refuses_invalid_value_and_keeps_settings(shared_detector, path, value):
    expected = shared_detector.get_fingerprint()
    with pytest.raises(fpn_trt.InputError, match=path.rpartition(".")[2]):
        set_setting(shared_detector, path, value)
    assert shared_detector.get_fingerprint() == expected


def test_each_setting_matches_reference_and_changes_fingerprint(detector):
    model, fingerprints = tiny.detector(), {detector.get_fingerprint()}
    changes = {
        "roi_heads.score_thresh": np.float32(0.25),
        "roi_heads.nms_thresh": 0.4,
        "roi_heads.detections_per_img": np.int64(5),
    }
    changes |= {
        "rpn.score_thresh": 0.1,
        "rpn.nms_thresh": 0.6,
        "rpn.min_size": 4,
        "rpn._pre_nms_top_n": {"testing": 80},
    }
    changes |= {
        "transform.min_size": (160,),
        "transform.max_size": 200,
        "transform.image_std": [0.25] * 3,
        "transform.size_divisible": 64,
    }
    for path, value in changes.items():
        set_setting(detector, path, value)
        set_setting(model, path, value)
        fingerprints.add(detector.get_fingerprint())
    detector.rpn._post_nms_top_n["testing"] = model.rpn._post_nms_top_n["testing"] = 40
    assert len(fingerprints | {detector.get_fingerprint()}) == len(changes) + 2
    assert (detector.transform.min_size, detector.score_thresh) == ((160,), 0.25)
    assert_matches_reference(detector, model, make_images(2))


def test_max_proposals_matches_reference(detector):
    model = tiny.detector()
    assert detector.max_proposals == model.rpn.post_nms_top_n()
    detector.max_proposals = model.rpn._post_nms_top_n["testing"] = 2
    assert detector.max_proposals == detector.rpn._post_nms_top_n["testing"] == 2
    assert_matches_reference(detector, model, make_images(2))


def test_one_stage_detector_refuses_max_proposals():
    detector = fpn_trt.load(ROOT / "tests/fixtures/format_2/retinanet.fpn", device="cpu")
    assert detector.max_proposals is None
    with pytest.raises(fpn_trt.InputError, match=r"max_proposals=300.*one-stage"):
        detector.max_proposals = 300


def test_accelerate_refuses_invalid_model_setting():
    model = tiny.detector()
    model.roi_heads.score_thresh = 50
    with pytest.raises(fpn_trt.ModelError, match="score_thresh is 50"):
        fpn_trt.accelerate(model)


@pytest.fixture(scope="module")
def shared_detector(bundle):
    """A detector whose settings no test changes."""
    return fpn_trt.load(bundle, device="cpu")


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        *[
            (name, "score_thresh")
            for name in ("score_threshold", "conf", "confidence", "box_score_thresh", "threshold", "test_cfg")
        ],
        *[(name, "nms_thresh") for name in ("iou", "nms_threshold", "iouThreshold", "nms_tresh")],
        *[(name, "detections_per_img") for name in ("max_det", "detections_per_image", "test_topk_per_image")],
        *[(name, "transform.min_size") for name in ("min_size", "imgsz", "min_sizes")],
        ("max_size", "transform.max_size"),
        ("image_mean", "transform.image_mean"),
        ("size_divisibility", "transform.size_divisible"),
        ("rpn_nms_thresh", "rpn.nms_thresh"),
        *[(name, "max_proposals") for name in ("rpn_post_nms_top_n_test", "num_proposals", "max_propsals")],
        ("topk_candidates", "rpn._pre_nms_top_n"),
        ("nms_pre", "rpn._pre_nms_top_n"),
        ("classnames", "class_names"),
    ],
)
def test_detector_refuses_near_miss_and_names_setting(shared_detector, name, setting):
    with pytest.raises(fpn_trt.InputError, match=f"{name} is not a setting.*detector.{setting}"):
        setattr(shared_detector, name, 1)
    assert not hasattr(shared_detector, name)


@pytest.mark.parametrize("name", ["cfg", "config", "qconfig", "trainer", "metadata", "name", "_is_hf_initialized"])
def test_detector_stores_unrelated_attribute(shared_detector, name):
    setattr(shared_detector, name, value := object())
    assert getattr(shared_detector, name) is value


@pytest.mark.parametrize(
    ("name", "value"), [("precision", "fp32"), ("backend", "native"), ("shapes", []), ("max_batch", 2)]
)
def test_compile_option_cannot_be_set_on_module(shared_detector, name, value):
    for module in shared_detector, shared_detector.backbone:
        with pytest.raises(fpn_trt.InputError, match=f"pass {name}="):
            setattr(module, name, value)


@pytest.mark.slow
def test_one_stage_detector_applies_topk_candidates():
    model, images = build_detector("retinanet"), make_images(1)
    detector = fpn_trt.accelerate(model)
    default_count = len(detector(images)[0]["boxes"])
    detector.topk_candidates = model.topk_candidates = 2
    assert len(detector(images)[0]["boxes"]) == len(model(images)[0]["boxes"]) < default_count


class TruncatingDetector(FasterRCNN):
    def forward(self, images):
        return [{key: rows[: self.max_count] for key, rows in result.items()} for result in super().forward(images)]


@pytest.fixture
def hybrid_detector():
    model = tiny.detector()
    model.__class__, model.max_count = TruncatingDetector, 3
    return fpn_trt.accelerate(model)


def test_hybrid_detector_refuses_invalid_threshold(hybrid_detector):
    with pytest.raises(fpn_trt.InputError, match="nms_thresh"):
        hybrid_detector.nms_thresh = "0.5"


def test_hybrid_detector_applies_max_proposals():
    model, images = tiny.detector(), make_images(1)
    model.__class__, model.max_count = TruncatingDetector, 100
    detector, default = fpn_trt.accelerate(model), model.rpn.post_nms_top_n()
    fingerprint = detector.get_fingerprint()
    detector.max_proposals = 1
    assert detector.max_proposals == 1
    assert model.rpn.post_nms_top_n() == default
    assert detector.get_fingerprint() != fingerprint
    model.rpn._post_nms_top_n["testing"] = 1
    assert_matches_reference(detector, model, images)


def test_hybrid_detector_refuses_invalid_max_proposals(hybrid_detector):
    with pytest.raises(fpn_trt.InputError, match="max_proposals"):
        hybrid_detector.max_proposals = 0


def test_hybrid_detector_refuses_near_miss(hybrid_detector):
    with pytest.raises(fpn_trt.InputError, match=r"detector\.score_thresh"):
        hybrid_detector.conf = 0.5


def test_hybrid_detector_applies_attribute_of_source_model(hybrid_detector):
    hybrid_detector.max_count = 1
    assert hybrid_detector.max_count == len(hybrid_detector(make_images(1))[0]["boxes"]) == 1
