"""Small MMDetection models whose random heads produce detections, their inputs, and assertions on their outputs."""

import copy
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch

from fpn_trt.frameworks.mmdetection.operators import install_missing_operators
from tests.support.images import make_arrays
from tests.support.untrained import calibrate_norms, standardize_outputs

install_missing_operators()
with warnings.catch_warnings(action="ignore"):  # MMDetection's modules use deprecated decorators of torch.
    import mmdet.datasets
    import mmdet.models
    from mmdet.apis import init_detector
    from mmdet.structures import DetDataSample
    from mmengine import Config
    from mmengine.dataset import pseudo_collate

    from fpn_trt.frameworks.mmdetection.reference import build_input_converter

CONFIG_DIRECTORY = Path(mmdet.__file__).parent / ".mim/configs"
ZOO_CONFIGS = {
    "faster": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "mask": "mask_rcnn/mask-rcnn_r50-caffe_fpn_1x_coco.py",
    "cascade": "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
    "cascade mask": "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py",
    "retinanet": "retinanet/retinanet_r50_fpn_1x_coco.py",
    "fcos": "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py",
    "fcos with normalized distances": "fcos/fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py",
    "atss": "atss/atss_r50_fpn_1x_coco.py",
    "gfl": "gfl/gfl_r50_fpn_1x_coco.py",
    "rtmdet": "rtmdet/rtmdet_m_8xb32-300e_coco.py",
    "rtmdet with signed distances": "rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
}
CLASS_NAMES = ("rectangle", "ellipse", "triangle")
# The standard deviation of each predictor's outputs, by layer name. They are of the order of a trained model's.
OUTPUT_STDS = {
    **dict.fromkeys(["rpn_cls", "conv_centerness", "atss_centerness"], 1.0),
    **dict.fromkeys(["fc_cls", "retina_cls", "conv_cls", "atss_cls", "gfl_cls", "rtm_cls"], 1.5),
    **dict.fromkeys(["rpn_reg", "retina_reg", "conv_reg", "rtm_reg"], 0.4),
    **dict.fromkeys(["fc_reg", "atss_reg", "gfl_reg", "conv_logits"], 2.0),
}
_BIAS_OFFSETS = {"conv_reg": 2.0, "rtm_reg": 0.6}  # So that boxes are several cells wide.
_SMALL_VALUES = {"num_classes": 3, "fc_out_channels": 64, "stacked_convs": 1, "num_convs": 1}
_SMALL_LIMITS = {"nms_pre": 40, "max_per_img": 12}


def _shrink_heads(value):
    """Give each head's config in `value` 32 channels, small RoIs and the `_SMALL_VALUES`."""
    if isinstance(value, dict):
        value.update({key: 32 for key in value if key.endswith("channels") and isinstance(value[key], int)})
        value.update({key: 4 for key in ("output_size", "roi_feat_size") if key in value})
        value.update({key: small for key, small in _SMALL_VALUES.items() if key in value})
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _shrink_heads(item)


def make_config(name):
    """Return the zoo's config for `name`, which is a key of `ZOO_CONFIGS`, with a small model and small images."""
    config = Config.fromfile(CONFIG_DIRECTORY / ZOO_CONFIGS.get(name, name))
    model, pipeline = config.model, config.test_dataloader.dataset.pipeline
    _shrink_heads(model)
    if model.type in ("FCOS", "ATSS", "GFL"):
        model.bbox_head.norm_cfg = {"type": "GN", "num_groups": 4}
    if model.backbone.type == "CSPNeXt":
        model.backbone.update(deepen_factor=0.1, widen_factor=0.125)
        model.neck.update(in_channels=[32, 64, 128], num_csp_blocks=1)
        pipeline[1].scale = pipeline[2].size = 128, 128
    else:
        model.backbone.update(depth=18, stem_channels=16, base_channels=16)
        model.neck.in_channels, pipeline[1].scale = [16, 32, 64, 128], (120, 72)
    for test_cfg in (model.test_cfg.rpn, model.test_cfg.rcnn) if "rpn" in model.test_cfg else [model.test_cfg]:
        test_cfg.update({key: limit for key, limit in _SMALL_LIMITS.items() if key in test_cfg})
    return config


