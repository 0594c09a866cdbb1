"""Time one MMDetection model, accelerated and stock: through `test_step` on one resized image, and on arrays.

With `--annotations`, it also compares a bundle's detections and AP with those of the model in FP32.
"""

from functools import partial
from typing import Any

import torch

import fpn_trt
from benchmarks import common, frameworks
from fpn_trt.data import photos


def make_comparisons(model: Any, images: list[torch.Tensor], size: list[int]) -> dict[str, common.Comparison]:
    """Return the comparisons for RGB uint8 `images`. Those for `test_step` are first stretched to `size`."""
    # On mmcv-lite, these import only after `load_model`.
    from mmdet.apis import inference_detector
    from mmengine.dataset import pseudo_collate

    from fpn_trt.frameworks.mmdetection.reference import build_input_converter

    models, convert_image = {"fpn-trt": fpn_trt.accelerate(model), "stock": model}, build_input_converter(model)
    batches = [pseudo_collate([convert_image(common.resize_image(image.float(), size).byte())]) for image in images]
    device_batches = [batch | {"inputs": [batch["inputs"][0].to(common.DEVICE)]} for batch in batches]
    test_steps = {name: item.test_step for name, item in models.items()}
    on_arrays = {f"{name}, inference_detector": partial(inference_detector, item) for name, item in models.items()}
    on_arrays["fpn-trt"] = lambda array: models["fpn-trt"]([array], bgr=True)
    arrays = [image.flip(0).permute(1, 2, 0).contiguous().numpy() for image in images]
    return {
        "image on the device": common.Comparison(test_steps, device_batches),
        "bytes on the host": common.Comparison(test_steps, batches),
        "arrays": common.Comparison(on_arrays, arrays),
    }


@torch.no_grad()
def main() -> None:
    arguments = frameworks.parse_arguments(__doc__, config_help="a config.py", weights_help="a .pth file")
    model, report = fpn_trt.load_model(arguments.config, arguments.weights).to(common.DEVICE), common.Report(arguments)
    paths = common.list_images(arguments.images, frameworks.TIMED_IMAGE_COUNT)
    comparisons = make_comparisons(model, list(map(photos.read, paths)), arguments.size)
    frameworks.report_comparisons(report, arguments, model, comparisons)


if __name__ == "__main__":
    main()
