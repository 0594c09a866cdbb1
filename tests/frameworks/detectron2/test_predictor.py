"""`DefaultPredictor` with `accelerate` and `accelerate_predictor`."""

import json
import pickle

import pytest
import torch

pytest.importorskip("detectron2", reason="needs Detectron2; see .ci/detectron2")

from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.data.transforms import Resize, ResizeShortestEdge, ResizeTransform
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import GeneralizedRCNNWithTTA

import fpn_trt
from fpn_trt.models import tiny
from fpn_trt.schema.preprocessing import Preprocessing
from tests.support.assertions import assert_same_detections
from tests.support.detectron2 import (
    HEAD_FAMILIES,
    assert_same_outputs,
    assert_same_semantic_outputs,
    build_predictor,
    get_detections,
    make_bgr_arrays,
    make_input,
    to_rgb_tensor,
)
from tests.support.pickles import list_package_globals

pytestmark = pytest.mark.slow


@pytest.fixture
def image():
    return make_bgr_arrays(1)[0]


@pytest.mark.parametrize(("min_size", "max_size"), [(800, 1333), (333, 500), (640, 640)])
def test_nearest_rounding_matches_resize_shortest_edge(min_size, max_size):
    preprocessing = Preprocessing(min_size=min_size, max_size=max_size, rounding="nearest")
    for size in ((height, width) for height in range(16, 1300, 8) for width in range(15, 2100, 15)):
        expected = ResizeShortestEdge.get_output_shape(*size, min_size, max_size)
        assert preprocessing.get_resized_size(*size) == expected, size


@pytest.fixture(scope="module")
def mask_predictors():
    """Return a predictor, and an equal one whose `model` is replaced by the result of `accelerate`."""
    original, swapped = build_predictor("mask"), build_predictor("mask")
    swapped.model = fpn_trt.accelerate(swapped.model)
    return original, swapped


@pytest.fixture
def dataset_name(tmp_path):
    """Register 4 synthetic images in Detectron2's catalog, and yield their dataset's name."""
    image_directory, annotations_path = tiny.write_scenes(tmp_path, 4)
    dataset = json.loads(annotations_path.read_text()) | {"info": {}}
    dataset["annotations"] = [
        {"id": index + 1, "iscrowd": 0, "area": 1} | item for index, item in enumerate(dataset["annotations"])
    ]
    annotations_path.write_text(json.dumps(dataset))
    register_coco_instances(tmp_path.name, {}, str(annotations_path), str(image_directory))
    yield tmp_path.name
    DatasetCatalog.remove(tmp_path.name)


def test_default_predictor_matches_with_accelerated_model(mask_predictors, image):
    original, swapped = mask_predictors
    assert_same_outputs([swapped(image)], [original(image)])


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # COCOEvaluator passes a tensor to `np.array`.
def test_coco_evaluator_matches_with_accelerated_model(mask_predictors, dataset_name):
    def evaluate(predictor):
        loader = build_detection_test_loader(predictor.cfg, dataset_name, num_workers=0)
        evaluator = COCOEvaluator(dataset_name, ["bbox"], False, use_fast_impl=False)
        scores = inference_on_dataset(predictor.model, loader, evaluator)["bbox"]
        return scores, [len(item["instances"]) for item in evaluator._predictions]

    (expected_scores, expected_counts), (actual_scores, actual_counts) = map(evaluate, mask_predictors)
    assert actual_scores == pytest.approx(expected_scores, abs=0.01, nan_ok=True)
    assert actual_counts == expected_counts


def test_visualizer_draws_accelerated_outputs(mask_predictors, dataset_name, image):
    pytest.importorskip("cv2", reason="Detectron2's Visualizer needs OpenCV")
    from detectron2.utils.visualizer import Visualizer

    DatasetCatalog.get(dataset_name)  # Loading sets the metadata's class names.
    visualizer = Visualizer(image, MetadataCatalog.get(dataset_name))
    drawing = visualizer.draw_instance_predictions(mask_predictors[1](image)["instances"])
    assert (drawing.get_image() != image).any()


