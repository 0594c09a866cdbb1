"""The PyTorch members of a compiled Detectron2 model, for code that extracts features from its stages."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from fpn_trt.frameworks.detectron2 import settings
from fpn_trt.frameworks.detectron2.hybrid import Detectron2HybridDetector
from fpn_trt.frameworks.hybrid.stages import has_forward_hooks
from fpn_trt.frameworks.hybrid.watchers import AttributeWatcher, WeightWatcher
from fpn_trt.modules.base import InferenceModule
from fpn_trt.modules.settings_proxy import SettingsProxy
from fpn_trt.schema.spec import DetectorSpec

_PROPOSAL_LIMIT_PATHS = {"pre_nms_topk": "anchors.top_k", "post_nms_topk": "proposals.limit"}


class Members:
    """A hybrid detector that follows a compiled one's settings, and records whether anything else changes it."""

    def __init__(self, detector: Detectron2HybridDetector, spec: DetectorSpec, *, is_modified: bool = False) -> None:
        """`spec` has the settings of `detector`."""
        self.detector, self._spec, self._is_modified = detector, spec, is_modified
        self._record_state()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(self.detector, memo), self._spec, is_modified=self._check_modified())

    def is_customized(self) -> bool:
        """Return whether a member has a hook or has been changed, so that only `detector` gives the right results."""
        return self._check_modified() or has_forward_hooks(self.detector.get_model())

    def synchronize(self, spec: DetectorSpec, device: torch.device) -> Detectron2HybridDetector:
        """Return `detector`, on `device` and with the settings of `spec`."""
        if spec is not self._spec or device != self.detector.device:
            self._check_modified()
            with torch.inference_mode(False):
                model = self.detector.to(device).get_model()
                settings.apply_spec(model, spec)
                for name in "mean", "std":
                    if (values := getattr(spec.preprocessing, name)) != getattr(self._spec.preprocessing, name):
                        setattr(model, f"pixel_{name}", 255 * model.pixel_mean.new_tensor(values).view(-1, 1, 1))
            self._spec = spec
            self._record_state()
        return self.detector

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._check_modified()
        self.detector.load_state_dict(weights)
        self._record_state()

    def _record_state(self) -> None:
        self._weights = WeightWatcher([self.detector.get_model()])
        self._attributes = AttributeWatcher(self._list_modules(), ignore_results=False)

    def _check_modified(self) -> bool:
        if not self._is_modified:
            is_reassigned = self._attributes.has_changed(self._list_modules())
            self._is_modified = is_reassigned or self._weights.has_changed([self.detector.get_model()])
        return self._is_modified

    def _list_modules(self) -> list[nn.Module]:
        return [module for module in self.detector.get_model().modules() if not isinstance(module, InferenceModule)]


class MemberProxy(SettingsProxy):
    """A submodule of a compiled detector. Its settings are the spec's, and all else is the PyTorch module's."""

    _owner: Any
    _module_path: str

    def __init__(self, owner: Any, paths: Mapping[str, str], module_path: str) -> None:
        super().__init__(owner, paths)
        vars(self)["_module_path"] = module_path

    def _get_module(self) -> nn.Module:
        return self._owner.get_members().get_model().get_submodule(self._module_path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_module_path" not in vars(self) or name in self._paths:
            return super().__getattr__(name)
        return getattr(self._get_module(), name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._get_module()(*arguments, **options)


class _ProposalLimit(SettingsProxy):
    """One of the RPN's limits, which Detectron2 indexes by `training`. Only the one for inference has any effect."""

    def __getitem__(self, training: Any) -> int:
        return self.testing

    def __setitem__(self, training: Any, value: Any) -> None:
        if not training:
            self.testing = value


class ProposalGeneratorProxy(MemberProxy):
    def __getattr__(self, name: str) -> Any:
        if name in _PROPOSAL_LIMIT_PATHS:
            return _ProposalLimit(self._owner, {"testing": _PROPOSAL_LIMIT_PATHS[name]})
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _PROPOSAL_LIMIT_PATHS:
            getattr(self, name)[False] = value.get(False) if isinstance(value, Mapping) else value
        else:
            super().__setattr__(name, value)
