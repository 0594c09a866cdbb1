"""The result of `sweep`."""

from dataclasses import dataclass

from fpn_trt.runtime.info import RuntimeInfo
from fpn_trt.utils.aliases import Precision


@dataclass(frozen=True)
class SweepPoint:
    precision: Precision
    min_size: int
    max_proposals: int | None  # None for a one-stage detector.
    ap: float | None  # Box AP in points. None without annotations.
    agreement: float  # The fraction of the reference's confident detections that are matched at IoU 0.5.
    median_ms: float  # Of a call on `Sweep.batch` images.
    images_per_second: float  # In batches of `Sweep.throughput_batch` images.
    is_pareto_optimal: bool = False  # Whether no other point is better in accuracy or throughput, and worse in neither.

    @property
    def accuracy(self) -> float:
        """The AP or, without annotations, the agreement in percent."""
        return 100 * self.agreement if self.ap is None else self.ap


@dataclass(frozen=True)
class Selection:
    """The fastest point within `max_ap_drop`. Drops are from the reference's `accuracy`."""

    point: SweepPoint
    selection_images: int
    selection_drop: float  # Biased low, since the point was chosen for it.
    held_out_images: int
    held_out_drop: float  # With each third of the images at the point that the other two thirds select.
    margin: float  # The half-width of the 95% interval on `held_out_drop`.


@dataclass(frozen=True)
class Sweep:
    images: int
    batch: int
    throughput_batch: int
    reference: SweepPoint  # FP32 at the bundle's own settings.
    points: list[SweepPoint]
    runtimes: dict[str, RuntimeInfo]  # By precision.
    selection: Selection | None = None
