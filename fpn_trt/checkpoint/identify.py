"""Identify the files and weights of other frameworks, so that an error message can name the framework."""

import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_KEY_PATTERNS = {
    "Detectron2": r"backbone\.bottom_up\.|proposal_generator\.|backbone\.((stem|res\d)\.|fpn_lateral)",
    "maskrcnn-benchmark": r"roi_heads\.box\.feature_extractor\.",
    "MMDetection": r"(^|\.)(rpn_head|roi_head|bbox_head)\.",
    "a DETR implementation": r"(transformer|^|model)\.?decoder\.layers\.",
    "Ultralytics YOLO": r"^(model\.)+\d+\.(cv\d|dfl)\.",
    "EfficientDet": r"(^|\.)(class_net|box_net)\.",
}
_MODULE_PREFIXES = {
    "Ultralytics YOLO": ("ultralytics.", "models.yolo."),
    "Detectron2": ("detectron2.modeling.",),
    "MMDetection": ("mmdet.",),
}
_FORMATS_BY_SUFFIX = {
    ".engine": "a TensorRT engine",
    ".fpn": "an fpn-trt bundle, which is already exported",
    ".h5": "a Keras model",
    ".keras": "a Keras model",
    ".onnx": "an ONNX model",
    ".pb": "a TensorFlow model",
    ".pdparams": "a PaddlePaddle checkpoint",
    ".tflite": "a TensorFlow Lite model",
    ".weights": "a Darknet checkpoint",
}


def get_framework_advice(framework: str) -> str:
    """Return a sentence that says how to use the weights of `framework`, which is not torchvision."""
    if framework == "Detectron2":
        return "Name the config.yaml or config.py that they were trained with as the model."
    if framework == "MMDetection":
        return "Name this checkpoint, or the config.py that it was trained with, as the model."
    return "Build the model with that framework, and pass it to `fpn_trt.compile_backbone`."


def identify_framework_by_keys(keys: Iterable[str]) -> str | None:
    """Return the framework whose state dicts have these `keys`, or None if no known one does."""
    text = "\n".join(keys)
    return next((name for name, pattern in _KEY_PATTERNS.items() if re.search(pattern, text, re.MULTILINE)), None)


def identify_framework_by_classes(class_names: Iterable[str]) -> str | None:
    """Return the framework that defines one of the qualified `class_names`, or None if no known one does."""
    for class_name in class_names:
        for framework, prefixes in _MODULE_PREFIXES.items():
            if class_name.startswith(prefixes):
                return framework
    return None


def describe_file_format(path: Path) -> str | None:
    """Return a noun phrase for the format of `path`, which is not a checkpoint, or None if it is unknown."""
    with path.open("rb") as file:
        header = file.read(4096)
    if header.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, which `git lfs pull` replaces with the weights"
    with suppress(zipfile.BadZipFile, NotImplementedError, ValueError, OSError), zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            return "a TorchScript model"
    return _FORMATS_BY_SUFFIX.get(path.suffix.lower())
