"""A Detectron2 model with custom modules, called with dicts like that model or with images like any detector."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpn_trt.errors import EngineError, InputError, ModelError
from fpn_trt.executors.interface import Execution
from fpn_trt.executors.runner import check_not_forked
from fpn_trt.frameworks.detectron2 import settings
from fpn_trt.frameworks.detectron2.box_detector import BoxDetector, define_box_detector, fits_box_detector
from fpn_trt.frameworks.detectron2.conventions import as_detections, get_preprocessing
from fpn_trt.frameworks.detectron2.inputs import is_dict_batch
from fpn_trt.frameworks.detectron2.parity_check import KNOWN_FIELDS
from fpn_trt.frameworks.detectron2.reference import make_predictor_input
from fpn_trt.frameworks.detectron2.stages import BOX_STAGE, POSTPROCESS_STAGE, RPN_STAGE
from fpn_trt.frameworks.detectron2.support import find_unsupported_format
from fpn_trt.frameworks.hybrid.detector import HybridDetector, HybridRuntime
from fpn_trt.frameworks.hybrid.resize import resize_image
from fpn_trt.frameworks.hybrid.transform import TransformProxy
from fpn_trt.frameworks.interface import DetectionLimit
from fpn_trt.modules.input_validation import prepare_images
from fpn_trt.modules.settings_proxy import validate_threshold
from fpn_trt.runtime.pipeline import InferenceRequest
from fpn_trt.runtime.platform import Platform
from fpn_trt.schema.overrides import validate_max_proposals
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Detections

log = logging.getLogger(__name__)


class Detectron2HybridDetector(HybridDetector):
    contiguous_labels, has_background_label = True, False
    _last_preprocessing: tuple[Any, Preprocessing] | None = None
    _RESTORED_ATTRIBUTES = HybridDetector._RESTORED_ATTRIBUTES | {"_last_preprocessing"}

    def forward(self, images: Any, *arguments: Any, **options: Any) -> Any:
        if not is_dict_batch(images, training=self._training_requested):
            return super().forward(images, *arguments, **options)
        return self._call_model("__call__", images, *arguments, **options)

    def inference(self, batched_inputs: Sequence[Mapping[str, Any]], *arguments: Any, **options: Any) -> Any:
        """Call the model's `inference`, or the model itself if it has one stage and no such method."""
        if hasattr(self._model, "inference"):
            return self._call_model("inference", batched_inputs, *arguments, **options)
        if arguments or options:
            raise InputError("a one-stage model takes neither detected_instances nor do_postprocess; omit them.")
        return self._call_model("__call__", batched_inputs)

    def _call_model(self, method: str, *arguments: Any, **options: Any) -> Any:
        check_not_forked(self.device)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), torch.cuda.device_of(self._anchor):
            return getattr(self._get_staged_model(), method)(*arguments, **options)

    @property
    def resizes_on_device(self) -> bool:
        """Whether only builtin code reads the input dicts. Custom code may expect a predictor's image on the CPU."""
        return "" not in self._source.custom_modules

    def predict_unresized(self, image: np.ndarray, *, reverse_channels: bool) -> dict[str, Any]:
        """Return the model's output for a (height, width, channels) `image`, which is resized on the device."""
        check_not_forked(self.device)
        (tensor,) = prepare_images([image], self.preprocessing.channels, self.device)
        return self._call_model("__call__", [self._make_resized_input(tensor, reverse_channels=reverse_channels)])[0]

    def _make_resized_input(self, image: Tensor, *, reverse_channels: bool) -> dict[str, Any]:
        with torch.cuda.device_of(image):
            platform = self.get_runtime().platform
            resized = resize_image(image, self.preprocessing, platform, reverse_channels=reverse_channels)
        return {"image": resized, "height": image.shape[1], "width": image.shape[2]}

    def _make_input(self, image: Tensor) -> dict[str, Any]:
        if reason := find_unsupported_format(self._model):
            raise InputError(f"this model {reason}; pass dicts, each with a resized 'image' in that format.")
        if self.resizes_on_device:
            return self._make_resized_input(image, reverse_channels=self.preprocessing.bgr)
        self.preprocessing.get_resized_size(*image.shape[1:])  # Raises an `InputError` if a dimension becomes 0.
        return make_predictor_input(self._model, image)

    def _run_model(self, images: list[Tensor], request: InferenceRequest) -> list[Detections]:
        outputs = self._get_staged_model()([self._make_input(image) for image in images])
        return [_convert_instances(output["instances"]) for output in outputs]

    def _compute_levels(self, model: Any, image: Tensor) -> Any:
        return model.backbone(model.preprocess_image([self._make_input(image)]).tensor)

    def _open(self, platform: Platform) -> HybridRuntime:
        # INT8 scales are calibrated for the backbone's own graph, which a `BoxDetector` does not run.
        if self.options.precision == "int8" or not fits_box_detector(self._model, self._source):
            return super()._open(platform)
        try:
            definition = define_box_detector(self._model, self._source)
        except (ModelError, EngineError) as error:
            log.info("The stages are compiled separately, since they cannot be one pipeline: %s", error)
            return super()._open(platform)
        boxes = BoxDetector(self._model, self._source, definition, self.options, platform)
        branches = self._compile_stages(
            platform, skipped_paths={RPN_STAGE.path, BOX_STAGE.path, POSTPROCESS_STAGE.path}
        )
        executions = [*boxes.executions, Execution("pytorch", "fp32"), *[Execution("native", "fp32")] * len(branches)]
        return HybridRuntime({"inference": boxes, **branches}, executions, platform)

    # Settings

    @property
    def preprocessing(self) -> Preprocessing:  # type: ignore[override]
        key = getattr(self._model, "test_size", None), getattr(self._model, "input_format", None)
        if (last := self._last_preprocessing) is None or last[0] != key:
            last = vars(self)["_last_preprocessing"] = key, get_preprocessing(self._model, self._model.backbone)
        return last[1]

    @property
    def transform(self) -> TransformProxy:
        return TransformProxy(self, self._set_sizes)

    def _set_sizes(self, preprocessing: Preprocessing) -> None:
        self._model.test_size = preprocessing.min_size * preprocessing.resize, preprocessing.max_size

    @property
    def _heads(self) -> Any:
        return getattr(self._model, "roi_heads", self._model)

    @property
    def num_classes(self) -> int:  # type: ignore[override]
        return self._heads.num_classes

    @property
    def has_masks(self) -> bool:  # type: ignore[override]
        return bool(getattr(self._heads, "mask_on", False))

    @property
    def has_keypoints(self) -> bool:  # type: ignore[override]
        return bool(getattr(self._heads, "keypoint_on", False))

    @property
    def max_proposals(self) -> int | None:
        limits = getattr(getattr(self._model, "proposal_generator", None), "post_nms_topk", None)
        return None if limits is None else limits[False]

    @max_proposals.setter
    def max_proposals(self, value: int) -> None:
        settings.set_max_proposals(self._model, validate_max_proposals(value))

    def _get_threshold(self, name: str) -> float:
        for owner, names in settings.list_threshold_owners(self._model)[-1:]:
            return getattr(owner, names[name])
        raise AttributeError(name)

    def _set_threshold(self, name: str, value: Any) -> None:
        owners = settings.list_threshold_owners(self._model)
        if not (owners and all(hasattr(owner, names[name]) for owner, names in owners)):
            raise InputError(
                f"cannot set {name}={value!r:.60}: the custom {type(self._heads).__name__} does not have Detectron2's "
                "attribute for it. Set its own attribute."
            )
        settings.set_thresholds(self._model, {name: validate_threshold(name, value)})

    def list_limits(self) -> list[DetectionLimit]:
        owners, rpn = settings.list_threshold_owners(self._model), getattr(self._model, "proposal_generator", None)
        final = [(vars(owner), names["detections_per_img"]) for owner, names in owners]
        candidates: list[tuple[Any, Any]] = [(vars(self._model), "test_topk_candidates")]
        candidates += [(getattr(rpn, f"{stage}_nms_topk", {}), False) for stage in ("pre", "post")]
        return [
            DetectionLimit(values[key], locations is candidates, partial(values.__setitem__, key))
            for locations in (final, candidates)
            for values, key in locations
            if values.get(key, 0) > 0  # A negative limit means none.
        ]


def _convert_instances(instances: Any) -> Detections:
    """Return the fields of `instances` as a `Detector` does. A custom tensor field keeps its name."""
    detections, fields = as_detections(instances), instances.get_fields()
    if "masks" in detections:
        detections["masks"] = detections["masks"].float()
    return detections | {
        name: value for name, value in fields.items() if name not in KNOWN_FIELDS and isinstance(value, Tensor)
    }
