"""Time the detector on other runtimes: Torch-TensorRT, and ONNX Runtime's CUDA provider on torchvision's own export.

Each needs an environment of its own: `torch-tensorrt` pins torch, and `onnxruntime-gpu` replaces `onnxruntime`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from benchmarks import common, peers
from benchmarks.common import Comparison
from fpn_trt.utils.aliases import Detections


class TorchTensorRtBackbone(nn.Module):
    """A backbone as one FP16 engine for one shape, in a CUDA graph. `torch.export` cannot trace the heads."""

    def __init__(self, backbone: nn.Module, example: Tensor) -> None:
        import torch_tensorrt

        super().__init__()
        module, inputs = peers.copy_as_fp16(backbone), [example.half()]
        self.engine = torch_tensorrt.compile(module, ir="dynamo", inputs=inputs, use_explicit_typing=True)
        torch_tensorrt.runtime.set_cudagraphs_mode(True)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {name: level.float() for name, level in self.engine(images.half()).items()}


def open_onnxruntime_detector(model: nn.Module, example: Tensor) -> Callable[[list[Tensor]], list[Detections]]:
    """Return a detector of one image, which ONNX Runtime reads from the GPU's memory."""
    providers = ["CUDAExecutionProvider"]
    session = onnxruntime.InferenceSession(peers.export_with_torchvision(model, example), providers=providers)
    assert session.get_providers()[0] == providers[0], "onnxruntime-gpu is not installed, or cannot load its libraries"

    def detect(images: list[Tensor]) -> list[Detections]:
        (image,), binding = images, session.io_binding()
        torch.cuda.synchronize()  # ONNX Runtime uses its own stream.
        binding.bind_input(session.get_inputs()[0].name, "cuda", 0, np.float32, image.shape, image.data_ptr())
        for output in session.get_outputs():
            binding.bind_output(output.name)
        session.run_with_iobinding(binding)
        outputs = map(torch.from_numpy, binding.copy_outputs_to_cpu())
        return [dict(zip(("boxes", "labels", "scores"), outputs, strict=True))]

    return detect


@torch.no_grad()
def main() -> None:
    arguments = common.create_parser(__doc__, ["torch-tensorrt", "onnxruntime"]).parse_args()
    model, report = common.load_reference(arguments), common.Report(arguments)
    images = [common.resize_image(image).contiguous() for image in common.load_images(arguments.images, 10)]
    detectors: dict[str, Any] = {}
    comparisons = {}
    if "torch-tensorrt" in arguments.cases:
        batch = model.transform(images[:1])[0].tensors
        backbone = TorchTensorRtBackbone(model.backbone, batch)
        detectors["Torch-TensorRT backbone"] = peers.replace_backbone(model, backbone)
        comparisons["backbone"] = Comparison({"Torch-TensorRT": backbone.engine}, [batch.half()])
    if "onnxruntime" in arguments.cases:
        detectors["ONNX Runtime, CUDA"] = open_onnxruntime_detector(model, images[0])
    expected = common.detect_each(model, images)
    for name, detector in detectors.items():
        report.add_row("accuracy", name, common.compute_match_rates(common.detect_each(detector, images), expected))
    comparisons["one image"] = Comparison(detectors | {"stock": model}, [[image] for image in images])
    common.warm_up(comparisons)
    report.add_timings(comparisons)


if __name__ == "__main__":
    main()