def fail_resize(*_):
    raise AssertionError("Detectron2 resized the image")


@pytest.mark.parametrize("name", [*HEAD_FAMILIES, "panoptic", "class-agnostic, RGB and fewer levels"])
def test_accelerated_predictor_matches_without_detectron2_resize(name, device, monkeypatch):
    predictor, images = build_predictor(name), make_bgr_arrays(2)
    predictor.model.to(device)
    images += [images[0][::-1, :, ::-1], images[0].repeat(3, 0).repeat(3, 1)]
    expected, accelerated = list(map(predictor, images)), fpn_trt.accelerate_predictor(predictor, precision="fp32")
    assert isinstance(accelerated.model, fpn_trt.Detector)
    predictor.model = accelerated.model
    with_detectron2_resize = list(map(predictor, images))
    monkeypatch.setattr(ResizeTransform, "apply_image", fail_resize)
    actual = list(map(accelerated, images))
    assert_same_detections(get_detections(actual), get_detections(with_detectron2_resize), 0.9, 0.0)
    if device.type == "cpu":  # FP32 on a GPU allows TF32.
        assert_same_outputs(actual, expected)
        assert_same_semantic_outputs(actual, expected)


PREDICTOR_CHANGES = {
    "size": lambda predictor: setattr(predictor, "aug", ResizeShortestEdge(70, 100)),
    "no resize": lambda predictor: setattr(predictor, "aug", ResizeShortestEdge(0)),
    "fixed size": lambda predictor: setattr(predictor, "aug", Resize((64, 96))),
    "input format": lambda predictor: setattr(predictor, "input_format", "RGB"),
    "detection limit": lambda predictor: setattr(predictor.model.roi_heads.box_predictor, "test_topk_per_image", 3),
    "hook": lambda predictor: predictor.model.register_forward_pre_hook(lambda _, __: ([make_input()],)),
}


@pytest.mark.parametrize("change", PREDICTOR_CHANGES)
def test_unpickled_predictor_applies_change_after_first_call(change, image):
    predictor = build_predictor("mask")
    accelerated = pickle.loads(pickle.dumps(fpn_trt.accelerate_predictor(predictor)))
    accelerated(image)
    PREDICTOR_CHANGES[change](predictor)
    PREDICTOR_CHANGES[change](accelerated)
    assert_same_outputs([accelerated(image)], [predictor(image)])


def test_predictor_pickle_names_only_restore_model(image):
    accelerated = fpn_trt.accelerate_predictor(build_predictor("panoptic"))
    accelerated(image)
    assert list_package_globals(accelerated) == {"fpn_trt.restore_model"}
    assert list_package_globals(accelerated.model) == {"fpn_trt.restore_model"}


@pytest.fixture(scope="module")
def faster_predictors():
    """Return a predictor, and the result of `accelerate_predictor` for it."""
    predictor = build_predictor("faster")
    return predictor, fpn_trt.accelerate_predictor(predictor)


def test_accelerate_predictor_returns_default_predictor_with_same_config(faster_predictors):
    predictor, accelerated = faster_predictors
    assert isinstance(accelerated, DefaultPredictor)
    assert accelerated.cfg is predictor.cfg


def test_accelerate_predictor_does_not_modify_argument(faster_predictors):
    assert not isinstance(faster_predictors[0].model, fpn_trt.Detector)


def test_accelerated_predictor_accepts_float_image(faster_predictors, image):
    predictor, accelerated = faster_predictors
    assert_same_outputs([accelerated(image.astype("float32"))], [predictor(image.astype("float32"))])


def test_accelerated_predictor_rejects_none(faster_predictors):
    with pytest.raises(fpn_trt.InputError, match="OpenCV gives None"):
        faster_predictors[1](None)


