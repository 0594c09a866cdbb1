"""A compiled detector with the interface of MMDetection's models."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.models.utils import samplelist_boxtype2tensor
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn

from fpn_trt.errors import InputError
from fpn_trt.executors.runner import check_not_forked
from fpn_trt.frameworks.mmdetection import settings
from fpn_trt.frameworks.mmdetection.convert import DEFAULT_MASK_THRESHOLD
from fpn_trt.graph.definition import DetectorDefinition
from fpn_trt.modules.detector import CompiledDetector
from fpn_trt.modules.input_validation import prepare_images
from fpn_trt.runtime.pipeline import InferenceRequest
from fpn_trt.schema.options import Options
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.aliases import Backend, Detections

_COPIED_ATTRIBUTES = ("cfg", "dataset_meta")
# The preprocessing of a test pipeline's output, which is already resized and has any square padding.
_PREPARED_FIELDS = {"resize": False, "antialias": False, "fixed_point": False, "white": 255.0}
_PREPARED_FIELDS |= dict.fromkeys(["square_size", "square_color"])  # type: ignore[arg-type]


class MMDetectionDetector(CompiledDetector):
    """Has the `test_step` of the MMDetection model that it was made from. A call takes images, as for any detector."""

    _last_specs: tuple[DetectorSpec, DetectorSpec] | None = None
    _RESTORED_ATTRIBUTES = CompiledDetector._RESTORED_ATTRIBUTES | {"_last_specs", "_data_preprocessor"}

    def __init__(
        self,
        definition: DetectorDefinition,
        options: Options,
        backend: Backend,
        device: torch.device,
        source: Any = None,
    ) -> None:
        super().__init__(definition, options, backend, device, source)
        attributes = {name: getattr(source.model, name) for name in _COPIED_ATTRIBUTES if hasattr(source.model, name)}
        vars(self).update(copy.deepcopy(attributes | {"_data_preprocessor": source.model.data_preprocessor}))

    def __setattr__(self, name: str, value: Any) -> None:
        """Copy a change of the sizes to `cfg`, whose test pipeline `inference_detector` runs."""
        if name == "spec" and "cfg" in vars(self) and _get_sizes(value) != _get_sizes(self.spec):
            settings.set_resize(self, value.preprocessing)
        super().__setattr__(name, value)

    @property
    def data_preprocessor(self) -> nn.Module:
        """A copy of the model's, on this device. `inference_detector` reads it, and `test_step` does not call it."""
        preprocessor = vars(self)["_data_preprocessor"]
        return preprocessor if preprocessor.device == self.device else preprocessor.to(self.device)

    def forward(self, images: Any = None, *arguments: Any, **options: Any) -> list[Detections]:
        if {"mode", "data_samples"} & options.keys():
            raise InputError(
                "a call with mode= or data_samples= takes a normalized batch, which only MMDetection's model does; "
                "pass the pipeline's output to `test_step`, or use `compile_backbone`."
            )
        return super().forward(images, *arguments, **options)

    def test_step(self, data: Mapping[str, Any]) -> list[DetDataSample]:
        """Return a copy of each of `data["data_samples"]` with `pred_instances`, in its original image's coordinates.

        `data["inputs"]` has the test pipeline's (channels, height, width) BGR images, from 0 to 255.
        """
        check_not_forked(device := self.device)
        spec, runtime = self._get_prepared_spec(), self.get_runtime()
        images = prepare_images(_get_inputs(data), spec.preprocessing.channels, device)
        for index, (image, sample) in enumerate(zip(images, data["data_samples"], strict=True)):
            _check_data_sample(index, sample, image)
        pending = runtime.submit(spec, images, InferenceRequest(bgr=True, paste=False))
        samples = [sample.to(device) for sample in data["data_samples"]]  # While the GPU is busy.
        samplelist_boxtype2tensor(samples)
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        batch_shape, pad_shapes = spec.preprocessing.get_padded_size(sizes), ([size] for size in sizes)
        for sample, pad_shape in zip(samples, map(spec.preprocessing.get_padded_size, pad_shapes), strict=True):
            sample.set_metainfo({"batch_input_shape": batch_shape, "pad_shape": pad_shape})
        for sample, detections in zip(samples, pending.result(), strict=True):
            boxes = detections["boxes"] / detections["boxes"].new_tensor([*sample.scale_factor] * 2)
            instances = InstanceData(bboxes=boxes, scores=detections["scores"], labels=detections["labels"])
            if spec.masks:
                with torch.cuda.device_of(boxes):
                    instances.masks = runtime.paste(spec, detections["masks"], boxes, sample.ori_shape[:2])[:, 0]
            sample.pred_instances = instances
        return samples

    val_step = test_step

    def _get_prepared_spec(self) -> DetectorSpec:
        """Return the spec for a test pipeline's output, with boolean masks."""
        if (specs := self._last_specs) is None or specs[0] is not self.spec:
            spec = self.spec
            masks = spec.masks and spec.masks.model_copy(
                update={"threshold": spec.masks.threshold or DEFAULT_MASK_THRESHOLD}
            )
            preprocessing = spec.preprocessing.model_copy(update=_PREPARED_FIELDS)
            specs = self._last_specs = spec, spec.model_copy(update={"masks": masks, "preprocessing": preprocessing})
        return specs[1]

    def _load_weights_from(self, module: nn.Module) -> None:
        """Also update `delta_scales`, the only weights that the spec holds."""
        super()._load_weights_from(module)
        self.spec = self.spec.replace_field("anchors.delta_scales", self._definition.spec.anchors.delta_scales)


def _get_sizes(spec: DetectorSpec) -> dict[str, Any]:
    return spec.preprocessing.model_dump(include={"min_size", "max_size", "fixed_size"})


def _get_inputs(data: Mapping[str, Any]) -> Sequence[Tensor]:
    inputs, samples = (data.get(key) if isinstance(data, Mapping) else None for key in ("inputs", "data_samples"))
    if inputs is None or not isinstance(samples, Sequence) or len(inputs) != len(samples) or not samples:
        raise InputError(
            "data is not a test batch; expected a dict with equally long lists `inputs` and `data_samples`."
        )
    return inputs


def _check_data_sample(index: int, sample: Any, image: Tensor) -> None:
    if missing_keys := [key for key in ("img_shape", "ori_shape", "scale_factor") if sample.get(key) is None]:
        raise InputError(f"data_samples[{index}] has no {missing_keys[0]}; add it to the meta_keys of PackDetInputs.")
    if tuple(sample.img_shape[:2]) != image.shape[1:]:
        raise InputError(
            f"data_samples[{index}] has img_shape={sample.img_shape}, but its input is {tuple(image.shape[1:])}; "
            "expected equal sizes. Pass images that are not padded beyond img_shape."
        )
    if sample.get("proposals") is not None:
        raise InputError(
            f"data_samples[{index}] has proposals, which need MMDetection's heads; use `compile_backbone`."
        )
