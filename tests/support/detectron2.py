"""Small Detectron2 models whose random heads produce detections, their inputs, and assertions on their outputs."""

import torch
from detectron2 import model_zoo
from detectron2.config import instantiate
from detectron2.engine import DefaultPredictor
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import build_model
from detectron2.projects import point_rend
from detectron2.structures import Boxes, Instances
from torch import nn

from fpn_trt.frameworks.detectron2.conventions import as_detections
from tests.support.images import make_images
from tests.support.untrained import standardize_outputs

SMALL_MODEL_OVERRIDES = {
    "MODEL.WEIGHTS": "",
    "MODEL.DEVICE": "cpu",
    "MODEL.PIXEL_STD": [57.0, 58.0, 59.0],
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 40,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 10,
    "MODEL.ROI_HEADS.NUM_CLASSES": 3,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 64,
    "MODEL.ROI_BOX_HEAD.CONV_DIM": 32,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 3,
    **{f"MODEL.ROI_{branch}_HEAD.POOLER_RESOLUTION": 4 for branch in ("MASK", "KEYPOINT")},
    "MODEL.ROI_MASK_HEAD.NUM_CONV": 1,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 32,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (32,),
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 3,
    "MODEL.RETINANET.NUM_CLASSES": 3,
    "MODEL.RETINANET.NUM_CONVS": 1,
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 30,
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32,
    "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": 16,
    "INPUT.MIN_SIZE_TEST": 72,
    "INPUT.MAX_SIZE_TEST": 120,
    "TEST.DETECTIONS_PER_IMAGE": 6,
}
MASK_CONFIG = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
RETINANET_CONFIG = "COCO-Detection/retinanet_R_50_FPN_1x.yaml"
MODEL_CONFIGS = {
    "faster": ("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", {}),
    "mask": (MASK_CONFIG, {}),
    "keypoint": ("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml", {"MODEL.ROI_HEADS.NUM_CLASSES": 1}),
    "cascade": ("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", {}),
    "retinanet": (RETINANET_CONFIG, {"TEST.DETECTIONS_PER_IMAGE": 40}),
    "retinanet with norms": (
        RETINANET_CONFIG,
        {"MODEL.RETINANET.NORM": "SyncBN", "MODEL.ANCHOR_GENERATOR.OFFSET": 0.5},
    ),
    "panoptic": ("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml", {}),
    "lvis": ("LVISv1-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", {"MODEL.ROI_HEADS.NUM_CLASSES": 1203}),
    "group norms": (
        "Misc/mask_rcnn_R_50_FPN_3x_gn.yaml",
        {"MODEL.RESNETS.STEM_OUT_CHANNELS": 32, "MODEL.RESNETS.WIDTH_PER_GROUP": 32, "MODEL.ROI_BOX_HEAD.NUM_CONV": 1},
    ),
    "resnext with synchronized norms": (
        "Misc/mask_rcnn_R_50_FPN_3x_syncbn.yaml",
        {"MODEL.RESNETS.NUM_GROUPS": 4, "MODEL.RESNETS.WIDTH_PER_GROUP": 4, "MODEL.RESNETS.STRIDE_IN_1X1": False},
    ),
    "class-agnostic, RGB and fewer levels": (
        "Misc/mask_rcnn_R_50_FPN_1x_cls_agnostic.yaml",
        {
            "INPUT.FORMAT": "RGB",
            "MODEL.RPN.IN_FEATURES": ["p4", "p3"],
            "MODEL.RPN.CONV_DIMS": [-1, 16],
            "MODEL.ANCHOR_GENERATOR.SIZES": [[48], [24]],
            "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": 12,
            "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlign",
            "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 2,
        },
    ),
}
POINTREND_OVERRIDES = {
    "MODEL.ROI_HEADS.NAME": "PointRendROIHeads",
    "MODEL.ROI_MASK_HEAD.NAME": "PointRendMaskHead",
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "",
    "MODEL.ROI_MASK_HEAD.POINT_HEAD_ON": True,
    "MODEL.ROI_MASK_HEAD.FC_DIM": 32,
    "MODEL.POINT_HEAD.NUM_CLASSES": 3,
    "MODEL.POINT_HEAD.FC_DIM": 32,
    "MODEL.POINT_HEAD.SUBDIVISION_STEPS": 2,
    "MODEL.POINT_HEAD.SUBDIVISION_NUM_POINTS": 64,
}
HEAD_FAMILIES = ["faster", "mask", "keypoint", "cascade", "retinanet"]
# The standard deviation of each predictor's outputs, by layer name. They are of the order of a trained model's.
OUTPUT_STDS = {
    "objectness_logits": 1,
    "anchor_deltas": 0.2,
    "ctrness": 1,
    "cls_score": 1.5,
    "bbox_pred": 0.4,
    "predictor": 3,
    "score_lowres": 2,
}


def make_config(zoo_name, overrides=None, add_defaults=None):
    config = model_zoo.get_config(zoo_name)
    if add_defaults:
        add_defaults(config)
    config.merge_from_list([item for pair in (SMALL_MODEL_OVERRIDES | (overrides or {})).items() for item in pair])
    return config


