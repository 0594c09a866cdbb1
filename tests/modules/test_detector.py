"""The `Detector` from `accelerate` and `load`, on each executor."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

import fpn_trt
from fpn_trt.measure.reference import build_reference
from fpn_trt.models import tiny
from tests.support.assertions import assert_equal_results, assert_matches_reference, assert_same_detections
from tests.support.images import make_images
from tests.support.models import FAMILIES, build_detector
from tests.support.pickles import round_trip
from tests.support.untrained import calibrate_heads

ONE_SHAPE = {"shapes": [(192, 256)], "max_batch": 1}


@pytest.fixture(scope="module")
def device(target):
    return target.device


@pytest.fixture
def detector(target):
    return target.accelerate()


def test_detector_pads_whole_list_before_splitting_batches(detector, model, device):
    images = [*make_images(2, device), *make_images(1, device, (400, 250)), *make_images(2, device, (97, 131), first=5)]
    assert_matches_reference(detector, model, images)


def test_detector_returns_fp32_and_int64_on_its_device(detector, device):
    (result,) = detector(make_images(1, device))
    assert [value.dtype for value in result.values()] == [torch.float32, torch.int64, torch.float32]
    assert result["boxes"].device == device


def test_detector_accepts_strided_uint8_image(detector, model, device):
    image = make_strided_uint8_image(device)
    assert_same_detections(detector([image]), model([image / 255]))


def test_detector_accepts_grayscale_fp64_batch(detector, model, device):
    image = make_strided_uint8_image(device)
    assert_same_detections(detector(image[None, :1].double() / 255), model([image[:1] / 255]))


def make_strided_uint8_image(device):
    return (make_images(1, device)[0] * 255).to(torch.uint8).permute(1, 2, 0).contiguous().permute(2, 0, 1)


def test_detector_returns_empty_list_for_no_images(detector):
    assert detector([], targets=None) == []


def test_detector_results_are_independent_of_earlier_calls(detector, model, device):
    thin_image, nan_image = torch.rand(3, 100, 3000, device=device), make_images(1, device)[0]
    nan_image[:, 40:90, 50:120] = torch.nan
    detector([thin_image])  # torchvision's pooler would infer its scales from this image.
    first = detector(images := make_images(1, device))
    expected = copy.deepcopy(first)
    assert_same_detections(first, model(images))
    with pytest.raises(fpn_trt.InputError, match="image 0 has a pixel that is NaN"):
        detector([nan_image])
    for other in [torch.rand(3, 10, 3000, device=device)], make_images(2, device, first=7):
        assert all(result["boxes"].isfinite().all() for result in detector(other))
    assert_equal_results(first, expected)
    assert_equal_results(detector(images), expected)


def test_detector_applies_threshold_changes_between_calls(detector, device):
    images = make_images(1, device)
    assert len(detector(images)[0]["boxes"]) < 100
    detector.score_thresh = 1.0
    assert detector(images)[0]["boxes"].shape == (0, 4)
    detector.roi_heads.score_thresh, detector.nms_thresh = 0.0, 0.95
    assert len(detector(images)[0]["boxes"]) == 100
    detector.detections_per_img = 2
    assert len(detector(images)[0]["boxes"]) == 2


def test_detector_applies_size_change_to_image_that_it_has_run(detector, model, device):
    detector(images := make_images(1, device))
    resized_model = copy.deepcopy(model)
    for module in detector, resized_model:
        module.transform.min_size = (160,)
    assert_matches_reference(detector, resized_model, images)


def test_detector_threshold_change_leaves_source_model_unchanged(model, target):
    target.accelerate(model).score_thresh = 1.0
    assert model.roi_heads.score_thresh == 0.05


def test_accelerate_reads_settings_from_model(model, device, target):
    model.transform.fixed_size, model.transform.image_mean = (256, 192), [0.4, 0.4, 0.4]
    model.rpn._pre_nms_top_n["testing"], model.rpn._post_nms_top_n["testing"], model.rpn.nms_thresh = 300, 37, 0.6
    model.roi_heads.box_coder.weights = (8.0, 8.0, 4.0, 4.0)
    assert_matches_reference(target.accelerate(model, max_batch=1), model, make_images(2, device, (300, 330)))


@pytest.mark.slow
def test_detector_matches_reference_with_1204_classes(model, device, target):
    torch.manual_seed(0)
    model.roi_heads.box_predictor = FastRCNNPredictor(96, 1204).to(device)
    calibrate_heads(model.eval(), make_images(1, device)[0])
    assert_matches_reference(target.accelerate(model), model, make_images(1, device), share=0.85)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES[1:])
def test_loaded_bundle_matches_reference_for_each_family(name, device, target, tmp_path):
    model, images = build_detector(name), make_images(2, device)
    loaded = fpn_trt.load(
        fpn_trt.export(model, tmp_path / "model.fpn", **ONE_SHAPE), device=device, backend=target.backend
    )
    assert_matches_reference(loaded, model, images, share=0.9)
    actual, expected = loaded(images)[0], build_reference(model, device)(images)[0]
    index = (actual["boxes"] - expected["boxes"][0]).abs().sum(1).argmin()
    if name == "mask":
        assert actual["masks"].shape[1:] == (1, 192, 256)
        assert expected["masks"][0].sum() > 100
        assert (actual["masks"][index] - expected["masks"][0]).abs().sum() < 0.08 * expected["masks"][0].sum()
    if name == "keypoint":
        assert (actual["keypoints"][index] - expected["keypoints"][0]).abs().amax(1).median() < 1
        torch.testing.assert_close(
            actual["keypoints_scores"][index], expected["keypoints_scores"][0], atol=0.05, rtol=0.05
        )


def test_detector_applies_larger_sizes_within_executor_range(detector, model, device, target):
    images = make_images(1, device, (400, 700))
    for owner in detector, model:
        owner.transform.min_size, owner.transform.max_size = (400,), 700
    if target.backend == "tensorrt":
        with pytest.raises(fpn_trt.InputError, match="shapes="):
            detector(images)
    else:
        assert_matches_reference(detector, model, images)


def test_extras_correspond_to_proposal_of_each_detection(detector, model, device):
    images, head_outputs = make_images(2, device), []
    with model.roi_heads.box_head.register_forward_hook(lambda _, __, hidden: head_outputs.append(hidden)):
        model(images)
    for result in detector(images, extras=("features", "probabilities")):
        assert list(result) == ["boxes", "labels", "scores", "features", "probabilities"]
        assert len(result["boxes"]) > 2
        torch.testing.assert_close(
            result["probabilities"].gather(1, result["labels"][:, None])[:, 0], result["scores"], atol=1e-4, rtol=0
        )
        logits, _ = model.roi_heads.box_predictor(result["features"])
        torch.testing.assert_close(logits.softmax(1), result["probabilities"], atol=2e-2, rtol=0)
        assert (
            torch.cdist(result["features"][:3], head_outputs[0]).amin(1) < 0.05 * result["features"][:3].norm(dim=1)
        ).all()


def test_detector_scores_boxes_argument_in_order(detector, device):
    (first, annotations), (second, _) = tiny.scene(0, 384, 512), tiny.scene(1)
    boxes = [annotations["boxes"].repeat(5, 1), torch.zeros(0, 4), annotations["boxes"][:1].tolist()]
    many, empty, one = detector([first.to(device), second.to(device), first.to(device)], boxes=boxes, extras="features")
    assert torch.equal(many["boxes"].cpu(), boxes[0])
    assert many["labels"].tolist() == annotations["labels"].tolist() * 5
    assert many["scores"].min() > 0.9
    assert empty["features"].shape == (0, 96)
    assert one["labels"] == annotations["labels"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extras": ["logits"]}, "extras has 'logits'"),
        ({"boxes": []}, "0 items for 1 image;"),
        ({"boxes": [torch.zeros(4)]}, r"\(count, 4\)"),
        ({"boxes": [[[9, 9, 1, 1]]]}, "box_convert"),
    ],
)
def test_detector_refuses_invalid_extras_or_boxes(bundle, options, message):
    with pytest.raises(fpn_trt.InputError, match=message):
        fpn_trt.load(bundle, device="cpu")(make_images(1), **options)


def test_detector_state_dict_equals_source(detector, model):
    torch.testing.assert_close(detector.state_dict(), model.state_dict(), check_device=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, round_trip])
def test_detector_copy_gives_equal_results_with_independent_settings(detector, device, duplicate):
    images = make_images(1, device)
    with torch.inference_mode(), torch.autocast(device.type):
        expected = detector(images)
    copied = duplicate(detector)
    with torch.enable_grad():
        assert_equal_results(copied.half()(images), expected)
    copied.score_thresh = 1.0
    assert len(copied(images)[0]["boxes"]) == 0
    assert_equal_results(detector(images), expected)


def test_detector_runs_after_move_to_cpu(detector, device):
    expected = detector(images := make_images(1, device))
    assert_same_detections(detector.cpu()(images), expected)
    assert next(detector.parameters()).device.type == "cpu"


def test_detector_refuses_targets_after_train(detector, device):
    assert not detector.train().training
    with pytest.raises(fpn_trt.ModelError, match="trained"):
        detector(make_images(1, device), [tiny.scene(0)[1]])


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(3, 64, 64), r"\[image\]"),
        ([torch.zeros(64, 64, 3)], "permute"),
        ([torch.zeros(3, 64, 64).int()], "uint8"),
        (["a.jpg"], "photos.read"),
        ([torch.zeros(3, 1, 3000)], "tile"),
    ],
)
def test_detector_refuses_invalid_images_and_stays_usable(detector, device, images, message):
    with pytest.raises(fpn_trt.InputError, match=message):
        detector(images)
    assert len(detector(make_images(1, device))[0]["boxes"])


@pytest.mark.parametrize(
    ("sizes", "message"), [(((16, 32),) * 5, "gives 3 logits; expected 6"), (((16,),) * 4, "5 levels")]
)
def test_import_refuses_anchors_that_do_not_match_heads(sizes, message, tmp_path):
    model = tiny.detector()
    model.rpn.anchor_generator = AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * len(sizes))
    for function in fpn_trt.accelerate, lambda model: fpn_trt.export(model, tmp_path / "a.fpn"):
        with pytest.raises(fpn_trt.ModelError, match=message):
            function(model)


def test_accelerate_refuses_bare_backbone():
    with pytest.raises(fpn_trt.ModelError, match="compile_backbone"):
        fpn_trt.accelerate(nn.Sequential(tiny.detector().backbone))
