"""Time one Detectron2 model, accelerated and stock: on one resized image, and through `DefaultPredictor`.

With `--annotations`, it also compares a bundle's detections and AP with those of the model in FP32.
"""

import copy
from typing import Any

import numpy as np
import torch
from detectron2.config import get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor

import fpn_trt
from benchmarks import common, frameworks


def create_predictor(config_path: str, weights: str) -> DefaultPredictor:
    config = get_cfg()
    config.set_new_allowed(True)
    config.merge_from_file(config_path)
    config.MODEL.WEIGHTS, config.MODEL.DEVICE = weights, str(common.DEVICE)
    return DefaultPredictor(config)


def make_comparisons(predictor: Any, images: list[np.ndarray], size: list[int]) -> dict[str, common.Comparison]:
    """Return the comparisons for BGR `images`. A model's input has channels-last floats, as the predictor's has."""
    accelerated, with_model_replaced = fpn_trt.accelerate_predictor(predictor), copy.copy(predictor)
    with_model_replaced.model = accelerated.model
    tensors = [common.resize_image(torch.from_numpy(image).permute(2, 0, 1).float(), size).round() for image in images]
    tensors = [tensor.flip(0) if predictor.input_format == "RGB" else tensor for tensor in tensors]
    tensors = [tensor.permute(1, 2, 0).contiguous().permute(2, 0, 1) for tensor in tensors]
    models = {"fpn-trt": accelerated.model, "stock": predictor.model}
    predictors = {"fpn-trt": accelerated, "fpn-trt, only the model": with_model_replaced, "stock": predictor}
    return {
        "image on the device": common.Comparison(models, [[{"image": tensor.to(common.DEVICE)}] for tensor in tensors]),
        "floats on the host": common.Comparison(models, [[{"image": tensor}] for tensor in tensors]),
        "DefaultPredictor": common.Comparison(predictors, images),
    }


@torch.no_grad()
def main() -> None:
    arguments = frameworks.parse_arguments(__doc__, config_help="a YAML config", weights_help="a .pth or .pkl file")
    predictor, report = create_predictor(arguments.config, arguments.weights), common.Report(arguments)
    paths = common.list_images(arguments.images, frameworks.TIMED_IMAGE_COUNT)
    comparisons = make_comparisons(predictor, [read_image(str(path), "BGR").copy() for path in paths], arguments.size)
    frameworks.report_comparisons(report, arguments, predictor, comparisons)


if __name__ == "__main__":
    main()
