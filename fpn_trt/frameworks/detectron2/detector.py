"""A compiled detector with the interface of Detectron2's models."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.modeling.meta_arch.panoptic_fpn import PanopticFPN, combine_semantic_and_instance_outputs
from detectron2.modeling.postprocessing import sem_seg_postprocess
from torch import Tensor, nn

from fpn_trt.errors import InputError, ModelError
from fpn_trt.executors.runner import check_not_forked
from fpn_trt.frameworks.detectron2.conventions import PANOPTIC_EXPORT_WARNING
from fpn_trt.frameworks.detectron2.hybrid import Detectron2HybridDetector
from fpn_trt.frameworks.detectron2.inputs import (
    get_output_size,
    is_dict_batch,
    make_dict_preprocessing,
    make_instances,
    prepare_dict_images,
)
from fpn_trt.frameworks.detectron2.members import MemberProxy, Members, ProposalGeneratorProxy
from fpn_trt.frameworks.detectron2.postprocess import MASK_THRESHOLD
from fpn_trt.frontend.snapshot import snapshot_module
from fpn_trt.graph.definition import DetectorDefinition
from fpn_trt.heads.extras import HEATMAPS
from fpn_trt.modules.detector import CompiledDetector
from fpn_trt.modules.detector_base import make_replacement_error
from fpn_trt.modules.input_validation import prepare_images
from fpn_trt.modules.settings_proxy import SETTING_PATHS, THRESHOLD_PATHS, SettingsProxy
from fpn_trt.runtime.pipeline import InferenceRequest, Pipeline
from fpn_trt.runtime.platform import Platform
from fpn_trt.schema.options import Options
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.aliases import Backend, Detections, LevelMaps, Size

# Detectron2's name for each setting, and its path in the spec.
_THRESHOLD_PATHS = {
    "test_score_thresh": THRESHOLD_PATHS["score_thresh"],
    "test_nms_thresh": THRESHOLD_PATHS["nms_thresh"],
}
_PREDICTOR_PATHS = _THRESHOLD_PATHS | {"test_topk_per_image": THRESHOLD_PATHS["detections_per_img"]}
_ONE_STAGE_PATHS = _THRESHOLD_PATHS | {
    "max_detections_per_image": "detections.limit",
    "test_topk_candidates": "anchors.top_k",
}
_RPN_PATHS = {"nms_thresh": SETTING_PATHS["rpn"]["nms_thresh"], "min_box_size": SETTING_PATHS["rpn"]["min_size"]}
_PANOPTIC_SETTINGS = ("combine_overlap_thresh", "combine_stuff_area_thresh", "combine_instances_score_thresh")


class _RoiHeads(MemberProxy):
    @property
    def box_predictor(self) -> MemberProxy | list[MemberProxy]:
        """One proxy for each stage of a cascade. All have the last stage's settings, since only those take effect."""
        create_proxy, path = partial(MemberProxy, self._owner, _PREDICTOR_PATHS), "roi_heads.box_predictor"
        if cascade := self._owner.spec.boxes.cascade:
            return [create_proxy(f"{path}.{index}") for index in range(len(cascade) + 1)]
        return create_proxy(path)


class _Specs(NamedTuple):
    """A detector's spec, and its variants for Detectron2's interface, whose masks are boolean."""

    original: DetectorSpec
    unresized: DetectorSpec
    prepared: DetectorSpec  # For images that Detectron2 has resized, and put in the model's order of channels.

    @classmethod
    def from_spec(cls, spec: DetectorSpec) -> "_Specs":
        masks = spec.masks and spec.masks.model_copy(update={"threshold": MASK_THRESHOLD})
        unresized = spec.model_copy(update={"masks": masks})
        preprocessing = make_dict_preprocessing(spec.preprocessing)
        return cls(spec, unresized, unresized.model_copy(update={"preprocessing": preprocessing}))