def make_bgr_arrays(count, size=(100, 150)):
    """Return uint8 (height, width, 3) arrays in OpenCV's channel order."""
    return [
        (image * 255).byte().flip(0).permute(1, 2, 0).contiguous().numpy() for image in make_images(count, size=size)
    ]


def to_rgb_tensor(bgr_array):
    return torch.from_numpy(bgr_array).permute(2, 0, 1).flip(0)


def make_input(size=(70, 100), original_size=(105, 151), seed=0):
    """Return one dict in the format of Detectron2's data loader."""
    image = (make_images(1, size=size, first=seed)[0] * 255).byte()
    return {"image": image, "height": original_size[0], "width": original_size[1]}


def make_batch():
    """Return a data loader's uint8 input with an original size, and a predictor's float input without one."""
    channels_last = make_input((90, 61), seed=1)["image"].permute(1, 2, 0).contiguous().float().permute(2, 0, 1)
    return [make_input(), {"image": channels_last}]


@torch.no_grad()
def initialize_weights(model):
    """Give the norms of `model` nontrivial statistics, and scale its predictors to `OUTPUT_STDS`. Return `model`."""
    model_input = make_input()
    for path, layer in model.named_modules():
        if isinstance(layer, FrozenBatchNorm2d | nn.modules.batchnorm._BatchNorm):
            layer.running_mean.normal_(std=0.1)
            layer.running_var.uniform_(0.7, 1.4)
        if path.endswith("conv3.norm") and "bottom_up" in path:
            layer.weight.fill_(0.3)
    for path, layer in model.eval().named_modules():
        if std := OUTPUT_STDS.get(path.rpartition(".")[2]):
            standardize_outputs(model, layer, model_input, std)
    if not hasattr(model, "roi_heads"):
        model.head.cls_score.bias -= 2
    return model


def truncate_stages(model):
    """Keep two blocks in the first two stages and one in the others, which covers every fusion pattern."""
    for stage, block_count in zip(model.backbone.bottom_up.stages, (2, 2, 1, 1), strict=True):
        del stage[block_count:]
    return model


def build_detector(name):
    """Return the model for `name`, which is a key of `MODEL_CONFIGS` or "fcos"."""
    torch.manual_seed(0)
    if name != "fcos":
        return initialize_weights(truncate_stages(build_model(make_config(*MODEL_CONFIGS[name]))))
    config = model_zoo.get_config("common/models/fcos.py").model
    config.head.norm, config.num_classes, config.pixel_std = "", 3, SMALL_MODEL_OVERRIDES["MODEL.PIXEL_STD"]
    config.head.conv_dims = [32]
    config.head.input_shape = [shape._replace(channels=32) for shape in config.head.input_shape]
    config.backbone, config.test_topk_candidates = build_detector("retinanet").backbone, 30
    model = initialize_weights(instantiate(config))
    model.head.bbox_pred.bias.data += 1.5
    return model


def build_pointrend():
    torch.manual_seed(0)
    config = make_config(MASK_CONFIG, POINTREND_OVERRIDES, point_rend.add_pointrend_config)
    return initialize_weights(truncate_stages(build_model(config)))


def build_predictor(name):
    predictor = DefaultPredictor(make_config(*MODEL_CONFIGS[name]))
    predictor.model = build_detector(name)
    return predictor


def get_detections(outputs):
    """Convert Detectron2's `outputs` to torchvision's format."""
    return [as_detections(output["instances"]) for output in outputs]


def assert_same_outputs(actual, expected):
    """Compare two lists of Detectron2's outputs. Each output must have at least 3 instances."""
    assert [list(output) for output in actual] == [list(output) for output in expected]
    for actual_output, expected_output in zip(actual, expected, strict=True):
        _assert_same_instances(actual_output["instances"], expected_output["instances"])


def _assert_same_instances(actual, expected):
    assert type(actual) is Instances
    assert type(actual.pred_boxes) is Boxes
    assert actual.image_size == expected.image_size
    assert list(actual.get_fields()) == list(expected.get_fields())
    assert len(actual) == len(expected) > 2
    for name, field in expected.get_fields().items():
        actual_value, expected_value = (getattr(item, "tensor", item) for item in (actual.get(name), field))
        if name == "pred_masks":
            assert (actual_value.dtype, actual_value.shape) == (expected_value.dtype, expected_value.shape)
            assert expected_value.any()
            assert (actual_value != expected_value).sum() <= 2  # A probability may be within rounding error of 0.5.
        else:
            torch.testing.assert_close(actual_value, expected_value, rtol=1e-3, atol=1e-4 if name == "scores" else 5e-3)


def assert_same_semantic_outputs(actual, expected):
    for actual_output, expected_output in zip(actual, expected, strict=True):
        torch.testing.assert_close(actual_output.get("sem_seg"), expected_output.get("sem_seg"), rtol=0, atol=1e-3)
