"""A torchvision detector with custom modules: its builtin stages, and its settings."""

from functools import partial
from typing import Any

from torch import Tensor

from fpn_trt.data.photos import as_float
from fpn_trt.frameworks.hybrid.detector import HybridDetector
from fpn_trt.frameworks.hybrid.runner import Levels, StageRunner
from fpn_trt.frameworks.hybrid.stages import Stage
from fpn_trt.frameworks.interface import DetectionLimit
from fpn_trt.frameworks.torchvision import convert, support
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.frontend.networks import BOX_NETWORK_PREFIXES
from fpn_trt.heads.ops.torch_ops import TorchOps
from fpn_trt.modules.settings_proxy import validate_threshold
from fpn_trt.runtime.pipeline import InferenceRequest
from fpn_trt.runtime.streaming.job import StreamConfig
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Detections, Size


def _run_rpn(
    runner: StageRunner, rpn: Any, images: Any, features: Levels, targets: None = None
) -> tuple[list[Tensor], dict]:
    fields, (logits, deltas) = convert.get_proposal_fields(rpn), rpn.head(list(features.values()))
    proposals = runner.propose(fields, logits, deltas, images.tensors.shape[2:], images.image_sizes)
    return [item["boxes"] for item in proposals], {}


def _run_roi_heads(
    runner: StageRunner, heads: Any, features: Levels, proposals: list[Tensor], image_shapes: list[Size],
    targets: None = None,
) -> tuple[list[Detections], dict]:  # fmt: skip
    return runner.classify(convert.get_box_fields(heads, runner.features), features, proposals, image_shapes), {}


_ROI_CHILDREN = tuple(
    f"{prefix}_{suffix}" for prefix in BOX_NETWORK_PREFIXES.values() for suffix in ("roi_pool", "head", "predictor")
)
_STAGES = {
    "rpn": Stage("rpn.forward", _run_rpn, ("anchor_generator",)),
    "roi_heads": Stage("roi_heads.forward", _run_roi_heads, _ROI_CHILDREN, convert.build_box_networks),
}


def list_stages(source: ImportedDetector) -> list[Stage]:
    if not hasattr(source.model, "roi_heads"):
        return []
    return [stage for name, stage in _STAGES.items() if name not in source.eager_stages]


class TorchvisionHybridDetector(HybridDetector):
    def _run_model(self, images: list[Tensor], request: InferenceRequest) -> list[Detections]:
        if "transform" not in self._source.eager_stages:
            preprocessing = self.preprocessing
            for image in images:
                preprocessing.get_resized_size(*image.shape[1:])  # Raises an `InputError` if a dimension becomes 0.
        overrides = {}
        if not request.paste and self._can_defer_pasting:
            overrides["transform.postprocess"] = partial(_postprocess_without_pasting, self._model.transform)
        return self._get_staged_model(overrides)([as_float(image) for image in images])

    def _compute_levels(self, model: Any, image: Tensor) -> Any:
        return model.backbone(model.transform([as_float(image)])[0].tensors)

    def _make_stream_config(self, request: InferenceRequest) -> StreamConfig:
        config = super()._make_stream_config(request)
        if "transform" not in self._source.eager_stages:
            config = config._replace(get_padded_size=self._get_padded_size)
        return config._replace(paste=TorchOps().paste_resized) if self._can_defer_pasting else config

    @property
    def _can_defer_pasting(self) -> bool:
        """Whether there are masks, and no custom code reads them after they are pasted."""
        return self.has_masks and not {"", "transform"} & self._source.eager_stages

    def _get_threshold(self, name: str) -> float:
        return getattr(support.get_thresholds_owner(self._model), name)

    def _set_threshold(self, name: str, value: Any) -> None:
        setattr(support.get_thresholds_owner(self._model), name, validate_threshold(name, value))

    @property
    def preprocessing(self) -> Preprocessing:  # type: ignore[override]
        preprocessing = self._source.backbone.preprocessing
        if "transform" in self._source.eager_stages or not preprocessing.resize:
            return preprocessing
        return convert.get_preprocessing(self._model.transform, preprocessing.channels)

    @property
    def num_classes(self) -> int:  # type: ignore[override]
        return convert.count_classes(self._source.model, self._source.backbone.features)

    @property
    def has_background_label(self) -> bool:  # type: ignore[override]
        return hasattr(self._model, "roi_heads")

    @property
    def has_masks(self) -> bool:  # type: ignore[override]
        return self._has_branch("mask")

    @property
    def has_keypoints(self) -> bool:  # type: ignore[override]
        return self._has_branch("keypoint")

    def _has_branch(self, name: str) -> bool:
        return getattr(getattr(self._model, "roi_heads", None), f"{name}_roi_pool", None) is not None

    def list_limits(self) -> list[DetectionLimit]:
        head, rpn = vars(support.get_thresholds_owner(self._model)), getattr(self._model, "rpn", None)
        locations = [(head, "detections_per_img"), (head, "topk_candidates")]
        locations += [(getattr(rpn, f"_{stage}_nms_top_n", {}), "testing") for stage in ("pre", "post")]
        return [
            DetectionLimit(settings[key], key != "detections_per_img", partial(settings.__setitem__, key))
            for settings, key in locations
            if key in settings
        ]


def _postprocess_without_pasting(
    transform: Any, _: Any, results: list[Detections], *sizes: list[Size]
) -> list[Detections]:
    """Run the builtin `transform.postprocess`, but leave each mask at the mask head's resolution."""
    unmasked = [{key: value for key, value in result.items() if key != "masks"} for result in results]
    return [old | new for old, new in zip(results, transform.postprocess(unmasked, *sizes), strict=True)]
