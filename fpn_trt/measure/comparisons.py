"""For each type of target, the function that runs the target and its reference on one image."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from fpn_trt.data.photos import as_float
from fpn_trt.errors import InputError
from fpn_trt.frameworks.reference import ReferenceModel
from fpn_trt.frontend.networks import as_levels
from fpn_trt.measure.backbone_reference import copy_backbone, find_detector_preprocessing, make_fp32_backbone
from fpn_trt.measure.reference import build_reference, build_standalone_reference, compute_reference_level_maps
from fpn_trt.measure.swapped import BackboneProbe, Levels, SwappedModel
from fpn_trt.measure.targets import RunnableBackbone, RunnableTarget
from fpn_trt.metrics import compute_level_errors, compute_max_level_errors
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.modules.base import InferenceModule
from fpn_trt.modules.detector import CompiledDetector
from fpn_trt.modules.detector_base import Detector
from fpn_trt.runtime.transfer import make_normalized_batch
from fpn_trt.standalone.detector import StandaloneDetector
from fpn_trt.utils.aliases import Detections, LevelMaps


class ImageComparison(NamedTuple):
    level_errors: dict[str, float]
    detections: tuple[Detections, Detections] | None = None  # Actual and expected. None if there are no heads.


class Comparison(NamedTuple):
    compare: Callable[[Tensor], ImageComparison]  # Takes a (channels, height, width) image on the target's device.
    channels: int
    score_thresh: float = 0.0


def create_comparison(target: RunnableTarget, model: nn.Module | None) -> Comparison:
    """Return the comparison of `target` with `model` or, if that is None, with its own FP32 graph."""
    if isinstance(target, StandaloneDetector):
        return _compare_standalone_detector(target, model)
    if isinstance(target, Detector):
        return _compare_detector(target, model)
    if isinstance(target, SwappedModel):
        return _compare_swapped_model(target, model)
    return _compare_backbone(target, model)


def _compare_detector(detector: Detector, model: nn.Module | None) -> Comparison:
    reference: Any
    compute_expected_maps: Callable[[Tensor], LevelMaps]
    if model is None:
        _require_distinct_fp32_graph(detector)
        reference = detector.make_fp32_reference()
        compute_expected_maps = reference.compute_level_maps
    else:
        reference = build_reference(model, detector.device, detector.preprocessing)
        compute_expected_maps = partial(compute_reference_level_maps, reference, like=detector)

    def compare(image: Tensor) -> ImageComparison:
        # The dtype may select the resize filter, so it is kept for each reference that accepts uint8.
        reference_image = image if isinstance(reference, Detector | ReferenceModel) else as_float(image)
        actual, expected = detector.compute_level_maps(image), compute_expected_maps(reference_image)
        if list(actual) != list(expected) or any(maps.keys() - expected[name].keys() for name, maps in actual.items()):
            raise InputError(
                f"the detector has levels {list(actual)} and the model has {list(expected)}, or their heads differ; "
                "pass the model that the detector was compiled from."
            )
        detections = detector([image])[0], reference([reference_image])[0]
        return ImageComparison(compute_max_level_errors(actual, expected), detections)

    return Comparison(compare, detector.preprocessing.channels, getattr(detector, "score_thresh", 0.0))


def _compare_standalone_detector(detector: StandaloneDetector, model: nn.Module | None) -> Comparison:
    """Compare only detections, on the letterboxed image, since a standalone detector has no feature maps."""
    reference = detector.make_fp32_reference() if model is None else build_standalone_reference(model, detector)

    def compare(image: Tensor) -> ImageComparison:
        letterboxed = detector.letterbox_image(image)
        return ImageComparison({}, (detector([letterboxed])[0], reference([letterboxed])[0]))

    return Comparison(compare, detector.preprocessing.channels, detector.score_thresh)


def _compare_swapped_model(swapped: SwappedModel, model: nn.Module | None) -> Comparison:
    """Compare with `model` or, if that is None, with the swapped model's own heads on its backbone's FP32 graph."""
    probe = BackboneProbe(swapped)
    if model is None:
        _require_distinct_fp32_graph(swapped.backbone)
        fp32_backbone = make_fp32_backbone(swapped.backbone)
    else:
        reference_probe = BackboneProbe(build_reference(model, swapped.device, swapped.preprocessing))

    def compare(image: Tensor) -> ImageComparison:
        batch, actual_levels, actual = probe.detect(image)
        if model is None:
            expected_levels = as_levels(fp32_backbone(batch.cpu()))
            expected = probe.detect_with_levels(image, expected_levels)
        else:
            _, expected_levels, expected = reference_probe.detect(image)
        return ImageComparison(_compare_levels(actual_levels, expected_levels), (actual, expected))

    return Comparison(compare, swapped.preprocessing.channels, probe.score_thresh)


def _compare_backbone(backbone: RunnableBackbone, model: nn.Module | None) -> Comparison:
    """Compare feature maps and, if `model` is a PyTorch detector, also the detections of its heads on both."""
    reference: nn.Module
    if isinstance(model, CompiledDetector):
        reference, preprocessing = make_fp32_backbone(model.backbone), model.preprocessing
    elif model is None:
        if not isinstance(backbone, CompiledBackbone):
            raise InputError(
                f"model is None, and {backbone.file.path} has one precision, so it cannot be its own reference; pass "
                "the PyTorch model or the .fpn bundle that it came from (model= or --model)."
            )
        _require_distinct_fp32_graph(backbone)
        reference, preprocessing = make_fp32_backbone(backbone), backbone.definition.preprocessing
    elif detector_preprocessing := find_detector_preprocessing(model):
        probe = BackboneProbe(build_reference(model, backbone.device))
        compare_in_heads = partial(_compare_in_heads, backbone, probe)
        return Comparison(compare_in_heads, detector_preprocessing.channels, probe.score_thresh)
    else:
        reference = copy_backbone(model).to(backbone.device)
        if isinstance(backbone, CompiledBackbone):
            preprocessing = backbone.definition.preprocessing
        else:
            preprocessing = backbone.file.guess_preprocessing()
    reference_device = reference.device if isinstance(reference, CompiledBackbone) else backbone.device

    def compare(image: Tensor) -> ImageComparison:
        batch = make_normalized_batch(image, preprocessing)
        actual = as_levels(backbone(batch))  # First, since the reference may overwrite its input.
        return ImageComparison(_compare_levels(actual, as_levels(reference(batch.to(reference_device)))))

    return Comparison(compare, preprocessing.channels)


def _compare_in_heads(backbone: RunnableBackbone, probe: BackboneProbe, image: Tensor) -> ImageComparison:
    """Run the detector of `probe` with its own backbone, and again with `backbone`."""
    batch, expected_levels, expected = probe.detect(image)
    actual_levels = as_levels(backbone(batch))
    level_errors = _compare_levels(actual_levels, expected_levels)
    if any(actual_levels[name].shape != level.shape for name, level in expected_levels.items()):
        return ImageComparison(level_errors)  # The heads cannot take these maps, whose errors are infinite.
    return ImageComparison(level_errors, (probe.detect_with_levels(image, actual_levels), expected))


def _compare_levels(actual: Levels, expected: Levels) -> dict[str, float]:
    if actual.keys() != expected.keys():
        raise InputError(
            f"the backbone has levels {list(actual)} and the model has {list(expected)}; "
            "pass the model that the backbone was compiled from."
        )
    return compute_level_errors(actual, expected)


def _require_distinct_fp32_graph(module: InferenceModule) -> None:
    if module.device.type == "cpu" and module.options.precision != "int8":
        raise InputError(
            f"model is None, and a CPU runs precision={module.options.precision!r} in FP32, so the module would be "
            "compared with itself; pass the PyTorch model (model= or --model), or use a GPU."
        )