def inference_detector(model, images):
    """Call MMDetection's function, which other modules cannot import before this one has installed the operators."""
    return mmdet.apis.inference_detector(model, images)


def make_bgr_arrays(count, size=(100, 150)):
    """Return uint8 (height, width, 3) arrays. Noise prevents tied scores."""
    noise = np.random.default_rng(0).integers(0, 50, (count, *size, 3), dtype=np.uint8)
    return [
        (0.8 * array).astype(np.uint8) + offsets for array, offsets in zip(make_arrays(count, size), noise, strict=True)
    ]


def to_rgb_tensor(bgr_array):
    return torch.from_numpy(bgr_array).permute(2, 0, 1).flip(0)


def make_batch(model, arrays=None):
    """Return a data loader's batch of BGR `arrays` for `model`. By default they are a landscape and a portrait."""
    convert_image, arrays = build_input_converter(model), arrays or make_bgr_arrays(1) + make_bgr_arrays(1, (131, 90))
    return pseudo_collate([convert_image(to_rgb_tensor(array)) for array in arrays])


@torch.no_grad()
def initialize_weights(model, arrays):
    """Calibrate the norms and the predictors of `model` on the BGR `arrays`."""
    batch = make_batch(model, arrays)
    calibrate_norms(model, lambda: model.test_step(batch))
    for path, layer in model.named_modules():
        name = path.rstrip(".0123456789").rpartition(".")[2]
        if type(layer).__name__ == "Scale":
            layer.scale.uniform_(0.7, 1.3)
        if name in OUTPUT_STDS and hasattr(layer, "weight"):
            standardize_outputs(lambda _: model.test_step(batch), layer, None, OUTPUT_STDS[name])
            layer.bias += _BIAS_OFFSETS.get(name, 0)
    return model


def build_from_config(config):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True):  # `init_detector` warns of no checkpoint, and resets the filters.
        model = init_detector(config, palette="random", device="cpu")
    model.dataset_meta["classes"] = CLASS_NAMES
    return initialize_weights(
        model, [*make_bgr_arrays(3), *make_bgr_arrays(2, (131, 90)), *make_bgr_arrays(2, (120, 128))]
    )


@cache
def _build_shared_detector(name):
    return build_from_config(make_config(name))


def build_detector(name):
    """Return a new model for `name`, which is a key of `ZOO_CONFIGS` or a path in the zoo."""
    return copy.deepcopy(_build_shared_detector(name))


def assert_same_samples(actual, expected):
    """Compare two lists of `DetDataSample`s. Each must have at least 3 instances."""
    for actual_sample, expected_sample in zip(actual, expected, strict=True):
        assert type(actual_sample) is DetDataSample
        assert actual_sample.metainfo == expected_sample.metainfo
        assert sorted(actual_sample.keys()) == sorted(expected_sample.keys())
        assert_same_fields(*(dict(sample.pred_instances.items()) for sample in (actual_sample, expected_sample)))


def assert_same_fields(actual, expected):
    """Compare one image's results by name. Masks are boolean."""
    assert actual.keys() == expected.keys()
    assert len(actual["scores"]) == len(expected["scores"]) > 2
    for name, expected_value in expected.items():
        if name == "masks":
            assert (actual[name].dtype, actual[name].shape) == (expected_value.dtype, expected_value.shape)
            assert expected_value.any()
            boxes = expected.get("boxes", expected.get("bboxes"))
            is_nonempty = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)  # The mask of an empty box depends on the device.
            # A probability may be within rounding error of 0.5.
            assert (actual[name] != expected_value)[is_nonempty].sum() <= 2
        else:
            torch.testing.assert_close(actual[name], expected_value, rtol=1e-3, atol=1e-4 if name == "scores" else 5e-3)
