"""An MMDetection model with custom modules: its builtin stages, and a detector that runs the rest as its own code."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from mmdet.models import TwoStageDetector
from mmdet.structures.bbox import get_box_tensor, scale_boxes
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from fpn_trt.executors.runner import check_not_forked
from fpn_trt.frameworks.hybrid.detector import HybridDetector
from fpn_trt.frameworks.hybrid.runner import StageRunner
from fpn_trt.frameworks.hybrid.stages import Stage
from fpn_trt.frameworks.hybrid.transform import TransformProxy
from fpn_trt.frameworks.interface import DetectionLimit
from fpn_trt.frameworks.mmdetection import conventions, convert, reference, settings, support
from fpn_trt.frontend.imported import ImportedDetector
from fpn_trt.frontend.networks import as_levels
from fpn_trt.frontend.snapshot import snapshot_module
from fpn_trt.modules.backbone import CompiledBackbone
from fpn_trt.modules.settings_proxy import validate_threshold
from fpn_trt.runtime.pipeline import InferenceRequest
from fpn_trt.schema.overrides import validate_max_proposals
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Detections, Size

type ImageMetas = Sequence[Mapping[str, Any]]


def _get_sizes(metas: ImageMetas) -> list[Size]:
    return [tuple(meta["img_shape"][:2]) for meta in metas]


def _make_instances(results: Sequence[Detections], metas: ImageMetas, *, rescale: bool) -> list[InstanceData]:
    instances = [InstanceData(bboxes=item["boxes"], scores=item["scores"], labels=item["labels"]) for item in results]
    for item, meta in zip(instances, metas, strict=True) if rescale else ():
        item.bboxes = scale_boxes(item.bboxes, [1 / scale for scale in meta["scale_factor"]])
    return instances


def _run_rpn(
    runner: StageRunner, rpn: Any, x: Sequence[Tensor], batch_data_samples: Sequence[Any], rescale: bool = False
) -> list[InstanceData]:
    """Replace `RPNHead.predict`. Its layers still run in PyTorch."""
    (logits, deltas), metas = rpn(x), [sample.metainfo for sample in batch_data_samples]
    proposals = runner.propose(convert.get_proposal_fields(rpn), list(logits), list(deltas), (0, 0), _get_sizes(metas))
    for item in proposals:
        item.update(scores=item["scores"].sigmoid(), labels=torch.zeros_like(item["scores"], dtype=torch.int64))
    return _make_instances(proposals, metas, rescale=rescale)


def _run_box_stage(
    runner: StageRunner, roi_head: Any, x: Sequence[Tensor], batch_img_metas: ImageMetas,
    rpn_results_list: Sequence[Any], rcnn_test_cfg: Any, rescale: bool = False, **options: Any,
) -> list[InstanceData]:  # fmt: skip
    """Replace `predict_bbox`, unless it gets other settings."""
    if options or rcnn_test_cfg is not roi_head.test_cfg:
        arguments = x, batch_img_metas, rpn_results_list, rcnn_test_cfg, rescale
        return super(type(roi_head), roi_head).predict_bbox(*arguments, **options)
    proposals = [get_box_tensor(item.bboxes) for item in rpn_results_list]
    fields = convert.get_box_fields(roi_head, runner.features)
    results = runner.classify(fields, as_levels(x), proposals, _get_sizes(batch_img_metas))
    return _make_instances(results, batch_img_metas, rescale=rescale)


RPN_STAGE = Stage("rpn_head.predict", _run_rpn)
BOX_STAGE = Stage(
    "roi_head.predict_bbox", _run_box_stage, ("bbox_roi_extractor", "bbox_head"), convert.build_box_networks
)


def list_stages(source: ImportedDetector) -> list[Stage]:
    """Return the builtin stages of an R-CNN. A model that is custom itself may give them any inputs, and has none."""
    model, features, custom_paths = source.model, source.backbone.features, source.custom_modules.keys()
    if not isinstance(model, TwoStageDetector) or "" in custom_paths:
        return []
    is_builtin = {
        RPN_STAGE: not support.check_rpn(model.rpn_head, features),
        BOX_STAGE: not (support.check_box_stage(model.roi_head, features) or support.BOX_HEAD_PATH in custom_paths),
    }
    return [stage for stage in is_builtin if is_builtin[stage] and stage.path not in custom_paths]


class MMDetectionHybridDetector(HybridDetector):
    """Images go through the model's own test pipeline, on the CPU."""

    contiguous_labels, has_background_label, has_keypoints = True, False, False

    def __init__(self, source: ImportedDetector, *arguments: Any) -> None:
        super().__init__(source, *arguments)
        self.class_names = convert.find_class_names(source.model)

    def _copy_with_backbone(self, backbone: CompiledBackbone) -> nn.Module:
        model = snapshot_module(self._source.model, {self._source.model.backbone: backbone})
        model.neck = None
        return model

    def test_step(self, data: Any) -> list[Any]:
        check_not_forked(self.device)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), torch.cuda.device_of(self._anchor):
            return self._get_staged_model().test_step(data)

    val_step = test_step

    def _run_model(self, images: list[Tensor], request: InferenceRequest) -> list[Detections]:
        items = list(map(reference.build_input_converter(self._model), images))
        results = map(conventions.as_detections, reference.run_test_step(self._get_staged_model(), items))
        return [item | ({"masks": _to_probabilities(item["masks"])} if "masks" in item else {}) for item in results]

    def _compute_levels(self, model: Any, image: Tensor) -> Any:
        return model.extract_feat(reference.make_backbone_input(model, reference.build_input_converter(model)(image)))

    def get_fingerprint(self) -> str:
        """Also cover the test pipeline and each module's configs, such as `test_cfg`, which hold the settings."""
        attributes = (value for module in self._model.modules() for value in vars(module).values())
        configs = [value for value in attributes if isinstance(value, ConfigDict)]
        return repr((super().get_fingerprint(), configs, conventions.get_test_pipeline(self._model)))

    @property
    def preprocessing(self) -> Preprocessing:  # type: ignore[override]
        return conventions.get_preprocessing(self._model)

    @property
    def transform(self) -> TransformProxy:
        return TransformProxy(self, partial(_set_sizes, self._model))

    @property
    def num_classes(self) -> int:  # type: ignore[override]
        return convert.count_classes(self._model)

    @property
    def has_masks(self) -> bool:  # type: ignore[override]
        """A one-stage head has masks if it has a loss for them, as that of RTMDet-Ins does."""
        return self._model.with_mask or hasattr(convert.get_first_stage(self._model), "loss_mask")

    @property
    def max_proposals(self) -> int | None:
        return self._model.rpn_head.test_cfg.get("max_per_img") if hasattr(self._model, "rpn_head") else None

    @max_proposals.setter
    def max_proposals(self, value: int) -> None:
        settings.set_thresholds(self._model, {"max_proposals": validate_max_proposals(value)})

    def _get_threshold(self, name: str) -> float:
        return settings.get_threshold(self._model, name)

    def _set_threshold(self, name: str, value: Any) -> None:
        settings.set_thresholds(self._model, {name: validate_threshold(name, value)})

    def list_limits(self) -> list[DetectionLimit]:
        final, first = settings.get_final_test_cfg(self._model), convert.get_first_stage(self._model).test_cfg
        locations = [(final, "max_per_img", False), (first, "nms_pre", True)]
        locations += [] if first is final else [(first, "max_per_img", True)]
        return [
            DetectionLimit(test_cfg[key], counts_candidates, partial(test_cfg.__setitem__, key))
            for test_cfg, key, counts_candidates in locations
            if test_cfg.get(key, 0) > 0  # A negative limit means none.
        ]


def _to_probabilities(masks: Tensor) -> Tensor:
    """Convert boolean `masks`, or the bytes from 0 to 255 that a negative `mask_thr_binary` gives."""
    return masks / 255 if masks.dtype == torch.uint8 else masks.float()


def _set_sizes(model: Any, preprocessing: Preprocessing) -> None:
    settings.set_sizes(model, preprocessing.min_size, preprocessing.max_size)