class Detectron2Detector(CompiledDetector):
    """Called with dicts like the Detectron2 model that it was made from, or with images like any other detector.

    The model's members are those of a PyTorch copy with a compiled backbone, which is made when one is first used.
    Once a member has a hook or has been changed, calls run on that copy, stage by stage.
    """

    _last_specs: _Specs | None = None
    _members: Members | None = None
    _RESTORED_ATTRIBUTES = CompiledDetector._RESTORED_ATTRIBUTES | {
        "_last_specs", "_is_panoptic", "_semantic_head", "_members",
    }  # fmt: skip

    def __init__(
        self,
        definition: DetectorDefinition,
        options: Options,
        backend: Backend,
        device: torch.device,
        source: Any = None,
    ) -> None:
        super().__init__(definition, options, backend, device, source)
        self._is_panoptic = isinstance(source.model, PanopticFPN)
        vars(self).update({name: getattr(source.model, name) for name in _PANOPTIC_SETTINGS if self._is_panoptic})

    def forward(self, images: Any, *arguments: Any, **options: Any) -> list[Any]:
        if not is_dict_batch(images, training=self._training_requested):
            return super().forward(images, *arguments, **options)
        if arguments or options:
            raise InputError("a list of dicts takes no other argument; for extras= and boxes=, pass images instead.")
        return self.get_members()(images) if self._has_customized_members() else self.inference(images)

    def inference(
        self, batched_inputs: Sequence[Mapping[str, Any]], detected_instances: Any = None, do_postprocess: bool = True
    ) -> list[dict[str, Any]]:
        """Return Detectron2's output for each dict, scaled to its `height` and `width` if it has them.

        Each `image` is (channels, height, width), already resized, from 0 to 255, and in the model's channel order.
        """
        options: dict[str, Any] = {} if do_postprocess else {"do_postprocess": False}
        if detected_instances is not None:
            options["detected_instances"] = detected_instances
        if options or self._has_customized_members():
            return self.get_members().inference(batched_inputs, **options)
        check_not_forked(device := self.device)
        spec = self._get_specs().prepared
        images = prepare_dict_images(batched_inputs, spec.preprocessing.channels, device)
        sizes = [get_output_size(index, batched_inputs[index], image) for index, image in enumerate(images)]
        return self._compute_outputs(spec, images, sizes) if images else []

    def predict_unresized(self, image: np.ndarray, *, reverse_channels: bool) -> dict[str, Any]:
        """Return Detectron2's output for a (height, width, channels) `image`, which is resized on the device."""
        check_not_forked(device := self.device)
        spec = self._get_specs().unresized
        images, bgr = prepare_images([image], spec.preprocessing.channels, device), spec.preprocessing.bgr
        return self._compute_outputs(spec, images, [(image.shape[0], image.shape[1])], bgr=bgr != reverse_channels)[0]

    def get_export_warnings(self) -> list[str]:
        return [PANOPTIC_EXPORT_WARNING] if self._is_panoptic else []

    def _get_specs(self) -> _Specs:
        if (specs := self._last_specs) is None or specs.original is not self.spec:
            specs = self._last_specs = _Specs.from_spec(self.spec)
        return specs

    def _compute_outputs(
        self, spec: DetectorSpec, images: list[Tensor], sizes: list[Size], *, bgr: bool = False
    ) -> list[dict[str, Any]]:
        levels: list[LevelMaps] = []
        request = InferenceRequest(
            bgr,
            extras=(HEATMAPS,) if spec.keypoints else (),
            level_callback=levels.append if self._is_panoptic else None,
            original_sizes=sizes,
        )
        results = self.get_runtime().submit(spec, images, request).result()
        outputs = [{"instances": make_instances(*item)} for item in zip(results, sizes, strict=True)]
        if not levels:
            return outputs
        return self._add_segments(
            outputs, levels, [spec.preprocessing.get_resized_size(*image.shape[1:]) for image in images]
        )

    def _open(self, platform: Platform) -> Pipeline:
        if self._is_panoptic and self._source:  # Not a child, since its weights are already in this module's state.
            vars(self)["_semantic_head"] = snapshot_module(self._source.model.sem_seg_head).to(platform.device)
        return super()._open(platform)

    @torch.no_grad()
    def _add_segments(self, outputs: list[Any], levels: list[LevelMaps], resized: list[Size]) -> list[dict[str, Any]]:
        """Add Panoptic FPN's semantic and panoptic outputs, by running Detectron2's code on each batch's `levels`."""
        head, results = vars(self)["_semantic_head"], []
        logits = [
            item for run in levels for item in head({name: run[name]["features"] for name in head.in_features})[0]
        ]
        for output, scores, size in zip(outputs, logits, resized, strict=True):
            instances, limits = output["instances"], (getattr(self, name) for name in _PANOPTIC_SETTINGS)
            semantic = sem_seg_postprocess(scores, size, *instances.image_size)
            segments = combine_semantic_and_instance_outputs(instances, semantic.argmax(dim=0), *limits)
            results.append({"sem_seg": semantic, "instances": instances, "panoptic_seg": segments})
        return results

    def warm_up(self, sizes: Iterable[Size], batches: Iterable[int] = (1,)) -> None:
        """Prepare for images of `sizes` before resizing. Calls with dicts and with images share a CUDA graph."""
        super().warm_up(sizes := list(sizes), batches)
        for size, dtype in zip(sizes[:1] * 2, (torch.float32, torch.uint8), strict=False):
            shape = self.preprocessing.channels, *self.preprocessing.get_resized_size(*size)
            self.inference([{"image": torch.zeros(shape, dtype=dtype, device=self.device)}])

    def get_members(self) -> Detectron2HybridDetector:
        """Return the detector that holds the model's PyTorch members, with the current settings."""
        with self._open_lock:
            if self._members is None:
                assert self._source is not None
                arguments = self._source, self._definition.quantization, self.options, self.backend, self.device
                with torch.inference_mode(False):
                    self._members = Members(Detectron2HybridDetector(*arguments), self._definition.spec)
            return self._members.synchronize(self.spec, self.device)

    def _has_customized_members(self) -> bool:
        if self._members is None:
            return False
        with self._open_lock:  # Another thread's `get_members` may be applying new settings.
            return self._members.is_customized()

    def has_hooks(self) -> bool:
        return super().has_hooks() or self._has_customized_members()

    def _detect(self, images: list[Tensor], request: InferenceRequest) -> list[Detections]:
        if not self._has_customized_members():
            return super()._detect(images, request)
        if request.extras or request.boxes is not None:
            raise InputError("extras= and boxes= need the compiled heads, but a member has a hook or has been changed.")
        return self.get_members()(images, bgr=request.bgr)

    def get_fingerprint(self) -> str:
        members = self.get_members().get_fingerprint() if self._has_customized_members() else ""
        return super().get_fingerprint() + members

    def _get_weights(self) -> dict[str, Tensor]:
        return self.get_members().state_dict() if self._has_customized_members() else super()._get_weights()

    def _load_weights_from(self, module: nn.Module) -> None:
        super()._load_weights_from(module)
        if self._members:
            self._members.load_weights(module.state_dict())

    def _get_pickle_fields(self) -> dict[str, Any]:
        if self._has_customized_members():
            raise ModelError(
                "cannot pickle this detector: one of its members has a hook or has been changed. Make that change on "
                "Detectron2's model, then call `accelerate` again."
            )
        return super()._get_pickle_fields()

    def __getattr__(self, name: str) -> Any:
        if name == "roi_heads" and self.spec.boxes:
            return _RoiHeads(self, THRESHOLD_PATHS, name)
        if name == "proposal_generator" and self.spec.boxes:
            return ProposalGeneratorProxy(self, _RPN_PATHS, name)
        if name in _ONE_STAGE_PATHS and not self.spec.boxes:
            return getattr(SettingsProxy(self, _ONE_STAGE_PATHS), name)
        try:
            return self.get_members().backbone if name == "backbone" else super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or not hasattr(getattr(vars(self).get("_source"), "model", None), name):
                raise
        return getattr(self.get_members(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("proposal_generator", "sem_seg_head", "pixel_mean", "pixel_std"):
            raise make_replacement_error(name)
        if name in _ONE_STAGE_PATHS:
            setattr(SettingsProxy(self, _ONE_STAGE_PATHS), name, value)
        else:
            super().__setattr__(name, value)
