"""The `Framework` for torchvision's detectors, and for any module that no other adapter recognizes."""

from typing import Any

from torch import Tensor, nn
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from fpn_trt.data.photos import as_float
from fpn_trt.errors import ModelError
from fpn_trt.frameworks.interface import Framework, InputConverter
from fpn_trt.frameworks.torchvision import convert, loader, support
from fpn_trt.frameworks.torchvision.hybrid import TorchvisionHybridDetector, list_stages
from fpn_trt.frontend.backbones import infer_features, infer_input_channels
from fpn_trt.frontend.customization import find_customization
from fpn_trt.frontend.snapshot import strip_hooks
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import FeatureSpec
from fpn_trt.utils.aliases import Detections, Size


class TorchvisionFramework(Framework):
    name = "torchvision"
    model_name_description = f"one of {', '.join(loader.TORCHVISION_MODEL_NAMES)}"
    has_detector_signature = True

    load_model = staticmethod(loader.load_model)
    load_weights = staticmethod(loader.load_weights)
    apply_overrides = staticmethod(loader.apply_settings)
    get_architecture_settings = staticmethod(loader.get_architecture_settings)
    apply_spec = staticmethod(convert.apply_spec)
    convert_detector = staticmethod(convert.convert_detector)
    build_level_network = staticmethod(convert.build_level_network)
    set_feature_strides = staticmethod(convert.set_pooling_scales)
    list_stages = staticmethod(list_stages)
    build_hybrid_detector = staticmethod(TorchvisionHybridDetector)

    def is_detector(self, model: nn.Module) -> bool:
        return isinstance(model, support.DETECTOR_CLASSES)

    def is_model_name(self, name: object) -> bool:
        return name in loader.TORCHVISION_MODEL_NAMES

    def get_preprocessing(self, model: nn.Module, backbone: nn.Module) -> Preprocessing:
        transform, preprocessing = getattr(model, "transform", None), Preprocessing()
        if isinstance(transform, GeneralizedRCNNTransform):
            try:
                preprocessing = convert.get_preprocessing(transform)
            except ModelError:
                if not find_customization(transform, GeneralizedRCNNTransform):  # A custom one may ignore its settings.
                    raise
        if (channels := infer_input_channels(backbone, preprocessing)) == preprocessing.channels:
            return preprocessing
        mean, std = (preprocessing.mean, preprocessing.std) if preprocessing.channels == 1 else ((0.45,), (0.225,))
        return preprocessing.model_copy(update={"mean": mean * channels, "std": std * channels})

    def find_custom_modules(self, model: Any, features: FeatureSpec) -> dict[str, str]:
        return support.find_custom_modules(model) | convert.find_strideless_poolers(model, features)

    def get_stage_path(self, model: Any, network_name: str) -> str:
        if network_name != "levels":
            return "roi_heads"
        return "rpn" if hasattr(model, "rpn") else "head"

    def prepare_reference(
        self, model: Any, input_size: Size | None, preprocessing: Preprocessing | None, features: FeatureSpec | None
    ) -> InputConverter:
        if features is None:
            backbone = strip_hooks(model.backbone)
            features = infer_features(backbone, self.get_preprocessing(model, backbone))
        convert.set_pooling_scales(model, features)
        if input_size:
            transform = model.transform
            transform.min_size, transform.max_size, transform.fixed_size = (min(input_size),), max(input_size), None
        return lambda image: image if image.is_floating_point() else as_float(image)

    def make_backbone_input(self, model: Any, model_input: Any) -> Tensor:
        return model.transform([model_input])[0].tensors

    def convert_output(self, output: Any) -> Detections:
        return output

    def get_score_threshold(self, model: Any) -> float:
        return getattr(support.get_thresholds_owner(model), "score_thresh", 0.0)

    def disable_score_threshold(self, model: Any) -> None:
        support.get_thresholds_owner(model).score_thresh = 0.0


FRAMEWORK = TorchvisionFramework()
