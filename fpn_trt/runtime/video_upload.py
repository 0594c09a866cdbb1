"""Upload video frames as YUV, and convert them on the GPU, which halves the transfer and offloads the host."""

import logging
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from fpn_trt.data.video.reader import VideoFrame
from fpn_trt.data.video.yuv import Yuv420Format, write_planes
from fpn_trt.kernels.launch.errors import KernelError
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime.executor_selection import precompile_kernels
from fpn_trt.runtime.platform import resolve_platform
from fpn_trt.schema.options import Options

log = logging.getLogger(__name__)


@cache
def get_conversion_workspace(device: torch.device) -> Workspace | None:
    """Return a workspace for `upload_frames` with its kernel loaded, or None on the CPU or if Triton cannot run."""
    platform = resolve_platform(device, "auto", Options())
    if platform.device_info is None:
        return None
    from fpn_trt.kernels.image.yuv_to_rgb import convert_yuv_to_rgb

    yuv_format = Yuv420Format((2, 2), (0, 0), full_range=True)
    try:
        precompile_kernels(
            platform,
            lambda workspace: convert_yuv_to_rgb(
                workspace, workspace.empty((1, yuv_format.nbytes), torch.uint8), yuv_format
            ),
        )
    except KernelError as error:
        log.info("Video frames are converted on the host, since the conversion kernel cannot run: %s", error)
        return None
    return Workspace(platform.device, platform.device_info)


def upload_frames(workspace: Workspace, frames: Sequence[VideoFrame], yuv_format: Yuv420Format) -> list[Tensor]:
    """Return each frame as (3, height, width) RGB in display orientation. The current stream writes the tensors."""
    from fpn_trt.kernels.image.yuv_to_rgb import convert_yuv_to_rgb

    pin_memory = workspace.device.type == "cuda"
    staging_buffer = torch.empty(len(frames), yuv_format.nbytes, dtype=torch.uint8, pin_memory=pin_memory)
    for frame, frame_buffer in zip(frames, staging_buffer.numpy(), strict=True):
        write_planes(frame.av_frame, frame_buffer)
    images = convert_yuv_to_rgb(workspace, staging_buffer.to(workspace.device, non_blocking=True), yuv_format)
    return list(map(_orient_image, images, frames))


def _orient_image(image: Tensor, frame: VideoFrame) -> Tensor:
    transposed, flips = frame.get_orientation()
    image = image.mT if transposed else image
    return image.flip([1 + dim for dim in flips]) if flips else image
