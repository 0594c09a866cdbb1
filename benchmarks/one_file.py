"""Time a whole detector as one engine, run by a plain `execute_async_v3`, beside stock heads behind a plain engine.

Without a GPU, it times one FP32 file on ONNX Runtime beside torchvision's own ONNX export. The case `trained` runs
`--model`, and also measures its accuracy. `repeatability` checks that repeated runs of an engine give the same bits.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

import fpn_trt
from benchmarks import common, peers
from fpn_trt.measure.reference import build_standalone_reference
from fpn_trt.standalone.client import scale_to_original
from fpn_trt.standalone.detector import StandaloneDetector
from fpn_trt.utils.aliases import Precision, Size
from tests.support.untrained import build_untrained_model

UNTRAINED_MODELS = [f"{name}_resnet50_fpn" for name in ("maskrcnn", "keypointrcnn", "retinanet", "fcos")]
REPEATABILITY_BUILDS: list[tuple[Precision, Size]] = [("fp32", (416, 640)), ("fp16", (224, 320)), ("fp16", (608, 800))]
PRECISION: Precision = "fp16" if common.HAS_GPU else "fp32"


def build_standalone(model: nn.Module, precision: Precision, size: Size) -> StandaloneDetector:
    """Export `model` with its heads for one image of `size`, as an engine or without a GPU as ONNX, and open it."""
    with tempfile.TemporaryDirectory() as directory:
        bundle = fpn_trt.export(model, Path(directory, "model.fpn"), precision=precision, shapes=[size], max_batch=1)
        path = bundle.with_suffix(".engine" if common.HAS_GPU else ".onnx")
        return StandaloneDetector(fpn_trt.build(bundle, path, heads=True))


class BoundEngine:
    """An engine whose buffers are bound once. A call copies a batch to its input, and enqueues it."""

    def __init__(self, detector: StandaloneDetector, example: Tensor) -> None:
        self._engine, self._input = detector.get_runtime(), example.clone()
        self._outputs = self._engine.bind(self._input, 0)  # Kept alive, since the engine writes to them.
        torch.cuda.synchronize()

    def __call__(self, batch: Tensor) -> None:
        with torch.cuda.stream(self._engine.stream):
            self._input.copy_(batch)
            self._engine.enqueue()


def open_torchvision_export(model: nn.Module, image: Tensor) -> Callable[[Tensor], Any]:
    """Return a function that runs torchvision's own export of `model` on a batch of one image, on the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(peers.export_with_torchvision(model, image), options)
    return lambda batch: session.run(None, {session.get_inputs()[0].name: batch[0].numpy()})


def compare_with_peer(model: nn.Module, detector: StandaloneDetector, batches: list[Tensor]) -> common.Comparison:
    unresized_model = build_standalone_reference(model, detector).model
    if not common.HAS_GPU:
        peer = open_torchvision_export(unresized_model, batches[0][0])
        return common.Comparison({"fpn-trt": detector.get_runtime(), "torchvision's export": peer}, batches)
    engine = peers.PlainEngine(fpn_trt.compile_backbone(model), detector.metadata.size)
    peer = peers.replace_backbone(unresized_model, engine)
    functions: dict[str, Any] = {
        "fpn-trt": BoundEngine(detector, batches[0]),
        "plain TensorRT backbone": lambda batch: peer(list(batch)),
    }
    return common.Comparison(functions, batches)


def report_accuracy(
    report: common.Report,
    arguments: argparse.Namespace,
    model: nn.Module,
    detector: StandaloneDetector,
    images: list[Tensor],
) -> None:
    """Compare `detector` with FP32 PyTorch on the same pixels, which are each image letterboxed to the file's input."""
    reference = build_standalone_reference(model, detector)

    def run_reference(batch: list[Tensor]) -> list[Any]:
        (image,), (result,) = batch, reference([detector.letterbox_image(batch[0])])
        return [scale_to_original(detector.metadata, result, (image.shape[1], image.shape[2]))]

    with common.disable_tf32():
        expected = common.detect_each(run_reference, images)
    common.report_accuracy(report, arguments, {"fpn-trt": common.detect_each(detector, images)}, expected)


def measure_repeatability(model: nn.Module, detector: StandaloneDetector, images: list[Tensor]) -> dict[str, float]:
    """Run `images` four times in rotation, so that a feature map that is read too early is another image's."""
    images = [common.resize_image(image, detector.metadata.size) for image in images]
    with common.disable_tf32():
        expected = common.detect_each(build_standalone_reference(model, detector), images) * 4
    actual = common.detect_each(detector, images * 4)
    pairs = zip(actual, actual[: len(images)] * 4, strict=True)
    unequal_count = sum(not all(torch.equal(result[key], first[key]) for key in first) for result, first in pairs)
    return {"runs": len(actual), "unequal": unequal_count} | common.compute_match_rates(actual, expected)


@torch.no_grad()
def main() -> None:
    parser = common.create_parser(__doc__, ["trained", *UNTRAINED_MODELS, *["repeatability"] * common.HAS_GPU])
    parser.add_argument("--size", nargs=2, type=int, default=(800, 1344), help="the input's height and width")
    arguments = parser.parse_args()
    trained, images, report = (
        common.load_reference(arguments),
        common.load_images(arguments.images),
        common.Report(arguments),
    )
    size, comparisons = tuple(arguments.size), {}
    batches = [common.resize_image(image, size)[None].contiguous() for image in images[: 10 if common.HAS_GPU else 2]]
    for case in arguments.cases:
        if case == "repeatability":
            for precision, build_size in [*REPEATABILITY_BUILDS, (PRECISION, size)]:
                figures = measure_repeatability(trained, build_standalone(trained, precision, build_size), images[:100])
                report.add_row(case, "{}, {}x{}".format(precision, *build_size), figures)
            continue
        model = trained if case == "trained" else build_untrained_model(case, batches[0][0])
        detector = build_standalone(model, PRECISION, size)
        if case == "trained":  # Before `BoundEngine`, since a call of the detector binds other buffers.
            report_accuracy(report, arguments, model, detector, images)
        comparisons[case] = compare_with_peer(model, detector, batches)
    common.warm_up(comparisons)
    report.add_timings(comparisons)


if __name__ == "__main__":
    main()
