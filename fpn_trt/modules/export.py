"""Extract what `export` writes from a `Detector`."""

import logging
from dataclasses import replace

from fpn_trt.errors import ModelError
from fpn_trt.graph.definition import DetectorDefinition
from fpn_trt.modules.detector import CompiledDetector, SpecDetector
from fpn_trt.modules.detector_base import Detector
from fpn_trt.schema.options import Options

log = logging.getLogger(__name__)


def get_export_source(detector: Detector) -> tuple[DetectorDefinition, Options]:
    """Return the definition of `detector`, with its current settings and weights, and its options.

    Raise a `ModelError` if a file could not reproduce the detector's results.
    """
    if not isinstance(detector, SpecDetector):
        raise ModelError(
            "cannot export this detector: it runs custom PyTorch modules, and an exported file holds no code. "
            "Save it with `torch.save`, or export the backbone of the PyTorch model to an .onnx file."
        )
    if not isinstance(detector, CompiledDetector):
        raise ModelError(
            "cannot export this detector: it runs a standalone .onnx or .engine file, which has no separate networks. "
            "Export the PyTorch model or the .fpn bundle that the file was written from."
        )
    if detector.has_hooks():
        raise ModelError(
            "cannot export this detector: it has a forward hook or a replaced `forward`, and an exported file holds "
            "no code. Remove it before the export, and add it again after `load`."
        )
    for warning in detector.get_export_warnings():
        log.warning("%s", warning)
    definition = detector.get_definition()
    if detector.options.precision != "int8":  # A bundle has scales only if its precision is INT8.
        definition = replace(definition, quantization=None)
    return definition, detector.options
