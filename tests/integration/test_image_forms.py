"""NumPy arrays and PIL images as the inputs of a detector, of `each_image` and of `draw`."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import fpn_trt
from fpn_trt.data import photos
from fpn_trt.data.image.arrays import as_image_view
from fpn_trt.models import tiny
from tests.support.assertions import assert_equal_results, assert_same_detections
from tests.support.image_forms import ARRAY, IMAGE_FORMS, TENSOR
from tests.support.models import build_detector

pytestmark = pytest.mark.filterwarnings("error:The given NumPy array is not writable")


@pytest.fixture(scope="module")
def detector(target):
    return target.accelerate()


@pytest.fixture(scope="module")
def cpu_detector(bundle):
    return fpn_trt.load(bundle, device="cpu")


@pytest.mark.parametrize("form", IMAGE_FORMS)
def test_detector_gives_tensor_results_for_each_form(form, detector):
    assert_equal_results(detector([IMAGE_FORMS[form]()]), detector([TENSOR.to(detector.device)]))


@pytest.mark.parametrize("form", IMAGE_FORMS)
def test_each_image_converts_each_form_to_tensor(form):
    assert torch.equal(next(photos.each_image([IMAGE_FORMS[form]()])), TENSOR)


@pytest.mark.parametrize("form", IMAGE_FORMS)
def test_draw_keeps_pixels_of_each_form_when_no_score_qualifies(form, detector):
    assert np.array_equal(fpn_trt.draw(IMAGE_FORMS[form](), detector([TENSOR])[0], score=2), ARRAY)


@pytest.mark.parametrize("dtype", [np.float64, ">f4", np.float16])
def test_detector_accepts_float_array(dtype, detector):
    assert_same_detections(detector([(ARRAY / 255).astype(dtype)]), detector([TENSOR]))


@pytest.mark.parametrize("image", [ARRAY[..., 1], ARRAY[..., 1:2], Image.fromarray(ARRAY[..., 1])])
def test_detector_accepts_grayscale_image(image, detector):
    assert_equal_results(detector([image]), detector([TENSOR[1:2]]))


def test_detector_accepts_stacked_arrays(detector):
    assert_equal_results(detector(np.stack([ARRAY, ARRAY])), detector([TENSOR, TENSOR]))


@pytest.mark.parametrize("has_custom_module", [False, True])
def test_bgr_option_reverses_channels(has_custom_module, target):
    model = tiny.detector()
    if has_custom_module:
        model.rpn.register_forward_hook(lambda *_: None)
    detector, bgr_array = target.accelerate(model), ARRAY[..., ::-1].copy()
    expected = detector([ARRAY])
    assert_equal_results(detector([bgr_array], bgr=True), expected)
    assert_equal_results(list(detector.stream([bgr_array], bgr=True, on_device=True)), expected)
    assert not torch.equal(detector([bgr_array])[0]["scores"][:3], expected[0]["scores"][:3])


def open_truncated_png():
    Image.fromarray(ARRAY).save(file := io.BytesIO(), "PNG")
    return Image.open(io.BytesIO(file.getvalue()[:2000]))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (ARRAY, r"one array .* pass \[image\]"),
        (Image.fromarray(ARRAY), r"pass \[image\]"),
        ([ARRAY.transpose(2, 0, 1)], "transpose"),
        ([ARRAY, np.dstack([ARRAY, ARRAY[..., :1]])], "image 1 .* drop any alpha"),
        ([ARRAY.astype(np.uint16)], "uint16; expected uint8"),
        ([ARRAY[:0]], r"shape \(0, 256, 3\)"),
        ([None], "OpenCV gives None"),
        ([open_truncated_png()], "image 0 cannot be decoded"),
    ],
)
def test_detector_names_problem_with_invalid_images(images, message, cpu_detector):
    with pytest.raises(fpn_trt.InputError, match=message):
        cpu_detector(images)


@pytest.mark.parametrize("channels", [[0], [0, 1, 2, 1]])
def test_as_view_keeps_pil_channels_when_model_takes_that_count(channels):
    pil_image = Image.fromarray(ARRAY[..., channels].squeeze())
    assert torch.equal(as_image_view(pil_image, "image", len(channels)).to_tensor(), TENSOR[channels])


def test_as_view_refuses_rgb_pil_image_for_one_channel_model():
    with pytest.raises(fpn_trt.InputError, match=r"mode RGB; expected 1 channel\b"):
        as_image_view(Image.fromarray(ARRAY), "image", 1)


def test_each_image_separates_arrays_from_their_labels():
    samples = [(ARRAY, ARRAY[..., 0]), (ARRAY, np.zeros((2, 4))), [ARRAY, ARRAY], np.stack([ARRAY] * 2)]
    assert [torch.equal(image, TENSOR) for image in photos.each_image(samples)] == [True] * 6


@pytest.fixture(scope="module", params=["mask", "keypoint"])
def result(request, device):
    return fpn_trt.accelerate(build_detector(request.param).to(device))([ARRAY])[0]


@pytest.mark.slow
def test_draw_does_not_modify_its_input(result):
    fpn_trt.draw(array := ARRAY.copy(), result, tiny.CLASSES)
    assert np.array_equal(array, ARRAY)


@pytest.mark.slow
def test_draw_gives_same_image_for_bgr_array_and_float_tensor(result, device):
    expected = fpn_trt.draw(ARRAY, result, tiny.CLASSES)
    assert np.array_equal(fpn_trt.draw(ARRAY[..., ::-1], result, tiny.CLASSES, bgr=True), expected)
    assert np.array_equal(fpn_trt.draw(TENSOR.to(device) / 255, result, tiny.CLASSES), expected)


@pytest.mark.slow
def test_draw_marks_box_and_mask_or_keypoints(result):
    changed = torch.from_numpy((np.asarray(fpn_trt.draw(ARRAY, result, tiny.CLASSES)) != ARRAY).any(axis=2))
    left, top, right, _ = result["boxes"][0].int().tolist()
    assert changed[top, left:right].all()
    assert changed.float().mean() < 0.6
    if "masks" in result:
        assert changed[result["masks"][0, 0].cpu() > 0.5].all()
    else:
        assert all(changed[y, x] for x, y, _ in result["keypoints"][0].int().tolist())


def test_draw_refuses_list_of_results(cpu_detector):
    with pytest.raises(fpn_trt.InputError, match=r"results\[0\]"):
        fpn_trt.draw(ARRAY, cpu_detector([ARRAY]))
