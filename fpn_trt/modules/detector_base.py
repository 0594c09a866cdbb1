"""`Detector`: the interface of every module that replaces a whole PyTorch detector."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from fpn_trt.data.image.arrays import AnyImage
from fpn_trt.errors import InputError, ModelError
from fpn_trt.executors.runner import check_not_forked
from fpn_trt.modules.base import InferenceModule
from fpn_trt.modules.input_validation import (
    ImageValidator,
    check_bgr_channels,
    make_request,
    require_image_sequence,
)
from fpn_trt.modules.settings_proxy import (
    SETTING_PATHS,
    check_attribute_name,
)
from fpn_trt.runtime.pipeline import InferenceRequest
from fpn_trt.runtime.streaming.job import StreamConfig
from fpn_trt.runtime.streaming.scheduler import InferenceStream
from fpn_trt.runtime.streaming.user_stream import stream_results
from fpn_trt.schema.options import Options
from fpn_trt.schema.overrides import get_max_proposals, set_max_proposals
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Backend, Detections, LevelMaps, Size
from fpn_trt.utils.torch_internals import get_forward_hooks

_SUBMODULE_NAMES = frozenset({"backbone", "head", "anchor_generator", "box_coder", *SETTING_PATHS})


def _make_threshold_property(name: str) -> property:
    return property(lambda self: self._get_threshold(name), lambda self, value: self._set_threshold(name, value))


def make_replacement_error(name: str) -> InputError:
    return InputError(f"a Detector's {name} cannot be replaced; do that on the PyTorch model, then compile it again.")


class Detector(InferenceModule):
    """A thread-safe module that is called like its source torchvision model.

    It takes a list of images of any sizes: (channels, height, width) tensors or (height, width, channels) arrays, as
    floats in [0, 1] or uint8, or PIL images. It returns a dict of FP32 `boxes`, `labels` and `scores` for each, with
    masks or keypoints if the model has them. The caller owns the results.
    """

    score_thresh = _make_threshold_property("score_thresh")
    nms_thresh = _make_threshold_property("nms_thresh")
    detections_per_img = _make_threshold_property("detections_per_img")

    # Subclasses provide these, as attributes or as properties.
    class_names: Sequence[str] | None = None
    preprocessing: Preprocessing
    num_classes: int  # The number of labels, which count from 0.
    has_background_label: bool  # Whether label 0 is never an object.
    contiguous_labels = False  # Whether labels are known to count a dataset's categories, in order and from 0.
    has_masks: bool
    has_keypoints: bool
    _supports_extras: bool

    _RESTORED_ATTRIBUTES = InferenceModule._RESTORED_ATTRIBUTES | {"_image_validator"}

    def __init__(self, options: Options, backend: Backend, device: torch.device) -> None:
        super().__init__(options, backend, device, torch.float32)
        self._placement = nn.Parameter(self._anchor.clone(), False)  # For `next(detector.parameters()).device`.
        self._training_requested, self._image_validator = False, ImageValidator()

    def forward(
        self,
        images: Iterable[AnyImage],
        targets: object = None,
        *,
        bgr: bool = False,
        extras: Iterable[str] = (),
        boxes: Sequence[Tensor] | None = None,
    ) -> list[Detections]:
        """Return the detections for each of `images`.

        `targets` is ignored, as in torchvision's eval mode. `bgr` declares OpenCV's channel order.
        docs/api.md describes `extras` and `boxes`.
        """
        device = self.device
        check_not_forked(device)
        if targets is not None and self._training_requested:
            raise ModelError(
                "a Detector gives no losses, and cannot be trained; train the PyTorch model, or call `.eval()`."
            )
        preprocessing = self.preprocessing
        if bgr:
            check_bgr_channels(preprocessing.channels, bgr=bgr)
        if not (tensors := self._image_validator.prepare_images(images, preprocessing, device)):
            return []
        request = make_request(len(tensors), extras, boxes, bgr=bgr, two_stage=self._supports_extras)
        return self._detect(tensors, request)

    def stream(
        self,
        images: Iterable[AnyImage],
        *,
        bgr: bool = False,
        extras: Iterable[str] = (),
        on_device: bool = False,
        return_errors: bool = False,
        drop_stale: bool = False,
    ) -> Generator[Any, None, None]:
        """Yield each image's results in order, on the CPU unless `on_device`, while later images upload and run.

        `images` is prefetched on another thread into a bounded queue, and may reuse one buffer. An invalid image raises
        its `InputError` after all earlier results. With `return_errors`, the error is yielded and the stream continues.

        With `drop_stale`, `images` is read without pausing, and only the newest one runs whenever a result is asked
        for. Each result then has its image's position in `images` as "index".
        """
        require_image_sequence(images)
        check_bgr_channels(self.preprocessing.channels, bgr=bgr)
        request = make_request(0, extras, None, bgr=bgr, two_stage=self._supports_extras)
        stream = self.open_stream(request._replace(to_host=not on_device))
        check_size = partial(self._image_validator.downscale_warning.check, preprocessing=self.preprocessing)
        return stream_results(stream, iter(images), check_size, return_errors=return_errors, drop_stale=drop_stale)

    def open_stream(self, request: InferenceRequest | None = None) -> InferenceStream:
        """Return the batching scheduler behind `stream` and `predict`.

        By default, results are on the host and may be NumPy arrays, for `HostDetections.from_result`.
        """
        check_not_forked(self.device)
        request = request or InferenceRequest(to_host=True, allow_arrays=True)
        self.get_runtime()
        config = self._make_stream_config(request._replace(paste=False))
        if self.has_hooks():  # The user's code expects a whole call, and its results.
            options = {key: value for key, value in {"bgr": request.bgr, "extras": request.extras}.items() if value}
            config = config._replace(paste=None, enqueue=None, call=partial(self, **options), thread_count=1)
        if self.has_masks and config.paste is None:  # Each is as large as the image, so a batch could fill the GPU.
            config = config._replace(max_batch=1, max_in_flight=1)
        return InferenceStream(config, to_host=request.to_host)

    def has_hooks(self) -> bool:
        """Return whether a call must run a forward hook or a replaced `forward` that was added to this detector."""
        return bool(get_forward_hooks(self)) or "forward" in vars(self)

    def warm_up(self, sizes: Iterable[Size], batches: Iterable[int] = (1,)) -> None:
        """Prepare for images of each (height, width) in `sizes`, in lists of each length in `batches`."""
        preprocessing, batches = self.preprocessing, list(batches)
        by_shape = {preprocessing.get_padded_size([preprocessing.get_resized_size(*size)]): size for size in sizes}
        calls = [(batch * shape[0] * shape[1], batch, size) for shape, size in by_shape.items() for batch in batches]
        for _, batch, size in sorted(calls, reverse=True):  # Largest first, so that memory never has to grow.
            for dtype in (torch.float32, torch.uint8):  # A shape's CUDA graph is captured within two calls.
                self([torch.zeros(preprocessing.channels, *size, dtype=dtype, device=self.device)] * batch)

    @property
    def max_proposals(self) -> int | None:
        """The maximum number of proposals for each image after the RPN's NMS, or None for a one-stage detector."""
        return get_max_proposals(self)

    @max_proposals.setter
    def max_proposals(self, value: int) -> None:
        set_max_proposals(self, value)

    @property
    def max_batch(self) -> int:
        """The maximum number of images in one run. It is 1 on a CPU, which gains nothing from batching."""
        return self.options.max_batch if self.device.type == "cuda" else 1

    def train(self, mode: bool = True) -> Self:
        self._training_requested = mode
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move, but not a change of dtype: precision is an option, and box arithmetic stays FP32."""
        device = fn(self._anchor).device
        return super()._apply(lambda tensor: tensor.to(device), recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SUBMODULE_NAMES:
            raise make_replacement_error(name)
        if name not in vars(self) and not hasattr(type(self), name):
            check_attribute_name(name)
        super().__setattr__(name, value)

    @abstractmethod
    def get_fingerprint(self) -> str:
        """Return a string that changes whenever the weights or a setting that affects the results changes."""

    @abstractmethod
    def compute_level_maps(self, image: Tensor) -> LevelMaps:
        """Return the heads' inputs for a (channels, height, width) `image`, from the executor that detects on it."""

    @abstractmethod
    def make_fp32_reference(self) -> "Detector":
        """Return the same networks and settings in FP32 on the CPU, with no engine and no Triton kernel."""

    @abstractmethod
    def _detect(self, images: list[Tensor], request: InferenceRequest) -> list[Detections]:
        """Return the detections for validated (channels, height, width) `images`."""

    @abstractmethod
    def _make_stream_config(self, request: InferenceRequest) -> StreamConfig:
        """Return the stream configuration for `request`, whose masks are not pasted."""

    @abstractmethod
    def _get_threshold(self, name: str) -> float:
        """Return the value of `name`, which is a key of `THRESHOLD_PATHS`."""

    @abstractmethod
    def _set_threshold(self, name: str, value: Any) -> None:
        """Validate `value`, and assign it to `name`, which is a key of `THRESHOLD_PATHS`."""

    def _get_padded_size(self, size: Size) -> Size:
        """Return the (height, width) of the network's input for one image of `size`."""
        preprocessing = self.preprocessing
        return preprocessing.get_padded_size([preprocessing.get_resized_size(*size)])
