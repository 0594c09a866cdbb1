"""One image's detections on the host, in the compact form that is merged, drawn and written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from safetensors import numpy as safetensors
from torch import Tensor

from fpn_trt.data import rle
from fpn_trt.errors import InputError
from fpn_trt.utils.aliases import Detections, Size


@dataclass(frozen=True)
class HostDetections:
    """NumPy arrays with a row for each detection, and run-length encoded masks."""

    boxes: np.ndarray  # (count, 4) in float64, which keeps subpixel precision in the largest rasters.
    scores: np.ndarray
    labels: np.ndarray
    keypoints: np.ndarray | None = None  # (count, keypoints, 4): x, y, COCO's visibility, and a score.
    masks: list[rle.Runs] | None = None

    def __len__(self) -> int:
        return len(self.scores)

    @classmethod
    def from_result(
        cls, result: Detections, size: Size = (0, 0), paste: Callable[[Tensor, Tensor, Size], Tensor] | None = None
    ) -> "HostDetections":
        """Convert one image's `result` dict. Its fields may be NumPy arrays if it has no masks.

        With `paste`, its masks are the mask head's unpasted outputs, and are pasted one at a time into `size`.
        """
        boxes, scores = _to_float64(result["boxes"]), _to_float64(result["scores"])
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise InputError(
                "the detector returned NaN or infinite values, which JSON cannot hold; try precision='fp32'."
            )
        masks = None
        if "masks" in result and paste:
            masks = [
                rle.encode_box_mask(*pair, size, paste) for pair in zip(result["masks"], result["boxes"], strict=True)
            ]
        elif "masks" in result:
            masks = [
                rle.from_bitmap((mask > 0.5).reshape(mask.shape[-2:]).numpy(force=True)) for mask in result["masks"]
            ]
        keypoints = _to_float64(result["keypoints"]) if "keypoints" in result else None
        if keypoints is not None:
            keypoint_scores = (
                _to_float64(result["keypoints_scores"]) if "keypoints_scores" in result else keypoints[..., 2]
            )
            keypoints = np.dstack([keypoints, keypoint_scores])
        return cls(boxes, scores, to_array(result["labels"]).copy(), keypoints, masks)

    def take(self, indices: np.ndarray) -> "HostDetections":
        """Return the detections at `indices`."""
        keypoints = None if self.keypoints is None else self.keypoints[indices]
        masks = None if self.masks is None else [self.masks[index] for index in indices.tolist()]
        return HostDetections(self.boxes[indices], self.scores[indices], self.labels[indices], keypoints, masks)

    def filter_labels(self, labels: Sequence[int] | None) -> "HostDetections":
        """Return the detections that have one of `labels`, or all of them if it is None."""
        return self if labels is None else self.take(np.flatnonzero(np.isin(self.labels, labels)))

    def translate(self, dy: int, dx: int) -> "HostDetections":
        """Return a copy that is shifted by `dy` rows and `dx` columns."""
        keypoints = None if self.keypoints is None else self.keypoints + np.array([dx, dy, 0, 0])
        run_offset = np.array([dx, dy, dy], np.int32)
        masks = None if self.masks is None else [mask + run_offset for mask in self.masks]
        return HostDetections(self.boxes + np.array([dx, dy] * 2), self.scores, self.labels, keypoints, masks)

    @classmethod
    def concatenate(cls, parts: Sequence["HostDetections"]) -> "HostDetections":
        """Concatenate `parts`, of which there must be at least one."""
        boxes, scores, labels = (np.concatenate([getattr(part, key) for part in parts]) for key in _REQUIRED_FIELDS)
        keypoints = [part.keypoints for part in parts if part.keypoints is not None]
        masks = None if parts[0].masks is None else [mask for part in parts for mask in part.masks or []]
        return cls(boxes, scores, labels, np.concatenate(keypoints) if keypoints else None, masks)

    def to_bytes(self) -> bytes:
        """Serialize the detections for `from_bytes`."""
        arrays = {key: getattr(self, key) for key in (*_REQUIRED_FIELDS, "keypoints") if getattr(self, key) is not None}
        if self.masks is not None:
            arrays["ends"] = np.cumsum([len(mask) for mask in self.masks], dtype=np.int64)
            arrays["runs"] = np.concatenate([np.empty((0, 3), np.int32), *self.masks])
        return safetensors.save({key: np.ascontiguousarray(array) for key, array in arrays.items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> "HostDetections":
        arrays = safetensors.load(data)
        masks = np.split(arrays["runs"], arrays["ends"])[:-1] if "runs" in arrays else None
        return cls(arrays["boxes"], arrays["scores"], arrays["labels"], arrays.get("keypoints"), masks)


_REQUIRED_FIELDS = ("boxes", "scores", "labels")


def to_array(values: Tensor | np.ndarray) -> np.ndarray:
    """Return a field of a stream's result as an array on the host, which may share its memory."""
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


def _to_float64(values: Tensor | np.ndarray) -> np.ndarray:
    return to_array(values).astype(np.float64)
