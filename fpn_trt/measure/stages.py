"""Break down the time of a detector's call by stage."""

import sys
import time
from collections import defaultdict
from types import FrameType

import torch
from torch import Tensor

from fpn_trt.modules.detector_base import Detector

PROFILED_CALL_COUNT = 10


def time_by_stage(detector: Detector, images: list[Tensor]) -> dict[str, float]:
    """Return the mean milliseconds of each stage of `detector(images)`. On a GPU, they are its kernels' times."""
    detector(images)
    profile_stages = _profile_gpu_stages if detector.device.type == "cuda" else _profile_cpu_stages
    totals = profile_stages(detector, images)
    return {stage: total / PROFILED_CALL_COUNT for stage, total in totals.items()}


def profile_kernels(detector: Detector, images: list[Tensor]) -> list[tuple[str, float, float]]:
    """Return the name, start and end in microseconds of each kernel of `PROFILED_CALL_COUNT` calls, by start time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(PROFILED_CALL_COUNT):
            detector(images)
        torch.cuda.synchronize(detector.device)
    events = [event for event in profile.events() or [] if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.start, event.time_range.end) for event in events]


# Each of these kernels starts a stage. Any other kernel belongs to the current stage, or to `_STAGE_AFTER_KERNEL`.
_STAGE_OF_KERNEL = {
    "_preprocess_kernel": "preprocessing",
    "_stem_kernel": "stem",
    "stem_sm90_kernel": "stem",
    "_bottleneck_kernel": "bottlenecks",
    "bottleneck_sm90_kernel": "bottlenecks",
    "bottleneck_wide_sm90_kernel": "bottlenecks",
    "_topk_scan_kernel": "top-k",
    "_decode_anchors_kernel": "decoding and NMS of anchors",
    "_roi_align_kernel": "RoIAlign",
    "_decode_classes_kernel": "decoding and NMS of classes",
    "_refine_boxes_kernel": "decoding and NMS of classes",
    "_paste_resized_kernel": "mask pasting",
    "_paste_sampled_kernel": "mask pasting",
    "_decode_keypoints_kernel": "keypoint decoding",
    "_copy_tensors_kernel": "copying results",
}
_IMAGE_LAYERS_STAGE = "other layers on the image"
_STAGE_AFTER_KERNEL = {
    "_preprocess_kernel": _IMAGE_LAYERS_STAGE,
    "_stem_kernel": _IMAGE_LAYERS_STAGE,
    "stem_sm90_kernel": _IMAGE_LAYERS_STAGE,
    "_bottleneck_kernel": _IMAGE_LAYERS_STAGE,
    "bottleneck_sm90_kernel": _IMAGE_LAYERS_STAGE,
    "bottleneck_wide_sm90_kernel": _IMAGE_LAYERS_STAGE,
    "_roi_align_kernel": "layers on boxes",
}


def _profile_gpu_stages(detector: Detector, images: list[Tensor]) -> dict[str, float]:
    """Return each stage's total milliseconds over `PROFILED_CALL_COUNT` calls."""
    totals, stage, latest_end = defaultdict[str, float](float), "preprocessing", 0.0
    for name, start, end in profile_kernels(detector, images):
        stage = _STAGE_OF_KERNEL.get(name) or stage
        totals[stage] += max(0, end - max(start, latest_end)) / 1e3  # A kernel may overlap its predecessor.
        stage, latest_end = _STAGE_AFTER_KERNEL.get(name, stage), max(latest_end, end)
    return totals


def _profile_cpu_stages(detector: Detector, images: list[Tensor]) -> dict[str, float]:
    """Return each stage's total milliseconds over `PROFILED_CALL_COUNT` calls."""
    stage_of_function = {
        "write_images": "preprocessing",
        "generate_proposals": "proposals",
        "classify_proposals": "boxes",
        "run_dense_head": "boxes",
        "run_branches": "masks and keypoints",
        "paste_masks": "masks and keypoints",
    }
    totals, stage_frame, last_time = defaultdict[str, float](float), None, time.perf_counter()

    def add_elapsed_time(stage: str) -> None:
        nonlocal last_time
        now = time.perf_counter()
        totals[stage], last_time = totals[stage] + 1e3 * (now - last_time), now

    def record_event(frame: FrameType, event: str, _: object) -> None:
        nonlocal stage_frame
        if event == "call" and stage_frame is None and frame.f_code.co_name in stage_of_function:
            add_elapsed_time("layers on the image")
            stage_frame = frame
        elif event == "return" and frame is stage_frame:
            add_elapsed_time(stage_of_function[frame.f_code.co_name])
            stage_frame = None

    previous_profiler = sys.getprofile()
    sys.setprofile(record_event)  # Unlike cProfile, it receives no events from other threads.
    try:
        for _ in range(PROFILED_CALL_COUNT):
            detector(images)
    finally:
        sys.setprofile(previous_profiler)
    return totals