def test_accelerate_predictor_rejects_model(faster_predictors):
    with pytest.raises(fpn_trt.ModelError, match="Pass a model to `accelerate`"):
        fpn_trt.accelerate_predictor(faster_predictors[0].model)


def test_accelerate_predictor_keeps_hooked_module_in_pytorch(image):
    predictor = build_predictor("faster")
    predictor.model.roi_heads.register_forward_hook(lambda *_: None)
    accelerated = fpn_trt.accelerate_predictor(predictor)
    assert "pytorch" in accelerated.model.get_runtime_info().executors
    assert_same_outputs([accelerated(image)], [predictor(image)])


def test_accelerate_predictor_accepts_subclass_that_overrides_only_init(image):
    predictor = build_predictor("faster")
    predictor.__class__ = type("CustomInit", (DefaultPredictor,), {"__init__": lambda self: None})
    assert_same_outputs([fpn_trt.accelerate_predictor(predictor)(image)], [predictor(image)])


def test_accelerate_predictor_rejects_subclass_with_new_method():
    predictor = build_predictor("faster")
    predictor.__class__ = type("CustomMethod", (DefaultPredictor,), {"count": lambda self, image: 0})
    with pytest.raises(fpn_trt.ModelError, match="its own `count`"):
        fpn_trt.accelerate_predictor(predictor)


@pytest.fixture(scope="module")
def cascade_pair():
    """Return a Cascade R-CNN predictor, and the result of `accelerate` for it."""
    predictor = build_predictor("cascade")
    return predictor, fpn_trt.accelerate(predictor)


def test_accelerate_does_not_store_test_size_on_predictor_model(cascade_pair):
    assert not hasattr(cascade_pair[0].model, "test_size")


def test_detector_from_predictor_accepts_rgb_tensor(cascade_pair, image):
    predictor, detector = cascade_pair
    (actual,) = detector([to_rgb_tensor(image)], extras=["probabilities"])
    (expected,) = get_detections([predictor(image)])
    torch.testing.assert_close(actual["boxes"], expected["boxes"], rtol=0, atol=5e-3)
    assert ((actual["masks"] >= 0.5) != expected["masks"]).sum() <= 2
    torch.testing.assert_close(actual["probabilities"].gather(1, actual["labels"][:, None])[:, 0], expected["scores"])


def test_detector_from_predictor_scores_given_boxes(cascade_pair, image):
    detector, images = cascade_pair[1], [to_rgb_tensor(image)]
    (result,) = detector(images, boxes=[detector(images)[0]["boxes"]], extras=["probabilities"])
    torch.testing.assert_close(result["scores"], result["probabilities"][:, :-1].amax(1))


@pytest.fixture
def tta_model():
    predictor = build_predictor("mask")
    predictor.cfg.merge_from_list(["TEST.AUG.MIN_SIZES", (64, 96)])
    return GeneralizedRCNNWithTTA(predictor.cfg, predictor.model).eval()


def test_accelerate_advises_compile_backbone_for_tta_model(tta_model):
    with pytest.raises(fpn_trt.ModelError, match=r"backbone = fpn_trt\.compile_backbone\(model\.model\)"):
        fpn_trt.accelerate(tta_model)


@torch.no_grad()
def test_tta_model_matches_with_compiled_backbone(tta_model):
    expected = tta_model([make_input()])
    tta_model.model.backbone = fpn_trt.compile_backbone(tta_model.model)
    assert_same_outputs(tta_model([make_input()]), expected)


def test_standalone_top_k_error_names_detectron2_key(tmp_path):
    predictor = build_predictor("faster")
    predictor.model.proposal_generator.pre_nms_topk[False] = 6000
    with pytest.raises(fpn_trt.ModelError, match=r"MODEL\.RPN\.PRE_NMS_TOPK_TEST"):
        fpn_trt.export(predictor, tmp_path / "a.onnx", heads=True, shapes=[(192, 256)])
